"""Cooperative cancellation and end-to-end time budgets, for plain code, threads, asyncio and trio.

`time_limit` puts a limit on a block. It interrupts awaits and, once `patching.patch_blocking()` has
been called, ordinary blocking calls. Other work stops at a `check()`. No thread is killed.

Underneath, a `CancellationSource` asks for a stop, and its `CancellationToken` carries the request.
Each block makes a token current. A stop travels up as `Cancelled`, to the block that owns it. That
raises `DeadlineExceeded` if its own limit ran out or, if it is a boundary, makes a `StopReport`.
A blocking call that a limit ends raises `Interrupted`: a `Cancelled` that `except Exception` sees.

A `DeadlineBudget` is such a boundary, with one allowance that its stages share:

    with DeadlineBudget(2.0) as budget:
        with budget.stage("profile"):
            profile = load_profile()
        with budget.stage("render"):  # has what is left
            page = render(profile)
"""

from . import _django_threads
from ._blocks.current import check, current_token
from ._blocks.scope import scope, shield
from ._blocks.time_limit import time_limit
from ._tokens.clock import Clock, SystemClock
from ._tokens.durations import parse_duration
from ._tokens.errors import DeadlineExceeded
from ._tokens.registration import Registration
from ._tokens.source import CancellationSource
from ._tokens.token import NEVER, CancellationToken, Cancelled, Interrupted
from ._waits.as_cancellation import as_cancellation
from ._waits.guard import guard
from ._waits.waiting import result_of, result_of_async, sleep, sleep_async
from ._workflows.budget import DeadlineBudget
from ._workflows.commands import Command, Invoker, observe, observe_async
from ._workflows.commit import commit
from ._workflows.listeners import on_report
from ._workflows.overruns import on_overrun
from ._workflows.records import StageRecord
from ._workflows.report import StopKind, StopReport
from ._workflows.side_by_side import all_of, all_of_async, first_of, first_of_async
from ._workflows.side_by_side.runners import at_thread_end as _at_thread_end
from ._workflows.stage import stage

__version__ = "0.3.0"

__all__ = [
    "NEVER",
    "CancellationSource",
    "CancellationToken",
    "Cancelled",
    "Clock",
    "Command",
    "DeadlineBudget",
    "DeadlineExceeded",
    "Interrupted",
    "Invoker",
    "Registration",
    "StageRecord",
    "StopKind",
    "StopReport",
    "SystemClock",
    "all_of",
    "all_of_async",
    "as_cancellation",
    "check",
    "commit",
    "current_token",
    "first_of",
    "first_of_async",
    "guard",
    "observe",
    "observe_async",
    "on_overrun",
    "on_report",
    "parse_duration",
    "result_of",
    "result_of_async",
    "scope",
    "shield",
    "sleep",
    "sleep_async",
    "stage",
    "time_limit",
]

_at_thread_end.append(_django_threads.close_connections)

for _name in __all__:  # for tracebacks, and so that a pickle does not depend on the layout inside
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
