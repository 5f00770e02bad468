"""`scope`: make a token current."""

from __future__ import annotations

from .._core.changes import retire
from .._core.token import joined, require_token
from .._typing import TYPE_CHECKING
from .current import Scope, current_scope

if TYPE_CHECKING:
    from types import TracebackType

    from .._core.token import CancellationToken


class scope:  # noqa: N801
    """Make `token` current, in addition to the scopes around. In a task, it also interrupts awaits.

        with scope(shutdown.token):
            await serve()  # raises Cancelled once `shutdown` is cancelled

    Entry checks the token, and gives the current one. Raises `TypeError` if `token` is not a
    token, and `RuntimeError` if scopes are left out of order.
    """

    __slots__ = ("_given", "_scope")

    def __init__(self, token: CancellationToken) -> None:
        self._given = require_token(token, "token")
        self._scope: Scope | None = None

    def __enter__(self) -> CancellationToken:
        if self._scope is not None:
            raise RuntimeError("this scope is open already: call scope(token) for each block")
        outer = current_scope()
        token = joined(self._given, outer.token)
        token.check()
        private = token is not self._given and token is not outer.token
        self._scope = Scope(token, outer, outer.boundary, private, True)
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        ended, self._scope = self._scope, None
        if ended is None:
            raise RuntimeError("this scope is not open")
        leaving = ended.leave(error, None, False)
        token, around = ended.token, ended.outer.token
        if ended.lapsed and token is not self._given and token is not around:
            retire(token, (around,))  # for the child tasks that are waiting on it
        if leaving is not error and leaving is not None:
            raise leaving
