"""Random programs of blocks, blocking calls, loops and handlers, as source text in virtual time."""

import queue
import time
from contextlib import contextmanager, suppress
from textwrap import indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stopcard
from stopcard import Cancelled, DeadlineBudget, DeadlineExceeded, Interrupted, current_token
from stopcard.testing import virtual_time

pytestmark = pytest.mark.usefixtures("patched")

TOTAL = 4


class UnrelatedError(Exception):
    pass


class WrapperError(Exception):
    pass


class Run:
    """What the program calls, and what it has seen."""

    def __init__(self, clock):
        self.clock, self.faults = clock, []
        self.interruptions, self.requests = [], set()
        self.unrelated = None  # the error that must come out

    def call(self, kind, seconds):
        try:
            with suppress(queue.Empty):
                time.sleep(seconds) if kind == "sleep" else queue.Queue().get(timeout=seconds)
        except Interrupted as stop:
            self.interruptions.append(stop)
            raise

    @contextmanager
    def block(self, manager):
        """Notes a block that reports success after an interruption, or ends too late."""
        began, stops_before = len(self.interruptions), set(self.requests)
        with manager:
            token = current_token()
            due = self.clock.elapsed + token.remaining
            try:
                yield
            finally:
                self.requests |= {token._request()} if token.requested else set()
                # Each stop has its own second, and an inner one's may have begun first.
                if self.clock.elapsed > due + len(self.requests - stops_before or [token]) + 1e-6:
                    self.faults.append(f"due at {due}, ended at {self.clock.elapsed}")
        was_dropped = getattr(manager, "_outcome", None) == "timed-out"  # an optional stage
        if not was_dropped and any(each.came_through(token) for each in self.interruptions[began:]):
            self.faults.append("an interrupted block reported success")

    def fail(self):
        self.unrelated = UnrelatedError()
        raise self.unrelated

    def cleanup_failed(self, error):
        """Python itself drops an error if a `finally` raises another."""
        if error is not self.unrelated:
            self.unrelated = None


def compound(template, *bodies):
    return template.format(*(indent(body, " ") for body in bodies))


SECONDS = st.sampled_from([0.1, 0.7, 2.5, 60])
CALLS = st.builds("run.call({!r}, {})".format, st.sampled_from(["sleep", "get"]), SECONDS)
BLOCKS = st.builds(
    str.format,
    st.sampled_from(
        [
            "time_limit({})",
            "stage('required', limit={})",
            "stage('optional', limit={}, optional=True)",
            "DeadlineBudget({})",
            "scope(None)",
            "scope(CancellationSource(timeout={}).token)",
        ]
    ),
    SECONDS,
)
HANDLER = "try:\n{}\nexcept UnrelatedError:\n raise\nexcept Exception as error:\n"
ENDINGS = ["pass", "raise", "raise WrapperError", "raise WrapperError from error"]
FINALLY = "try:\n{}\nfinally:\n try:\n{}\n except BaseException as error:\n"
FINALLY += "  run.cleanup_failed(error)\n  raise"


def statements(body):
    return st.one_of(
        st.builds("{}\n{}".format, body, body),
        st.builds(lambda block, it: compound(f"with run.block({block}):\n{{}}", it), BLOCKS, body),
        st.builds(lambda it: compound("while True:\n{}", it), body),
        st.builds(
            lambda it, first, end: compound(HANDLER + "{}", it, f"{first}\n{end}"),
            body,
            st.just("pass") | body,
            st.sampled_from(ENDINGS),
        ),
        st.builds(lambda it, last: compound(FINALLY, it, indent(last, " ")), body, body),
        st.builds(lambda it: compound("try:\n{}\nfinally:\n run.fail()", it), body),
    )


PROGRAMS = st.recursive(CALLS, statements, max_leaves=8)


@settings(max_examples=max(400, settings().max_examples))
@given(PROGRAMS)
def test_each_ends_on_time_reports_no_false_success_and_loses_no_error(program):
    try:
        code = compile(program, "/app/program.py", "exec")
    except SyntaxError as error:
        assert "too many statically nested blocks" in str(error)
        return
    with virtual_time() as clock:
        run, outcome = Run(clock), None
        try:
            with run.block(DeadlineBudget(TOTAL)):
                exec(code, {**vars(stopcard), **globals(), "run": run})
        except (Cancelled, DeadlineExceeded, UnrelatedError, WrapperError) as error:
            outcome = error
    assert run.faults == []
    assert run.unrelated is None or outcome is run.unrelated
