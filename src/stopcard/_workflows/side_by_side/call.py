"""One call of a group: its share of the time, the stage that it runs as, and what came of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
    nullcontext,
)
from types import CoroutineType
from typing import Any, Self

from ..._blocks.block import JOINED, RAN_OUT, Block, current_block, last_entered
from ..._blocks.current import current_token
from ..._blocks.scope import shield
from ..._blocks.time_limit import time_limit
from ..._tokens import log
from ..._tokens.arguments import NOT_RUN_YET, close_unstarted, require_finished
from ..._tokens.durations import SECOND, Duration, least, optional_ns
from ..._tokens.errors import DeadlineExceeded, errors_in, without_stops
from ..._tokens.lowlevel import child_clock, ns_left
from ..._tokens.token import NEVER, CancellationToken, Cancelled
from ..stage import reserve_ns, stage


class Share:
    """What a stage would be given now. A call that starts later gets the rest of it."""

    __slots__ = ("_due", "around", "clock", "given", "reserve")

    def __init__(self, limit: Duration | None, reserve: Duration) -> None:
        given = optional_ns(limit, "limit")
        self.reserve = reserve_ns(reserve)
        self.around = current_token()
        self.clock = child_clock(self.around)
        if self.reserve and (left := ns_left(self.around)) is not None:
            given = least(given, left - self.reserve)
        self.given = None if given is None else max(0, given)
        self._due = None if self.given is None else self.clock.now_ns() + self.given

    def left(self) -> float | None:
        """The seconds left of the share, negative once overdue. None if it has no limit."""
        return None if self._due is None else (self._due - self.clock.now_ns()) / SECOND

    def is_spent(self) -> bool:
        return self._due is not None and self._due <= self.clock.now_ns()

    def overrun(self) -> int:
        return 0 if self._due is None else max(0, self.clock.now_ns() - self._due)


class Following:
    """Like `scope(token)`, but it lets go when it ends, and leaves interrupts to the stages inside.

    So a budget with `interrupt=False` interrupts no call.
    """

    def __init__(self, token: CancellationToken) -> None:
        self._token = token

    def __enter__(self) -> None:
        outer = current_block()
        token = CancellationToken((self._token, outer.token))
        token.check()
        self._block = Block(JOINED, token, outer, outer.boundary, interrupts=False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block.exit(error)


_NO_SCOPE = nullcontext()


class Call:
    """One function of a group. After `run` it has `returned` a value, has an `error`, or neither.

    A stop that reached it, or the end of its share, is no error: that is its `stop`. One that was
    seen only as the stage ended leaves the value too.
    """

    # Most calls never change these, and defaults cost nothing to set up.
    error: BaseException | None = None
    stop: BaseException | None = None
    has_value = False  # also one that is not to be used
    late = False  # it ended after its share
    misused = False  # its function is of the wrong kind, which no other call can make up for
    _own_token = NEVER
    _own_scope: AbstractContextManager[object] = _NO_SCOPE

    def __init__(self, name: str, function: Callable[[], Any]) -> None:
        self.name = name
        self.returned = False
        self.value: Any = None
        self._function = function
        self._block: Block | None = None

    @property
    def commit(self) -> object:
        """The last commit that began in the call, whose text says how it ended, or None."""
        return self._block and self._block.commit

    def follow(self, token: CancellationToken) -> None:
        """Let `token` stop this call, as well as what stops its whole group."""
        self._own_token, self._own_scope = token, Following(token)

    def run(self, share: Share, then: Callable[[Self], None]) -> None:
        try:
            with self._own_scope, stage(self.name, limit=share.left()):
                self._block = last_entered()
                if type(value := self._function()) in NOT_RUN_YET:
                    self._require_finished(value)
                self._keep(value)
        except BaseException as error:
            self._note(error, share)
        finally:
            then(self)

    async def run_async(self, share: Share, then: Callable[[Self], None]) -> None:
        try:
            with self._own_scope, stage(self.name, limit=share.left()):
                self._block = last_entered()
                if type(awaitable := self._function()) is not CoroutineType:
                    self._require_awaitable(awaitable)
                self._keep(await awaitable)
        except BaseException as error:
            self._note(error, share)
        finally:
            then(self)

    def never_ran(self, error: BaseException) -> None:
        self.error = error

    def _keep(self, value: object) -> None:
        self.value, self.has_value = value, True
        # After an `Interrupted` that the function has swallowed, the value is only a fallback.
        self.returned = self._block is not None and self._block.interruption is None

    def _require_finished(self, value: object) -> None:
        try:
            require_finished(self._function, value, f"call {self.name!r}")
        except TypeError:
            self.misused = True
            raise

    def _require_awaitable(self, value: object) -> None:
        if not hasattr(value, "__await__"):
            self.misused = True
            self._require_finished(value)
            raise TypeError(
                f"call {self.name!r} must be async here, but it returned {type(value).__name__}: "
                "run it in a thread with `lambda: to_thread(function)`, or use the form of this "
                "call without _async"
            )

    def _note(self, error: BaseException, share: Share) -> None:
        block = self._block
        if block is None:  # the stage did not let it begin
            if not isinstance(error, Cancelled | DeadlineExceeded):
                self.error = error
            return
        if block.state is RAN_OUT:
            self.stop = error.__cause__
        else:
            self.error = error
            for token in (current_token(), share.around, self._own_token):
                if self.error is not None:
                    self.error = without_stops(self.error, token)
            if self.error is None:
                self.stop = error
        self.late = share.overrun() > 0


def read_calls(calls: Mapping[str, Callable[[], Any]], *, plain: bool) -> list[Call]:
    """Refuse a mistake in any of them before the first one starts."""
    try:
        if not isinstance(calls, Mapping):
            raise TypeError(
                "calls must map names to functions, as in {'ads': load_ads}, "
                f"not be a {type(calls).__name__}"
            )
        for name, function in calls.items():
            if plain or type(name) is not str or not callable(function):
                _check(name, function, plain=plain)
    except TypeError:
        _close_coroutines(calls)
        raise
    return [Call(name, function) for name, function in calls.items()]


def _check(name: object, function: object, *, plain: bool) -> None:
    from inspect import iscoroutinefunction  # which is slow to import

    if not isinstance(name, str):
        raise TypeError(f"the name of a call must be a string, not {name!r}")
    if type(function) is CoroutineType or (plain and iscoroutinefunction(function)):
        raise TypeError(
            f"call {name!r} is async: await the _async form of this call, and give it the function"
            if plain
            else f"call {name!r} is a coroutine: pass the async function itself, without calling "
            "it, or `lambda: function(argument)`"
        )
    if not callable(function):
        raise TypeError(
            f"call {name!r} must be a function, not {type(function).__name__}: pass it without "
            "calling it, or `lambda: function(argument)`"
        )


def _close_coroutines(calls: object) -> None:
    """Each would add a warning that it was never awaited."""
    given = calls.values() if isinstance(calls, Mapping) else calls
    if isinstance(calls, Mapping | list | tuple | set):
        for each in given:  # type: ignore[attr-defined]
            close_unstarted(each)


Discard = Callable[[Any], object]

_NAMED = 4
_DISCARD_SECONDS = 1  # as for any cleanup


def log_losses(title: str, calls: Sequence[Call], told: Sequence[Call] = ()) -> None:
    """Log each call's error and commit, except for the calls whose outcome the caller is `told`."""
    for call in calls:
        if call in told:
            continue
        if (error := errors_in(call.error)) is not None:
            log.warning(
                "call %r of %s failed, and its error is not raised", call.name, title, error=error
            )
        if call.commit is not None:
            log.warning(
                "the result of call %r of %s is not used, but %s",
                call.name,
                title,
                str(call.commit),
            )


def discard_all(discard: Discard, calls: Sequence[Call]) -> None:
    """Give `discard` the value of each call, whatever it raises for another."""

    def discard_one(call: Call) -> None:
        with _discarding(call):
            discard(call.value)

    with ExitStack() as stack:
        for call in reversed(calls):
            stack.callback(discard_one, call)


async def discard_all_async(discard: Discard, calls: Sequence[Call]) -> None:
    async def discard_one(call: Call) -> None:
        with _discarding(call):
            if hasattr(closing := discard(call.value), "__await__"):
                await closing

    async with AsyncExitStack() as stack:
        for call in reversed(calls):
            stack.push_async_callback(discard_one, call)


@contextmanager
def _discarding(call: Call) -> Iterator[None]:
    try:
        with shield(None), time_limit(_DISCARD_SECONDS):
            yield
    except Exception as error:
        log.warning("could not discard the result of call %r", call.name, error=error)


def name_some(calls: Sequence[Call]) -> str:
    """`'a', 'b' and 'c'`, cut short if there are many."""
    names = [repr(call.name) for call in calls[:_NAMED]]
    last = f"{len(calls) - _NAMED:,} more" if len(calls) > _NAMED else names.pop()
    return f"{', '.join(names)} and {last}" if names else last
