"""What a stop means for a transaction, whatever the driver or the framework.

1. A transaction that a stop has spoiled must not seem to commit. PostgreSQL, `atomic` and a
   `Session` all roll it back in silence, since the program has seen the error. It has not when an
   optional stage drops the stop. So the commit raises an error, with the message `LOST`.
2. A transaction that has committed must not seem stopped. So a late one goes on record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ...._blocks.block import RAN_OUT, SHIELD, Block, current_block, raise_in_place_of
from ...._tokens import changes, log
from ...._tokens.durations import SECOND
from ...._tokens.errors import errors_in
from ...._tokens.lowlevel import ns_left, token_apart
from ...._workflows.commit import record_late_commit
from ..._calls import Calls
from ..._stoppable import OwnCalls, stoppable

LOST = (
    "this transaction was rolled back, since a stop had ended one of its statements. To go on "
    "after a stop, run that statement outside the transaction, or in a savepoint (unless it is a "
    "write on SQLite)"
)

GRACE = 1.0  # seconds for which a database may keep a stopped caller waiting

_recorded: ContextVar[object] = ContextVar("stopcard.sql_commit", default=None)


def own_calls() -> Calls | None:
    """As `stoppable`, for a call in an `interruptible`, which needs no `patch_blocking`."""
    with OwnCalls():
        return stoppable()


def note_commit() -> None:
    """Put a `COMMIT` that has succeeded on record, if it was late and no error has told of a stop.

    A driver and its framework may both report it, and it is recorded once.
    """
    block = current_block()
    if ns_left(block.token) == 0 and block.interruption is None and not has_committed_late():
        record_late_commit("SQL")
        _recorded.set(block.commit)


def has_committed_late() -> bool:
    commit = current_block().commit
    return commit is not None and commit is _recorded.get()


@contextmanager
def outlasting(seconds: float, step: str) -> Iterator[None]:
    """A block that goes on for `seconds` after a stop. If that cuts it, it logs `step`."""
    outer = current_block()
    token = token_apart(outer.token, None)
    block = Block(SHIELD, token, outer, None)
    if block.interrupter is not None:
        block.interrupter.watch_token()

    def begin_countdown() -> None:
        changes.set_deadline(token, token.clock.now_ns() + round(seconds * SECOND))

    error = None
    try:
        with outer.token.register(begin_countdown):
            yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        leaving = block.leave(error)
        if block.state is not RAN_OUT:
            raise_in_place_of(error, leaving)
        else:
            log.warning("%s did not finish within %g s of a stop", step, seconds)
            if error is not None:
                outer.token.check()


def handing_back(original: Any) -> Any:
    """Wrap the await that gives a connection back, lest it make a late commit look stopped."""

    async def hand_back(*args: Any, **options: Any) -> Any:
        if not has_committed_late():
            return await original(*args, **options)
        with outlasting(GRACE, "giving a connection back"):
            return await original(*args, **options)

    return hand_back


def error_code(error: BaseException | None, *names: str) -> object:
    """The first of these attributes on `error` or its causes, as an ORM wraps a driver's error."""
    seen = set()
    while error is not None and errors_in(error) is not None and id(error) not in seen:
        seen.add(id(error))
        for name in names:
            if code := getattr(error, name, None):
                return code
        error = error.__cause__
    return None
