"""Test timed and cancellable code without waiting for it."""

from ._clock import ManualClock
from ._sweep import sweep, sweep_async

__all__ = ["ManualClock", "sweep", "sweep_async"]
