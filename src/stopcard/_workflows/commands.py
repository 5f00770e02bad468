"""A boundary around one call: `observe`, and named commands with the timeout that each gets."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

from .._tokens import log
from .._tokens.arguments import require_callable, require_name
from .._tokens.clock import Clock, require_clock
from .._tokens.durations import SECOND, Duration, parse_duration, positive_ns, to_ns
from .._tokens.token import CancellationToken
from .boundary import Boundary
from .report import StopReport

T = TypeVar("T")
Origin = Literal["invocation", "configured", "constructor", "default"]
T_co = TypeVar("T_co", covariant=True)

_REMEMBERED_WARNINGS = 1024


def observe(
    operation: Callable[[CancellationToken], T],
    *,
    caller: CancellationToken | None = None,
    deadline: CancellationToken | None = None,
    name: str | None = None,
) -> StopReport[T]:
    """Run `operation(token)` under `caller`, `deadline` and the current token, and report on it.

    It checks before and after, so a late result is not a success. Only a `Cancelled` that came
    through `token` becomes a report. Anything else is raised unchanged, and so is a stop that
    belongs to a scope further out. Raises `TypeError` for an async operation.
    """
    require_callable(operation, "operation")
    boundary = Boundary(None, caller, deadline, None, name, interrupt=True)
    return boundary._run(operation, boundary._token, boundary._started)


async def observe_async(
    operation: Callable[[CancellationToken], Awaitable[T]],
    *,
    caller: CancellationToken | None = None,
    deadline: CancellationToken | None = None,
    name: str | None = None,
    interrupt: bool = True,
) -> StopReport[T]:
    """Like `observe`, for an async operation. With `interrupt=False`, only its checks stop it."""
    require_callable(operation, "operation")
    boundary = Boundary(None, caller, deadline, None, name, interrupt)
    return await boundary._run_async(operation, boundary._token, boundary._started)


class Timeout(NamedTuple):
    seconds: float
    origin: Origin


class Command(Generic[T_co]):
    """A named `operation(token)`, sync or async, with the timeout that its author suggests.

    Raises `TypeError` for an argument of the wrong type. A `timeout` that is not positive and
    finite is passed over when the command is invoked.
    """

    __slots__ = ("name", "operation", "timeout")

    def __init__(
        self,
        name: str,
        operation: Callable[[CancellationToken], T_co],
        timeout: Duration | None = None,
    ) -> None:
        require_callable(operation, "operation")
        if timeout is not None and timeout == timeout:  # NaN only falls through
            to_ns(timeout, "timeout")
        self.name = require_name(name)
        self.operation = operation
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"Command({self.name!r}, {self.operation!r}, timeout={self.timeout!r})"


class Invoker:
    """Runs commands, each under the first timeout that is set and valid.

    In order: the invocation's, the one in `timeouts` under the command's name, the command's own,
    and `default`. `timeouts` is read at each call, and may hold text such as `"3"` or `"250ms"`.
    A configured or constructor timeout that is not positive and finite falls through, with one
    logged warning. Raises `ValueError` if `default` is such a value.
    """

    __slots__ = ("_clock", "_default", "_timeouts", "_warned")

    def __init__(
        self,
        timeouts: Mapping[str, Duration | str | None] | None = None,
        *,
        default: Duration = 2.0,
        clock: Clock | None = None,
    ) -> None:
        if timeouts is not None and not hasattr(timeouts, "get"):
            raise TypeError(f"timeouts must be a mapping by command name, not {timeouts!r}")
        self._timeouts = timeouts
        self._default = positive_ns(default, "default")
        self._clock = None if clock is None else require_clock(clock)
        self._warned: dict[tuple[str, Origin], str] = {}

    def invoke(
        self,
        command: Command[T],
        *,
        timeout: Duration | None = None,
        deadline: CancellationToken | None = None,
        caller: CancellationToken | None = None,
    ) -> StopReport[T]:
        """Run a sync command, and return a report of its value or its stop. An error is raised.

        `timeout`, or else a `deadline` token, replaces every other timeout; both is a `TypeError`.
        `caller` adds a way to stop.
        """
        boundary = self._boundary(command, timeout, deadline, caller, interrupt=True)
        return boundary._run(command.operation, boundary._token, boundary._started)

    async def invoke_async(
        self,
        command: Command[Awaitable[T]],
        *,
        timeout: Duration | None = None,
        deadline: CancellationToken | None = None,
        caller: CancellationToken | None = None,
        interrupt: bool = True,
    ) -> StopReport[T]:
        """Like `invoke`, for an async command. With `interrupt=False`, only its checks stop it."""
        boundary = self._boundary(command, timeout, deadline, caller, interrupt=interrupt)
        return await boundary._run_async(command.operation, boundary._token, boundary._started)

    def timeout_for(self, command: Command[object], timeout: Duration | None = None) -> Timeout:
        """The timeout that an invocation would get now, as `.seconds` and `.origin`."""
        ns, origin = self._choose(command, timeout)
        return Timeout(float("inf") if ns is None else ns / SECOND, origin)

    def _boundary(
        self,
        command: Command[object],
        timeout: Duration | None,
        deadline: CancellationToken | None,
        caller: CancellationToken | None,
        *,
        interrupt: bool,
    ) -> Boundary:
        if deadline is None:
            allowance = self._choose(command, timeout)[0]
        elif timeout is None:
            allowance = None
            _require_command(command)
        else:
            raise TypeError("pass timeout or deadline, not both; to add a token, pass it as caller")
        return Boundary(allowance, caller, deadline, self._clock, command.name, interrupt)

    def _choose(
        self, command: Command[object], timeout: Duration | None
    ) -> tuple[int | None, Origin]:
        if type(command) is not Command:
            _require_command(command)
        if timeout is not None:
            ns = to_ns(timeout, "timeout")
            return None if ns is None else max(ns, 0), "invocation"
        configured = None if self._timeouts is None else self._timeouts.get(command.name)
        if configured is not None and (ns := self._read(command, configured, "configured")):
            return ns, "configured"
        own = command.timeout
        if own is not None and (ns := self._read(command, own, "constructor")):
            return ns, "constructor"
        return self._default, "default"

    def _read(self, command: Command[object], value: object, origin: Origin) -> int | None:
        try:
            return positive_ns(
                parse_duration(value) if isinstance(value, str) else value, "timeout"
            )
        except (TypeError, ValueError) as error:
            key, problem = (command.name, origin), f"{value!r}: {error}"
            if self._warned.get(key) != problem:
                if len(self._warned) >= _REMEMBERED_WARNINGS:
                    self._warned.clear()
                self._warned[key] = problem
                log.warning("command %r: ignoring the %s timeout %s", command.name, origin, problem)
            return None


def _require_command(command: object) -> None:
    if not isinstance(command, Command):
        raise TypeError(f"command must be a Command(name, operation), not {command!r}")
