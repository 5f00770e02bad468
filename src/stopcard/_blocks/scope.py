"""`scope`: make a token current."""

from types import TracebackType

from .._tokens.async_with import AsyncWith
from .._tokens.token import NEVER, CancellationToken, joined, require_token
from .block import BORROWED, JOINED, Block, current_block


def enter_scope(given: CancellationToken) -> Block:
    """Check, and open a block that follows `given` for good, as well as the current block."""
    outer = current_block()
    token = joined(given, outer.token)
    token.check()
    role = BORROWED if token is given or token is outer.token else JOINED
    return Block(role, token, outer, outer.boundary, () if given is NEVER else (given,))


class scope(AsyncWith):  # noqa: N801
    """Let `token` stop a block, as well as whatever is around it. None is no token.

        with scope(shutdown.token):
            await serve()  # raises Cancelled once `shutdown` is cancelled

    Entry checks the token, and gives the current one. Tasks and jobs that are started inside follow
    `token` for good, also after the block has been left. Raises `TypeError` if `token` is not a
    token, and `RuntimeError` if blocks are left out of order.
    """

    __slots__ = ("_block", "_given")

    def __init__(self, token: CancellationToken | None) -> None:
        self._given = NEVER if token is None else require_token(token, "token")
        self._block: Block | None = None

    def __enter__(self) -> CancellationToken:
        if self._block is not None:
            raise RuntimeError("this scope is open already: call scope(token) for each block")
        self._block = block = enter_scope(self._given)
        return block.token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is None:
            raise RuntimeError("this scope is not open")
        block.exit(error)
