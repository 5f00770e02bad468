"""Who hears of reports, and of the boundaries and stages that are under way."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .._tokens import log
from .._tokens.arguments import require_plain_callable
from .._tokens.registration import Registration
from .report import StopReport

Tracer = Callable[[Any], Callable[[], object]]
F = TypeVar("F", bound=Callable[..., object])

listeners: dict[Registration, Callable[[StopReport[Any]], object]] = {}

tracers: dict[Registration, Tracer] = {}
"""Each is called with a boundary, or a stage's or commit's `Entry`, as its block is entered.

What it returns is called, in the same context, once the block is left and its outcome is written.
"""


def on_report(listener: Callable[[StopReport[Any]], object]) -> Registration:
    """Call `listener(report)` for every report in the process, returned or not, until unregistered.

    It runs where the budget, command or request ends, so keep it quick. An error in it is logged.
    Raises `TypeError` for an async function.
    """
    require_plain_callable(listener, "listener")
    return add_to(listeners, listener)


def add_to(table: dict[Registration, F], function: F) -> Registration:
    registration = Registration(function, dict.pop, table)
    table[registration] = function
    return registration


def call_each(functions: Iterable[Callable[..., Any]], *args: object) -> list[Any]:
    """The results of those that do not fail."""
    results = []
    for function in functions:
        try:
            results.append(function(*args) if args else function())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            log.exception("error in the listener %r", function)
    return results


def begin_tracing(subject: object) -> list[Callable[[], object]]:
    """What to call when `subject` ends, in order."""
    endings = call_each(tracers.copy().values(), subject)
    endings.reverse()
    return endings
