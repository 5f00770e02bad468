"""`on_report`: every report, for metrics and logs."""

from __future__ import annotations

from .._core import log
from .._core.registration import Registration, require_plain_callable
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .report import StopReport

listeners: dict[Registration, Callable[[StopReport[Any]], object]] = {}


def on_report(listener: Callable[[StopReport[Any]], object]) -> Registration:
    """Call `listener(report)` for every report in the process, returned or not, until unregistered.

    It runs where the boundary ends, so keep it quick. An error in it is logged. Raises `TypeError`
    for an async function.
    """
    require_plain_callable(listener, "listener")
    registration = Registration(listener, dict.pop, listeners)
    listeners[registration] = listener
    return registration


def publish(report: StopReport[Any]) -> None:
    for listener in listeners.copy().values():
        try:
            listener(report)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            log.exception("error in the report listener %r", listener)
