"""When each call of a group starts, which ending stops the rest, and what the group then gives.

One runner calls all of it, except `run` and `run_async`, which each call's own thread or task does.
Those only add to collections and set flags, so that no lock is needed.
"""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any, ClassVar, NoReturn, TypeVar

from ..._blocks.scope import shield
from ..._blocks.time_limit import explain_overrun
from ..._blocks.wrapped import log_wrapping_error
from ..._tokens.arguments import require_bool
from ..._tokens.durations import SECOND, Duration, show, to_ns
from ..._tokens.errors import errors_in, expiry
from ..._tokens.lowlevel import ns_left
from ..._tokens.source import CancellationSource
from ..._tokens.token import NEVER, Cancelled
from ..._tokens.wait import Wait
from .call import Call, Following, Share, log_losses, name_some

W = TypeVar("W", bound=Wait)


class Group:
    """What `all_of` and `first_of` have in common."""

    _title: ClassVar[str]

    context: Context  # of which each call gets a copy

    def __init__(self, calls: list[Call], share: Share) -> None:
        self._calls, self._share = calls, share
        self._source = CancellationSource()  # stops every call
        self._started = 0
        self._closed = False  # no more calls will start
        self._ended: set[Call] = set()
        self._failed: list[Call] = []  # those whose error ends the group
        self._used: list[Call] = []  # those whose values are in the outcome
        self._taken: list[Call] = []  # see `take_results`
        self._wait: Wait | None = None

    # For the runner.

    def scope(self) -> Following:
        return Following(self._source.token)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A stop reaches the calls by their tokens. The runner only waits, so it is shielded."""
        self.context = copy_context()
        try:
            with shield(None):
                yield
        except BaseException as error:
            self.stop(error)
            log_losses(self._title, self._calls)
            raise

    def due_calls(self) -> Iterator[Call]:
        """The calls to start now."""
        while self._may_start() and (count := self._take_turns()):
            for call in self._calls[self._started : self._started + count]:
                if not self._closed:  # by a call that has ended meanwhile
                    self._started += 1
                    yield call

    def is_over(self) -> bool:
        return len(self._ended) == self._started and not self._may_start()

    def next_wait(self, kind: type[W]) -> W:
        """A wait that ends once there may be a call to start, or the group is over."""
        timeout = self._time_to_turn() if self._may_start() else None
        # A manual clock jumps for a wait without `done`, which it takes for a sleep.
        wait = self._wait = kind(NEVER, self._share.clock, timeout, None if timeout else NEVER)
        # The last call to end may not have known of this wait.
        if self.is_over() or (self._may_start() and self._time_to_turn() == 0):
            wait.wake()
        return wait

    def close(self) -> None:
        """Start no more calls, and leave it to the framework to cancel those that are running."""
        self._closed = True
        self._source.close()

    def stop(self, error: BaseException) -> None:
        self._closed = True
        self._source.cancel(f"abandoned after {type(error).__name__}")

    def outcome(self) -> Any:
        """Return the group's result, or raise what stands in its place."""
        if self._failed:
            # Ctrl-C and `SystemExit` go before an earlier error.
            first = min(self._failed, key=lambda call: not _ends_program(call.error))
            log_losses(self._title, self._calls, told=[first])
            raise first.error  # type: ignore[misc]
        return self._result()

    def take_results(self, *, returning: bool) -> list[Call]:
        """The calls whose values the caller does not get, once each."""
        kept = {*self._taken, *(self._used if returning else ())}
        found = [call for call in self._calls if call.has_value and call not in kept]
        self._taken += found
        return found

    # For each call's thread or task.

    def run(self, call: Call) -> None:
        call.run(self._share, self._end)

    def run_async(self, call: Call) -> Coroutine[Any, Any, None]:
        return call.run_async(self._share, self._end)

    def end_unless_ended(self, call: Call, error: BaseException) -> None:
        if call not in self._ended:
            call.never_ran(error)
            self._end(call)

    def _end(self, call: Call) -> None:
        try:
            self._judge(call)
        finally:
            self._ended.add(call)
            news = self._started < len(self._calls) or len(self._ended) == self._started
            if news and (wait := self._wait) is not None and not wait.woken:
                wait.wake()

    def _fail(self, call: Call) -> None:
        self._failed.append(call)
        self._closed = True
        self._source.cancel(f"call {call.name!r} failed")

    def _may_start(self) -> bool:
        if self._closed or self._started == len(self._calls):
            return False
        return ns_left(self._share.around) != 0 and not self._share.is_spent()

    def _raise_cut_short(self, unfinished: list[Call]) -> NoReturn:
        """Raise the stop from further out or, without one, the end of the share."""
        log_losses(self._title, self._calls)
        share = self._share
        # It shows where one of the calls was: one that was stopped on the way, if there is any.
        stopped = [call for call in unfinished if call.stop is not None]
        stop = min(stopped, key=lambda call: call.returned).stop if stopped else None
        if ns_left(share.around) == 0:
            if isinstance(stop, Cancelled) and stop.came_through(share.around):
                raise stop
            raise Cancelled(share.around) from stop
        given = (share.given or 0) / SECOND
        if given:
            problem = f"ran out of time: it was given {show(given)}, and "
            problem += f"{name_some(unfinished)} had not finished"
        elif share.reserve:
            problem = f"cannot start: it has no time, and must leave {show(share.reserve / SECOND)}"
        else:
            problem = "cannot start: its limit is not positive"
        commit = next((call.commit for call in self._calls if call.commit), None)
        problem += f"; {commit}" if commit else explain_overrun(share.overrun())
        raise expiry(f"{self._title} {problem}", unfinished[0].name, given) from stop

    # What sets the two apart.

    def _time_to_turn(self) -> int | None:
        """Nanoseconds until the next call is due, or None if it waits for another to end."""
        raise NotImplementedError

    def _take_turns(self) -> int:
        """How many calls to start now."""
        raise NotImplementedError

    def _judge(self, call: Call) -> None:
        raise NotImplementedError

    def _result(self) -> Any:
        raise NotImplementedError


class AllOf(Group):
    _title = "all_of"

    def __init__(
        self, calls: list[Call], share: Share, optional: bool, at_once: int | None
    ) -> None:
        super().__init__(calls, share)
        self._optional = require_bool(optional, "optional")
        if at_once is not None:
            if isinstance(at_once, bool) or not isinstance(at_once, int):
                raise TypeError(f"at_once must be a whole number or None, not {at_once!r}")
            if at_once < 1:
                raise ValueError(f"at_once must be at least 1, not {at_once}")
        self._at_once = at_once or len(calls)

    def _time_to_turn(self) -> int | None:
        return 0 if self._take_turns() else None

    def _take_turns(self) -> int:
        return self._at_once - (self._started - len(self._ended))

    def _judge(self, call: Call) -> None:
        if call.error is not None:
            self._fail(call)

    def _result(self) -> dict[str, Any]:
        strict = not self._optional
        unfinished = [call for call in self._calls if not call.returned or (strict and call.late)]
        if unfinished:
            if strict or ns_left(self._share.around) == 0:
                self._raise_cut_short(unfinished)
            log_losses(self._title, unfinished)
            for call in unfinished:
                log_wrapping_error(f"call {call.name!r} of {self._title}", call.stop)
        self._used = [call for call in self._calls if call.returned]
        return {call.name: call.value for call in self._used}


class FirstOf(Group):
    _title = "first_of"

    def __init__(self, calls: list[Call], share: Share, stagger: Duration) -> None:
        super().__init__(calls, share)
        if not calls:
            raise ValueError("first_of needs at least one call, or it has nothing to return")
        self._stagger = to_ns(stagger, "stagger")
        if self._stagger is not None and self._stagger < 0:
            raise ValueError(f"stagger must not be negative, not {stagger!r}")
        # One for each, since what the winner has started, such as a stream, must go on.
        self._sources = {call: CancellationSource() for call in calls}
        for call, source in self._sources.items():
            call.follow(source.token)
        self._winners: list[Call] = []  # the first entry decides
        self._last_start = 0
        self._made_up_for = -1  # failures that a start has answered; the first start needs none

    def _time_to_turn(self) -> int | None:
        if self._made_up_for < len(self._ended):
            return 0
        if self._stagger is None:
            return None
        return max(0, self._last_start + self._stagger - self._share.clock.now_ns())

    def _take_turns(self) -> int:
        if self._time_to_turn() != 0:
            return 0
        self._made_up_for = min(self._made_up_for + 1, len(self._ended))
        self._last_start = self._share.clock.now_ns()
        return 1

    def _judge(self, call: Call) -> None:
        if call.error is not None:
            # A stop or a cancellation that is not the group's own is no failure to make up for.
            is_error = isinstance(call.error, Exception) and errors_in(call.error) is not None
            foreign = not is_error and not self._winners
            if foreign or call.misused or _ends_program(call.error):
                self._fail(call)
        elif call.returned:
            self._winners.append(call)
            if self._winners[0] is call:
                self._closed = True
                for other, source in self._sources.items():
                    if other is not call:
                        source.cancel(f"call {call.name!r} was first")

    def _result(self) -> Any:
        if self._winners:
            self._used = self._winners[:1]
            log_losses(self._title, self._calls, told=self._used)
            return self._winners[0].value
        if unfinished := [call for call in self._calls if call.error is None]:
            self._raise_cut_short(unfinished)
        errors: list[Any] = [call.error for call in self._calls]
        raise ExceptionGroup(f"every call of first_of failed: {name_some(self._calls)}", errors)


def _ends_program(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt | SystemExit)
