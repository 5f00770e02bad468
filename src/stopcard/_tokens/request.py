"""The record of one request to stop, shared by every token that it reaches."""

from __future__ import annotations

from itertools import count
from typing import Protocol

from .clock import Clock
from .system import stamp_ns

TIMED_OUT = "timed out"

_serial = count(1)


class _Origin(Protocol):
    _clock: Clock
    _of_source: bool


class Request:
    """A request that is made now or, given `due`, a deadline that passed then.

    `is_expiry` says that a block's own limit ran out, as against a cancel or a source's timeout.
    """

    __slots__ = (
        "__weakref__",
        "clock",
        "is_expiry",
        "reason",
        "serial",
        "system_time",
        "timed_out",
        "when",
    )

    def __init__(
        self, origin: _Origin, reason: object, timed_out: bool, due: int | None = None
    ) -> None:
        self.clock = clock = origin._clock
        self.reason = reason
        self.timed_out = timed_out
        self.is_expiry = timed_out and not origin._of_source
        if due is None:
            self.when, self.system_time, self.serial = clock.now_ns(), stamp_ns(), next(_serial)
        else:  # a deadline has passed before anything else happens at the same reading
            self.when, self.system_time, self.serial = due, clock._hooks.system_time(due), 0

    def precedes(self, other: Request) -> bool:
        if self.clock is other.clock:
            return (self.when, self.serial) < (other.when, other.serial)
        return (self.system_time, self.serial) < (other.system_time, other.serial)
