"""The chain of open scopes, which a context variable holds."""

from __future__ import annotations

from contextvars import ContextVar

from .._core import hooks
from .._core.errors import stop_for
from .._core.node import STOPPED
from .._core.tasks import running_loop
from .._core.tasks.hold import Hold
from .._core.token import NEVER, joined, require_token
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .._core.node import Node
    from .._core.token import CancellationToken


class Scope(Hold):
    """Makes `token` current from construction until `leave`. Every kind of block uses one.

    `token` must already follow `outer`'s, unless the scope is a shield's.
    """

    token: CancellationToken
    committed = False  # a commit has completed inside, so the exit check is skipped

    def __init__(
        self, token: CancellationToken, outer: Scope, boundary: Any, private: bool, armed: bool
    ) -> None:
        self.token = token
        self.outer = outer
        self.boundary = boundary  # the innermost one that `token` follows, for the layer above
        self.lapsed = False  # ended unrequested: tasks that still have it fall back to `outer`
        if (native_loop := running_loop()) is None:
            self.task = None
        else:
            self.take(native_loop, outer, private, armed)
        self._undo: Any = _variable.set(self)

    def leave(
        self, error: BaseException | None, now: int | None, check: bool
    ) -> BaseException | None:
        """End the scope, and return what is leaving it.

        That is `error`, or a `Cancelled` in place of this scope's interrupt or, with `check`, of a
        normal exit. `lapsed` then says whether the token was open.
        """
        try:
            _variable.reset(self._undo if innermost() is self else None)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # not the innermost, or not the context it was entered in
            return self._leave_out_of_order(error)
        self._undo = None
        if self.task is not None:
            error = self.let_go(error)
        if error is not None or self.committed:
            check = False
        if self.token._poll(now, check) is not STOPPED:
            self.lapsed = True
        elif check:
            return stop_for(self.token)
        return error

    def can_lend(self) -> bool:
        """Whether a block with this scope's token can do without a scope of its own."""
        if self.committed:  # the block's exit check is still due
            return False
        if self.task is not None and self.is_calling():
            return self.armed and self.loop.can_lend(self)
        return running_loop() is None

    def pass_exit(
        self, error: BaseException | None, now: int | None, check: bool
    ) -> BaseException | None:
        """As `leave`, for a block inside this scope that has borrowed it. The scope stays open."""
        if innermost() is not self and not self.lapsed and current_scope() is not self:
            return error if isinstance(error, GeneratorExit) else _out_of_order(error)
        if (error is not None or self.interrupts) and self.is_calling():
            error = self.loop.close_loan(self, error)
        if check and error is None and not self.committed:
            return stop_for(self.token) if self.token._poll(now, True) is STOPPED else None
        return error

    def drop(self) -> None:
        """Stop being current, and stop interrupting, although the block has not been left."""
        self.lapsed = self.dropped = self.committed = True

    def _leave_out_of_order(self, error: BaseException | None) -> BaseException | None:
        chain, undo = list(innermost().chain()), self._undo
        here = self in chain
        # Give up the scopes inside too, so that none of them stops anything later.
        for scope in chain[: chain.index(self) + 1] if here else [self]:
            scope.drop()
            scope._undo = None
            if scope.task is not None:
                scope.let_go(None)
        if isinstance(error, GeneratorExit) and not (here and undo):
            return error  # an abandoned generator or coroutine is being collected
        return _out_of_order(error)

    def chain(self) -> Iterator[Scope]:
        """This scope and those around it, innermost first."""
        scope = self
        while scope is not OUTSIDE:
            yield scope
            scope = scope.outer


def _out_of_order(error: BaseException | None) -> RuntimeError:
    misuse = RuntimeError(
        "scopes were left out of order. Usually a generator has yielded inside a scope, stage or "
        "budget (use guard() to stream), or a block was entered in one task or thread and left in "
        "another"
    )
    misuse.__context__ = error
    return misuse


OUTSIDE = object.__new__(Scope)
OUTSIDE.token, OUTSIDE.boundary, OUTSIDE.task = NEVER, None, None
OUTSIDE.lapsed = False
# CPython lays a class's instances out for the attributes of its first few. Scopes in tasks would be
# a tenth slower if these came later.
for _name in ("outer", "_undo", "loop", "grip", "watched", "around", "inner"):
    setattr(OUTSIDE, _name, None)

_variable = ContextVar("stopcard.scope", default=OUTSIDE)
innermost = _variable.get
"""The scope that was entered last, even if it has lapsed."""


def current_scope() -> Scope:
    scope = innermost()
    while scope.lapsed:
        scope = scope.outer
    return scope


def current_token() -> CancellationToken:
    """The token of the scopes around the caller, or `NEVER` outside any. Tasks inherit it."""
    return current_scope().token


def check() -> None:
    """Raise `Cancelled` if the current token is requested."""
    scope = innermost()
    token = (current_scope() if scope.lapsed else scope).token
    if token._view is not None:
        token.check()


def with_current(token: CancellationToken | None) -> CancellationToken:
    """What a `token=None` argument stands for: the current token, and `token` in addition."""
    current = current_scope().token
    return current if token is None else joined(require_token(token, "token"), current)


def own_hold() -> Hold | None:
    """The innermost scope, if it was entered in the calling task."""
    scope = current_scope()
    return scope if scope.is_calling() else None


def _on_raised(token: Node) -> None:
    if (hold := own_hold()) is not None:
        hold.note_stop(token)


def _on_absorbed() -> None:
    if (hold := own_hold()) is not None:
        hold.interrupt_again()


hooks.raised.append(_on_raised)
hooks.absorbed.append(_on_absorbed)
