"""Blocks that change what the code inside follows: `scope` adds a token, `shield` drops all."""

import sys
from types import TracebackType

from .._tokens import log
from .._tokens.async_with import AsyncWith
from .._tokens.durations import SECOND, Duration, optional_ns, show
from .._tokens.errors import expiry
from .._tokens.lowlevel import ns_left, token_apart
from .._tokens.token import NEVER, CancellationToken, Cancelled, joined, require_token
from .block import BORROWED, JOINED, RAN_OUT, SHIELD, Block, current_block, raise_in_place_of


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


class shield(AsyncWith):  # noqa: N801
    """Hold off the stops of the blocks around, for at most `grace` (None: as long as it takes).

        finally:
            with shield(2):
                await connection.close()

    Entry gives the block's own token. If the grace runs out while a stop, the framework's
    cancellation or Ctrl-C is on its way, a warning is logged and that goes on. Otherwise it raises
    `DeadlineExceeded`. It does not hold off the framework's own cancellation.
    """

    __slots__ = ("_block", "_grace", "_unwinding")

    def __init__(self, grace: Duration | None) -> None:
        self._grace = optional_ns(grace, "grace")
        self._block: Block | None = None

    def __enter__(self) -> CancellationToken:
        if self._block is not None:
            raise RuntimeError("this shield is open already: call shield(grace) for each block")
        self._unwinding = _is_stopping(sys.exception())
        outer = current_block()
        self._block = block = Block(SHIELD, token_apart(outer.token, self._grace), outer, None)
        return block.token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        block, self._block = self._block, None
        if block is None:
            raise RuntimeError("this shield is not open")
        leaving = block.leave(error)
        if block.state is not RAN_OUT:
            raise_in_place_of(error, leaving)
            return False
        grace = max(0, self._grace or 0) / SECOND
        problem = f"the shield's grace of {show(grace)} ran out"
        around = current_block().token
        if not self._unwinding and ns_left(around) != 0:
            raise expiry(problem, None, grace) from leaving
        log.warning("%s while the work around it was stopping; its block did not finish", problem)
        if not self._unwinding:
            around.check()
        return True


def _is_stopping(error: BaseException | None) -> bool:
    """Whether the program is handling, at any depth, a stop or anything else but an error."""
    while error is not None:
        if isinstance(error, Cancelled) or not isinstance(error, Exception):
            return True
        error = None if error.__suppress_context__ else error.__context__
    return False
