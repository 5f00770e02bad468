"""A deadline is an ordinary failure to a blocking call's caller, and a cancel is not."""

import asyncio
import os
import pickle
import signal
import threading
import time
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import copy_context

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    Command,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    Invoker,
    all_of,
    check,
    commit,
    first_of,
    guard,
    scope,
    shield,
    sleep,
    stage,
    time_limit,
)
from stopcard.integrations.executors import ThreadPoolExecutor, to_thread
from stopcard.integrations.signals import on_signal
from stopcard.testing import virtual_time
from tests.systems import WINDOWS
from tests.tasks import leaves

pytestmark = pytest.mark.usefixtures("patched")


@pytest.fixture
def clock():
    with virtual_time() as clock:
        yield clock


def hang():
    time.sleep(3600)


class Job:
    """Hangs, and notes which of its handlers ran."""

    def __init__(self):
        self.ran, self.began = [], threading.Event()

    def __call__(self, *_):
        try:
            self.began.set()
            hang()
        except Exception as error:
            self.ran.append(type(error))
            raise
        finally:
            self.ran.append("finally")


def inside(block, work):
    with block:
        work()


LIMITS = {
    "time limit": lambda work: inside(time_limit(1), work),
    "stage": lambda work: inside(stage("step", limit=1), work),
    "budget": lambda work: inside(DeadlineBudget(1), work),
    "command": lambda work: Invoker().invoke(Command("c", lambda _: work())).unwrap(),
    "idle limit": lambda work: next(guard((work() for _ in "x"), idle=1)),
    "shield": lambda work: inside(shield(1), work),
    "commit": lambda work: inside(commit(grace=1), work),
    "all_of": lambda work: all_of({"call": work}, limit=1),
    "first_of": lambda work: first_of({"call": work}, limit=1),
}
each_limit = pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)


@each_limit
def test_except_exception_sees_the_expiry_of_a_blocks_own_limit(clock, limit):
    with pytest.raises(DeadlineExceeded):
        limit(job := Job())
    assert job.ran == [Interrupted, "finally"]


def by_a_stop_button(job):
    button = CancellationSource()
    threading.Thread(target=lambda: (job.began.wait(), button.cancel())).start()
    DeadlineBudget(600, caller=button.token).run(job)


def by_a_sources_timeout(job):
    inside(scope(CancellationSource(timeout=0.2).token), job)


def by_cancel_after(job):
    source = CancellationSource()
    with scope(source.token):
        source.cancel_after(0.01)
        job()


def by_sigterm(job):
    if WINDOWS:
        pytest.skip("no process can send SIGTERM on Windows")
    with on_signal():
        terminate = (os.getpid(), signal.SIGTERM)
        threading.Thread(target=lambda: (job.began.wait(), os.kill(*terminate))).start()
        job()


def by_draining_a_pool(job):
    shutdown, draining = CancellationSource(), CancellationSource()
    with scope(shutdown.token), ThreadPoolExecutor(1, draining=draining.token) as pool:
        pool.submit(job)
        job.began.wait()
        draining.cancel()
        shutdown.cancel()


def by_losing_a_hedge(job):
    first_of({"loser": job, "winner": job.began.wait}, limit=600)


def by_a_siblings_error(job):
    all_of({"job": job, "sibling": lambda: (job.began.wait(), {}["key"])}, limit=600)


CANCELS = [by_a_stop_button, by_cancel_after, by_sigterm, by_draining_a_pool]
CANCELS += [by_losing_a_hedge, by_a_siblings_error]


@pytest.mark.parametrize("stop", CANCELS)
def test_no_except_exception_runs_for_work_that_was_called_off(stop):
    with suppress(Cancelled, KeyError, SystemExit):
        stop(job := Job())
    assert job.ran == ["finally"]


def test_nor_does_one_for_a_sources_timeout(clock):
    with pytest.raises(Cancelled):
        by_a_sources_timeout(job := Job())
    assert job.ran == ["finally"]


@pytest.mark.parametrize("call", [check, lambda: sleep(1), lambda: inside(time_limit(1), print)])
def test_stopcards_own_calls_raise_plain_cancelled(clock, call):
    with pytest.raises(DeadlineExceeded) as raised, time_limit(1):
        clock.advance(1)
        call()
    assert type(raised.value.__cause__) is Cancelled


def test_a_loop_that_swallows_errors_ends_when_it_comes_round(clock):
    seen = []
    with pytest.raises(DeadlineExceeded), time_limit(1):
        while True:
            with suppress(Exception):
                seen.append("first")
                hang()
            with suppress(Exception):
                seen.append("second")
                hang()
    assert (seen, clock.elapsed) == (["first", "second", "first"], 1)


def test_each_thread_has_its_own_interruption(clock):
    jobs = {name: Job() for name in "abc"}
    with pytest.raises(DeadlineExceeded), time_limit(1):
        all_of(jobs)
    assert [job.ran for job in jobs.values()] == [[Interrupted, "finally"]] * 3


def swallow():
    with suppress(Exception):
        hang()
    return "a fallback"


@each_limit
def test_swallowing_it_changes_no_outcome(clock, limit):
    with pytest.raises(DeadlineExceeded):
        limit(swallow)


def test_a_scope_that_it_came_through_checks_on_exit(clock):
    with pytest.raises(DeadlineExceeded), time_limit(1):
        inside(scope(None), swallow)
        pytest.fail("went on")


@pytest.mark.parametrize("pool", [futures.ThreadPoolExecutor, ThreadPoolExecutor])
def test_so_does_a_pool_whose_job_has_swallowed_it(clock, pool):
    with pytest.raises(DeadlineExceeded), time_limit(1):
        with pool(1) as workers:
            workers.submit(swallow)
        pytest.fail("went on")


def test_so_does_a_block_around_a_commit(clock):
    def work(_):
        with stage("order"):
            inside(commit(grace=1), lambda: None)
            return swallow()

    report = DeadlineBudget(1).run(work)
    where = [frame.name for frame in report.where]
    assert (report.kind, where) == ("deadline-requested", ["work", "swallow", "hang"])


def test_an_optional_group_leaves_the_fallback_out_and_discards_it(clock):
    closed, calls = [], {"slow": swallow, "quick": int}
    assert all_of(calls, limit=1, optional=True, discard=closed.append) == {"quick": 0}
    assert closed == ["a fallback"]


def test_a_stream_that_swallows_it_does_not_seem_to_have_ended(clock):
    def words():
        yield "one"
        swallow()

    with pytest.raises(DeadlineExceeded):
        list(guard(words(), idle=1))


@pytest.mark.parametrize("begun_at_item", [0, 1, 5])
def test_an_idle_limit_stops_a_call_that_began_during_an_earlier_item(clock, begun_at_item):
    job = Job()

    def words():
        context = copy_context()
        worker = threading.Thread(target=context.run, args=[inside, suppress(Cancelled), job])
        for item in range(8):
            if item == begun_at_item:
                worker.start()
            time.sleep(0.5)
            yield item
        with shield(None):
            worker.join()
        check()

    with pytest.raises(DeadlineExceeded, match="idle"):
        list(guard(words(), idle=1))
    assert (job.ran, clock.elapsed) == ([Interrupted, "finally"], 5)


class ClientError(Exception):
    pass


def wrap(chain):
    try:
        hang()
    except Exception as error:
        if chain == "context":
            raise ClientError  # noqa: B904
        if chain != "later":
            raise ClientError from (error if chain == "cause" else None)
        last = error
    raise ClientError from last


@contextmanager
def wrapping():
    try:
        yield
    except Exception as error:
        raise ClientError from error


WRAPS = {name: lambda name=name: wrap(name) for name in ("cause", "context", "hidden", "later")}
WRAPS["exit"] = lambda: inside(wrapping(), hang)
each_wrap = pytest.mark.parametrize("work", WRAPS.values(), ids=WRAPS)


def causes(error):
    return [type(error), *(causes(error.__cause__) if error.__cause__ else ())]


@each_limit
@each_wrap
def test_an_error_that_wraps_it_counts_as_the_stop_and_is_among_the_causes(clock, limit, work):
    with pytest.raises(DeadlineExceeded) as raised:
        limit(work)
    assert ClientError in causes(raised.value) or limit is LIMITS["command"]  # a report has none


@each_wrap
def test_a_block_that_does_not_own_the_stop_passes_it_on(clock, work):
    def inner(_):
        with pytest.raises(Interrupted) as raised:
            inside(time_limit(60), work)
        raise raised.value

    report = DeadlineBudget(1).run(inner)
    assert (report.kind, report.where[-1].name) == ("deadline-requested", "hang")


def test_a_limit_further_out_that_runs_out_meanwhile_is_an_ordinary_failure_too(clock):
    with pytest.raises(DeadlineExceeded, match="outer"), time_limit(1.2, "outer"):
        with pytest.raises(Interrupted), time_limit(1):
            try:
                hang()
            finally:
                time.sleep(0.5)


def test_it_counts_also_where_the_whole_block_is_in_a_finally(clock):
    with pytest.raises(DeadlineExceeded):
        try:
            pass
        finally:
            with time_limit(1):
                try:
                    hang()
                except Exception as error:
                    raise ClientError from error


@pytest.mark.parametrize("drop", ["stage", "all_of", "run"])
def test_whoever_drops_the_stop_logs_such_an_error_only_if_the_program_raised_it(
    clock, caplog, drop
):
    library = {"hang": hang}
    source = "def get():\n try: hang()\n except Exception: raise OSError('of a library')"
    exec(compile(source, "/site-packages/client.py", "exec"), library)
    for work in (library["get"], WRAPS["cause"]):
        if drop == "stage":
            inside(stage("cache", limit=1, optional=True), work)
        elif drop == "run":
            DeadlineBudget(1).run(lambda _, work=work: work())
        else:
            all_of({"cache": work}, limit=1, optional=True)
    assert [record.exc_info[0] for record in caplog.records] == [ClientError]


def fail_in_a_finally():
    try:
        hang()
    finally:
        {}["key"]


@each_limit
def test_an_error_of_a_finally_stays_an_error_also_when_it_is_wrapped(clock, limit):
    wrapped = lambda: inside(wrapping(), fail_in_a_finally)  # noqa: E731
    for work, kind in [(fail_in_a_finally, KeyError), (wrapped, ClientError)]:
        with pytest.raises((kind, ExceptionGroup)) as raised:  # the latter from `first_of`
            limit(work)
        assert [type(each) for each in leaves(raised.value)] == [kind]


def test_so_does_an_error_that_stopcard_raises(clock):
    with pytest.raises(TypeError), time_limit(1):
        try:
            hang()
        except Exception:
            sleep("1 s")


def test_so_does_an_error_with_no_link_to_it(clock):
    with pytest.raises(ClientError), time_limit(1):
        swallow()
        raise ClientError


STOPS = (KeyError, Cancelled)


@pytest.mark.parametrize(
    ("clause", "sleeps"),
    [
        ("except Exception", False),
        ("except (KeyError, stopcard.Interrupted) as error", False),
        ("except KeyError: pass\nexcept Exception", False),
        ("except Exception:\n try: {}[0]\n except KeyError", False),
        ("except", True),
        ("except KeyError: pass\nexcept", True),
        ("except BaseException", True),
        ("except stopcard.Cancelled as stop", True),
        ("except STOPS", True),
        ("except* BaseException", True),
        ("finally", True),
        ("finally:\n try: {}[0]\n except KeyError", True),
    ],
)
def test_a_sleep_is_cleanup_only_in_a_clause_that_any_stop_would_enter(clock, clause, sleeps):
    with pytest.raises(DeadlineExceeded), time_limit(1):
        exec(f"import stopcard\ntry: hang()\n{clause}: time.sleep(0.5)", dict(globals()))
    assert clock.elapsed == (1.5 if sleeps else 1)


def test_any_other_wait_is_cleanup_in_any_clause(clock):
    with pytest.raises(DeadlineExceeded), time_limit(1):
        try:
            hang()
        except Exception:
            threading.Event().wait(0.5)
    assert clock.elapsed == 1.5


def test_cleanup_that_is_cut_short_raises_plain_cancelled_and_logs_its_line(clock, caplog):
    job = Job()
    with pytest.raises(DeadlineExceeded), time_limit(1):
        try:
            hang()
        finally:
            job()
    [record] = caplog.records
    assert f"{__file__}:{hang.__code__.co_firstlineno + 1} in hang" in record.getMessage()
    assert (job.ran, clock.elapsed) == (["finally"], 2)


@pytest.mark.parametrize("source", ["the task", "a thread", "a block inside"])
def test_a_task_that_swallows_it_is_interrupted_at_its_next_await(clock, source):
    async def work(_):
        with suppress(Exception):
            if source == "a thread":
                await to_thread(hang)
            inside(scope(None), hang) if source == "a block inside" else hang()
        await asyncio.sleep(3600)

    assert asyncio.run(DeadlineBudget(1).run_async(work)).elapsed == 1


def test_a_task_that_handles_it_may_await_in_its_cleanup(clock):
    async def work(_):
        try:
            hang()
        except Exception:
            await asyncio.sleep(0.5)
        await asyncio.sleep(3600)

    assert asyncio.run(DeadlineBudget(1).run_async(work)).elapsed == pytest.approx(1.5, abs=0.02)


@pytest.mark.parametrize("kind", [Cancelled, Interrupted])
def test_one_that_an_engine_rebuilds_from_its_text_is_still_the_stop(clock, kind):
    with pytest.raises(DeadlineExceeded), time_limit(1) as token:
        clock.advance(1)
        rebuilt = kind("timed out, in a worker")
        assert (rebuilt.token, str(rebuilt)) == (token, "timed out, in a worker")
        raise rebuilt


def test_it_is_no_os_error_and_pickles_as_itself(clock):
    with pytest.raises(DeadlineExceeded) as raised, time_limit(1):
        hang()
    copy = pickle.loads(pickle.dumps(raised.value.__cause__))
    assert (type(copy), copy.reason, isinstance(copy, OSError)) == (Interrupted, "timed out", False)
