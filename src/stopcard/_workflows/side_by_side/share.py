"""The time that the calls of one group have between them."""

from ..._blocks.current import current_token
from ..._tokens.durations import SECOND, Duration, least, optional_ns
from ..._tokens.lowlevel import child_clock, ns_left
from ..stage import reserve_ns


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
        """In seconds, and negative once it is overdue. None if it has no limit of its own."""
        return None if self._due is None else (self._due - self.clock.now_ns()) / SECOND

    def is_spent(self) -> bool:
        return self._due is not None and self._due <= self.clock.now_ns()

    def overrun(self) -> int:
        return 0 if self._due is None else max(0, self.clock.now_ns() - self._due)
