"""Cooperative cancellation and end-to-end time budgets, for plain code, threads, asyncio and trio.

A `CancellationSource` can ask for a stop. Its `CancellationToken` carries that request, and the
work decides where it is safe to look: `token.check()` raises `Cancelled`, and so do the waits.
Sources can be linked to other tokens and given a timeout. No thread is ever killed.

A scope makes a token current, so that `check()` and the waits find it unasked. In a task it also
interrupts awaits. `Cancelled` travels up to the token's owner, which raises `DeadlineExceeded` if
its own limit ran out or, if it is a boundary, returns a `StopReport` of what it observed.

A `DeadlineBudget` is such a boundary, with one allowance that its stages share:

    with DeadlineBudget(2.0) as budget:
        with budget.stage("profile") as token:
            profile = load_profile(token)
        with budget.stage("render") as token:  # has what is left
            page = render(profile, token)
"""

from ._core.clock import Clock, SystemClock
from ._core.errors import Cancelled, DeadlineExceeded
from ._core.registration import Registration
from ._core.source import CancellationSource
from ._core.token import NEVER, CancellationToken
from ._scopes.current import check, current_token
from ._scopes.scope import scope
from ._scopes.shield import shield
from ._typing import TYPE_CHECKING
from ._waits.as_cancellation import as_cancellation
from ._waits.guard import guard
from ._waits.results import result_of, result_of_async
from ._waits.sleep import sleep, sleep_async

if TYPE_CHECKING:
    from ._workflows.api import (
        Command,
        DeadlineBudget,
        Invoker,
        StageRecord,
        StopKind,
        StopReport,
        observe,
        observe_async,
        on_report,
        stage,
    )
else:

    def __getattr__(name):
        """Load the workflows on first use: with `enum`, they would double the import time."""
        if name not in __all__:
            raise AttributeError(f"module 'stopcard' has no attribute {name!r}")
        import sys

        from ._workflows import api

        globals().update({each: getattr(api, each) for each in api.__all__})
        if getattr(sys, "_is_gil_enabled", lambda: True)():  # else a lookup may be half done
            globals().pop("__getattr__", None)  # which slows every `stopcard.name` down
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "NEVER",
    "CancellationSource",
    "CancellationToken",
    "Cancelled",
    "Clock",
    "Command",
    "DeadlineBudget",
    "DeadlineExceeded",
    "Invoker",
    "Registration",
    "StageRecord",
    "StopKind",
    "StopReport",
    "SystemClock",
    "as_cancellation",
    "check",
    "current_token",
    "guard",
    "observe",
    "observe_async",
    "on_report",
    "result_of",
    "result_of_async",
    "scope",
    "shield",
    "sleep",
    "sleep_async",
    "stage",
]
