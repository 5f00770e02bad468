"""`commit`: the point of no return."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from types import TracebackType
from weakref import WeakKeyDictionary

from .._blocks.block import (
    OPEN,
    RAN_OUT,
    SHIELD,
    Block,
    current_block,
    last_entered,
    raise_in_place_of,
)
from .._tokens import log
from .._tokens.arguments import require_name
from .._tokens.async_with import AsyncWith
from .._tokens.durations import SECOND, Duration, optional_ns, show
from .._tokens.errors import expiry
from .._tokens.lowlevel import ns_left, raise_stop, token_apart
from .._tokens.token import CancellationToken, Cancelled, joined
from .boundary import Boundary
from .delay import Delay
from .listeners import begin_tracing, call_each, tracers
from .records import Entry, Outcome, explain_commit, outcome_of
from .stage import Stage, innermost_boundary, is_commit, is_shield


class CommitEntry(Entry):
    """A commit as one boundary sees it, on that boundary's clock."""

    _origin = 0  # its owner gives it times from the boundary's start

    def __init__(self, name: str, started: int, grace: int | None) -> None:
        self._name, self._started, self._given = name, started, grace
        self._outcome, self._block = "running", None

    def end(self, ended: int, outcome: Outcome) -> None:
        self._ended, self._outcome = ended, outcome

    def __str__(self) -> str:
        return explain_commit(self._name, self._outcome)


class _CommitNote:
    """The commits that a block's error names: the last, and a few whose effect is unknown."""

    def __init__(self, earlier: object, last: CommitEntry) -> None:
        before = earlier._entries if isinstance(earlier, _CommitNote) else []
        unknown = [each for each in before if each._outcome not in ("completed", "failed")]
        self._entries: list[CommitEntry] = [*unknown[:4], last]

    def __str__(self) -> str:
        return ", ".join(map(str, self._entries))


class Commit(AsyncWith):
    """A shield that also tells the blocks around, up to the nearest `shield`, what has begun."""

    __slots__ = ("_block", "_budget", "_ending", "_entries", "_grace", "_name", "_own", "_unused")

    def __init__(self, budget: Boundary | None, name: str, grace: Duration | None) -> None:
        self._budget = budget
        self._name = require_name(name)
        self._grace = optional_ns(grace, "grace")
        if self._grace is not None and self._grace <= 0:
            raise ValueError(f"grace must be positive, or None for no limit, not {grace!r}")
        self._block: Block | None = None
        self._unused = True

    def __del__(self) -> None:
        if getattr(self, "_unused", False):  # the work after it was taken for protected
            owner = "" if self._budget is None else "budget."
            log.warning("commit %r did nothing: write `with %scommit(...):`", self._name, owner)

    def __enter__(self) -> CancellationToken:
        if self._block is not None:
            raise RuntimeError("this commit is open already: call commit() for each block")
        self._unused = False
        outer = current_block()
        around, base, budget = self._find_place(outer)
        with ExitStack() as ending:
            delays = self._hold_off(around, base, budget, ending)
            token = token_apart(outer.token if budget is None else budget._token, self._grace)
            block = Block(SHIELD, token, outer, None, owner=Commit)
            if block.interrupter is not None:
                try:
                    ending.callback(block.interrupter.defer_cancellation(_is_inside(block)))
                except BaseException:
                    block.leave(None)
                    raise
            delays.grace = self._grace
            self._own = CommitEntry(self._name, 0, self._grace)
            self._entries = _put_on_record(self._own, around, budget)
            if tracers:
                ending.callback(call_each, begin_tracing(self._own))
            self._block, self._ending = block, ending.pop_all()
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is None:
            raise RuntimeError("this commit is not open")
        with self._ending:
            cut = None if block.interrupter is None else block.interrupter.cancellation_that_cut()
            leaving = block.leave(cut if error is None else error)
            _end_on_record(self._own, self._entries, outcome := outcome_of(block, leaving))
        if outcome == "stopped" and not isinstance(leaving, Cancelled | KeyboardInterrupt):
            log.error(
                "commit %r was cut short, so its effect is unknown", self._name, error=leaving
            )
        if block.state is RAN_OUT:
            grace = (self._grace or 0) / SECOND
            problem = f"did not finish within its grace of {show(grace)}, so its effect is unknown"
            raise expiry(f"commit {self._name!r} {problem}", self._name, grace) from leaving
        raise_in_place_of(error, leaving)

    def _find_place(self, outer: Block) -> tuple[list[Block], CancellationToken, Boundary | None]:
        """The open blocks around, the token to check, and the boundary that it belongs to."""
        around, base, budget = _reach(outer), outer.token, self._budget
        if budget is None:
            running = (each for each in _boundaries(around) if each._ended is None)
            if (budget := next(running, None)) is None:
                return around, base, None
        budget._admit()
        is_guest = budget not in _boundaries(around)
        if is_guest and not _in_commit(around):
            base = joined(budget._token, base)
        if is_guest or (budget._block is not None and budget._block not in outer.chain()):
            # It was handed the budget, but not its context. Any open stage may be waiting for it.
            stages = (entry._block for entry in _open_stages(budget))
            homes = [block for block in (*stages, budget._block) if block is not None]
            around += [block for home in homes for block in _reach(home)]
        return list(dict.fromkeys(around)), base, budget

    def _hold_off(
        self,
        around: list[Block],
        base: CancellationToken,
        budget: Boundary | None,
        ending: ExitStack,
    ) -> "_Delays":
        """Check, and take away all that could stop the commit's result, until `ending`."""
        waiting = [it for each in around if (it := each.interrupter) and not it.is_calling()]
        for block in around:
            # Before the check, so that no interrupt gets in between. One that is due stays due.
            if (interrupter := block.interrupter) is not None and ns_left(block.token) != 0:
                interrupter.hold(self)
                ending.callback(interrupter.end_hold, self, waiting)
        checked = list(takewhile(lambda block: not is_commit(block), around))
        for boundary in _boundaries(checked, None if _in_commit(around) else budget):
            boundary._end_overdue_delays(checked)
        delays = _Delays()
        try:
            base.check()
            if budget is not None:
                ending.callback(delays.end)
                stages = [
                    each for each in around if type(each.owner) is Stage and each.boundary is budget
                ]
                for each in (*stages, None):
                    delays.begin(budget._delay(each))
                if ns_left(base) == 0:  # a request got in first
                    raise_stop(base)
        except Cancelled as stop:
            if budget is not None and not any(each.boundary is budget for each in around):
                budget._raise_if_unentered(stop)
            raise
        return delays


def _put_on_record(
    own: CommitEntry, around: list[Block], budget: Boundary | None
) -> dict[Boundary, CommitEntry]:
    """Tell the blocks `around` that a commit has begun, and give each boundary an entry for it."""
    for block in around:
        block.note_commit(_CommitNote(block.commit, own))
    entries = {}
    for boundary in _boundaries(around, budget):
        if boundary._ended is None:
            started = boundary._clock.now_ns() - boundary._started
            entry = entries[boundary] = CommitEntry(own._name, started, own._given)
            boundary._add_commit(entry)
            if boundary is budget:
                boundary._stages.append(entry)
    return entries


def _end_on_record(
    own: CommitEntry, entries: dict[Boundary, CommitEntry], outcome: Outcome
) -> None:
    own.end(0, outcome)
    for boundary, entry in entries.items():
        if boundary._ended is None:
            entry.end(boundary._clock.now_ns() - boundary._started, outcome)


def record_late_commit(name: str) -> None:
    """Note a write that has just gone through, if it did so after the request to stop.

    The blocks around then skip their exit check. It puts off nothing.
    """
    if ns_left((block := current_block()).token) == 0:
        around, own = _reach(block), CommitEntry(name, 0, None)
        entries = _put_on_record(own, around, innermost_boundary(block))
        _end_on_record(own, entries, "completed")


class _Delays:
    """The delays of one commit. If the commit never begins, they end with no grace."""

    def __init__(self) -> None:
        self.grace: int | None = 0
        self._begun: list[Delay] = []

    def begin(self, delay: Delay) -> None:
        self._begun.append(delay)
        delay.begin_commit()

    def end(self) -> None:
        for delay in self._begun:
            delay.end_commit(self.grace)


# For each budget: how much of its journal has been read, and the places of the open stages.
_read: WeakKeyDictionary[Boundary, tuple[int, list[int]]] = WeakKeyDictionary()


def _open_stages(budget: Boundary) -> list[Entry]:
    """Reads the journal on from last time, or many commits would take quadratic time."""
    journal, (start, were_open) = budget._stages, _read.get(budget, (0, []))
    end = len(journal)
    are_open = [at for at in (*were_open, *range(start, end)) if journal[at]._block is not None]
    _read[budget] = end, are_open
    return [journal[at] for at in are_open]


def _reach(block: Block) -> list[Block]:
    """The open blocks from `block` outwards. Nothing reaches out through a shield."""
    inside = takewhile(lambda each: not is_shield(each), block.chain())
    return [each for each in inside if each.state is OPEN]


def _boundaries(blocks: list[Block], more: Boundary | None = None) -> list[Boundary]:
    found = dict.fromkeys([*(block.boundary for block in blocks), more])
    return [boundary for boundary in found if boundary is not None]


def _in_commit(blocks: list[Block]) -> bool:
    return any(is_commit(block) for block in blocks)


def _is_inside(block: Block) -> Callable[[], bool]:
    return lambda: block in last_entered().chain()


def commit(name: str = "commit", *, grace: Duration | None) -> Commit:
    """A block that, once begun, no stop from outside can cut: for a payment, say.

        with commit("charge", grace=30):
            charge(card)

    It checks on entry. The deadline of the innermost budget or request is then put off until
    `grace` after the block has ended, and its caller's cancel until one second after. A late result
    is a success, and the framework's own cancellation waits for the block.
    Raises `DeadlineExceeded` if the grace stops it, since its effect is then unknown.
    """
    return Commit(None, name, grace)
