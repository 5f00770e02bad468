"""The public names of this layer."""

from .budget import DeadlineBudget
from .commands import Command, Invoker
from .listeners import on_report
from .observe import observe, observe_async
from .records import StageRecord
from .report import StopKind, StopReport
from .stage import stage

__all__ = [
    "Command",
    "DeadlineBudget",
    "Invoker",
    "StageRecord",
    "StopKind",
    "StopReport",
    "observe",
    "observe_async",
    "on_report",
    "stage",
]
