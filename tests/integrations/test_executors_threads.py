import asyncio
import contextvars
import gc
import math
import sys
import threading
import weakref
from concurrent import futures

import anyio
import pytest
import trio

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    StopKind,
    check,
    current_token,
    observe,
    observe_async,
    scope,
    shield,
    sleep,
    stage,
)
from stopcard.integrations._processes import jobs as _jobs
from stopcard.integrations.executors import ThreadPoolExecutor, to_thread
from stopcard.patching import patch_blocking

variable = contextvars.ContextVar("variable", default=None)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def gate(pool):
    """Keeps the pool's one thread busy until it is set."""
    gate, busy = threading.Event(), threading.Event()
    pool.submit(lambda: (busy.set(), gate.wait()))
    busy.wait()
    yield gate
    gate.set()


def test_results_and_errors_are_those_of_the_standard_pool(pool):
    assert isinstance(pool, futures.ThreadPoolExecutor)
    assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
    assert list(pool.map(pow, [2, 3], [2, 2])) == [4, 9]
    assert isinstance(pool.submit(int, "x").exception(), ValueError)


def test_boundary_recognises_the_stop_of_a_running_job(pool, clock):
    def workflow(budget):
        future = pool.submit(sleep, math.inf)
        clock.wait_for_sleepers()
        clock.advance(2)
        return future.result()

    assert DeadlineBudget(2).run(workflow).kind is StopKind.DEADLINE_REQUESTED


def test_queued_job_fails_at_once_behind_somebody_elses_and_never_starts(pool, gate):
    source, ran = CancellationSource(), []

    def operation(token):
        future = pool.submit(ran.append, 1)
        source.cancel()
        return future.result()

    assert observe(operation, caller=source.token).kind is StopKind.CALLER_REQUESTED
    gate.set()
    assert pool.submit(ran.copy).result() == []


def test_submit_checks(pool):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        pool.submit(int)


def test_thread_keeps_no_scope_of_the_submitter_that_started_it():
    seen, source = [], CancellationSource()
    with ThreadPoolExecutor(1, initializer=lambda: seen.append(current_token())) as pool:
        with scope(source.token):
            pool.submit(int).result()
        source.cancel()
        assert pool.submit(check).result() is None
    assert seen == [NEVER]


def test_job_that_outlives_its_stage_follows_the_budget(pool, gate, clock):
    with DeadlineBudget(10):
        with stage("start", limit=1):
            future = pool.submit(lambda: current_token().remaining)
        clock.advance(4)
        gate.set()
        assert future.result() == 6


def test_job_submitted_in_a_shield_runs_after_the_shield_has_ended(pool, gate):
    source = CancellationSource()
    with scope(source.token):
        source.cancel()
        with shield(None):
            future = pool.submit(check)
    gate.set()
    assert future.result() is None


def test_job_submitted_by_a_finished_job_still_hears_of_the_stop(pool):
    source = CancellationSource()
    with scope(source.token):
        second = pool.submit(pool.submit, sleep, math.inf).result()
    source.cancel()
    assert second.exception().came_through(source.token)


def test_stages_of_a_job_are_in_the_submitters_report(pool):
    def job():
        with stage("in a thread"):
            pass

    report = DeadlineBudget(1000).run(lambda _: pool.submit(job).result())
    assert [each.name for each in report.stages] == ["in a thread"]


def test_job_sees_the_submitters_variables_unless_the_initializer_sets_them(pool):
    def main():
        variable.set("submitter")
        with ThreadPoolExecutor(1, initializer=variable.set, initargs=("initializer",)) as other:
            return pool.submit(variable.get).result(), other.submit(variable.get).result()

    assert contextvars.copy_context().run(main) == ("submitter", "initializer")


def test_only_a_queued_future_can_be_cancelled(pool, gate, clock):
    source, ran = CancellationSource(), []
    dropped = pool.submit(ran.append, 1)
    with scope(source.token):
        running = pool.submit(sleep, math.inf)
    assert dropped.cancel()
    assert futures.wait([dropped]).done == {dropped}
    gate.set()
    clock.wait_for_sleepers()
    assert (running.running(), running.cancel(), ran) == (True, False, [])
    source.cancel()


def test_shutdown_cancels_queued_futures_on_request(pool, gate):
    future = pool.submit(int)
    pool.shutdown(wait=False, cancel_futures=True)
    assert future.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_draining_pool_finishes_what_runs_and_takes_nothing_more(clock):
    draining = CancellationSource()
    with pytest.raises(Cancelled) as ending, ThreadPoolExecutor(1, draining=draining.token) as pool:
        results = pool.map(sleep, [1] * 5)
        last = pool.submit(int)
        clock.wait_for_sleepers()
        draining.cancel()
        assert last.exception().token is draining.token
        with pytest.raises(Cancelled):
            pool.submit(int)
        clock.advance(1)
        assert next(results) is None
        with pytest.raises(Cancelled):
            next(results)
    assert (type(ending.value), ending.value.token) == (Cancelled, draining.token)
    with pytest.raises(TypeError, match=r"draining must be .* pass its \.token"):
        ThreadPoolExecutor(draining=draining)


def test_no_except_exception_sees_a_drain():
    draining, began, caught = CancellationSource(), threading.Event(), []
    with patch_blocking(), pytest.raises(Cancelled), DeadlineBudget(1000):
        try:
            with ThreadPoolExecutor(1, draining=draining.token) as pool:
                pool.submit(lambda: (began.wait(), draining.cancel()))
                dropped = pool.submit(int)
                began.set()
                dropped.result()
        except Exception as error:
            caught.append(error)
    assert not caught


def test_with_pool_ends_with_a_check_only_if_a_job_was_stopped_or_dropped():
    source = CancellationSource()
    with scope(source.token):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(source.cancel)
    source = CancellationSource()
    with scope(source.token), pytest.raises(Cancelled), ThreadPoolExecutor(1) as pool:
        with shield(None):
            pool.submit(source.token.wait)
        pool.submit(int)
        source.cancel()


def test_future_holds_what_its_job_raised_or_cancelled_if_it_never_started(clock):
    def wrap():
        try:
            started.wait()
            threading.Event().wait()
        except Exception as error:
            raise LookupError from error

    started = threading.Barrier(2)
    with patch_blocking(), pytest.raises(DeadlineExceeded), DeadlineBudget(1):
        with ThreadPoolExecutor(1) as pool:
            running, queued = pool.submit(wrap), pool.submit(int)
            started.wait()
            clock.advance(1)
    assert type(running.exception().__cause__) is Interrupted
    assert (type(running.exception()), type(queued.exception())) == (LookupError, Cancelled)


def test_shutdown_raises_plain_cancelled_at_a_deadline_under_the_patch(pool, gate):
    with patch_blocking(), pytest.raises(DeadlineExceeded) as expiry, DeadlineBudget(0.05):
        pool.shutdown()
    assert type(expiry.value.__cause__) is Cancelled


def test_stop_that_leaves_a_done_callback_is_logged_and_harms_nothing(pool, caplog):
    source, called = CancellationSource(), threading.Event()
    with scope(source.token):
        job = pool.submit(sleep, math.inf)
    job.add_done_callback(futures.Future.result)
    job.add_done_callback(lambda _: called.set())
    source.cancel()
    called.wait()
    assert "done-callback" in caplog.text and pool.submit(int).result() == 0


def test_job_that_is_refused_as_a_worker_takes_it_never_looks_like_a_success():
    ran = []
    with ThreadPoolExecutor(2) as pool:
        for n in range(300):
            source = CancellationSource()
            with scope(source.token):
                job = pool.submit(lambda n=n: ran.append(n) or "ran")
            source.cancel()
            assert isinstance(job.exception(), Cancelled) or job.result() == "ran"
            assert (n in ran) == (job.exception() is None)


def test_failed_initializer_breaks_the_pool():
    with ThreadPoolExecutor(1, initializer=int, initargs=("x",)) as pool:
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(int).result()


@pytest.mark.parametrize("error", [KeyboardInterrupt, asyncio.CancelledError])
def test_interruption_that_leaves_the_block_stops_the_jobs(error):
    with pytest.raises(error), ThreadPoolExecutor(1) as pool:
        jobs = [pool.submit(sleep, math.inf) for _ in range(3)]
        raise error
    assert [job.exception(0).reason for job in jobs] == [error.__name__] * 3


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_other_exits_let_the_jobs_finish(error):
    with pytest.raises(error), ThreadPoolExecutor(1) as pool:
        jobs = [pool.submit(sleep, 0.005) for _ in range(3)]
        raise error
    assert [job.result(0) for job in jobs] == [None] * 3


def test_long_lived_token_holds_neither_finished_jobs_nor_the_pool():
    with scope(CancellationSource().token):
        pool = ThreadPoolExecutor(1)
        job = pool.submit(int)
        thread = pool.submit(threading.current_thread).result()
        job = weakref.ref(job)
        del pool
        thread.join()
        gc.collect()
        assert job() is None


async def test_to_thread_returns_and_raises_with_the_tasks_variables():
    variable.set("task")
    assert await to_thread(variable.get) == "task"
    assert await to_thread(dict, fn=1) == {"fn": 1}
    with pytest.raises(ValueError):
        await to_thread(int, "x")


def slow_to_stop(stop, ended):
    try:
        stop()
        sleep(math.inf)
    finally:
        with shield(None):
            sleep(0.02)
        ended.append(True)


async def test_stop_reaches_the_thread_and_the_task_waits_for_it():
    source, ended = CancellationSource(), []
    report = await observe_async(
        lambda _: to_thread(slow_to_stop, source.cancel, ended), caller=source.token
    )
    assert (report.kind, ended) == (StopKind.CALLER_REQUESTED, [True])


async def test_stop_through_to_thread_is_the_scopes_only_interrupt_on_asyncio(framework):
    source, cleaned = CancellationSource(), []
    with pytest.raises(Cancelled), scope(source.token):
        try:
            await to_thread(slow_to_stop, source.cancel, [])
        finally:
            await anyio.sleep(0.005)
            cleaned.append(True)
    assert bool(cleaned) == (framework != "trio")


@pytest.mark.only("asyncio")
async def test_to_thread_passes_on_the_interrupted_of_its_call(clock):
    rolled_back = []
    with patch_blocking(), pytest.raises(DeadlineExceeded), DeadlineBudget(1):
        try:
            await to_thread(lambda: (clock.advance(1), threading.Event().wait()))
        except Exception:
            await asyncio.sleep(0.001)
            rolled_back.append(True)
            raise
    assert rolled_back


async def test_frameworks_cancellation_stops_the_thread_and_waits_for_it():
    ended, loop = [], anyio.lowlevel.current_token()
    with anyio.CancelScope() as foreign:
        await to_thread(
            slow_to_stop, lambda: anyio.from_thread.run_sync(foreign.cancel, token=loop), ended
        )
    assert (foreign.cancelled_caught, ended) == (True, [True])


async def test_result_that_comes_after_the_stop_is_not_dropped():
    source = CancellationSource()
    with scope(source.token):
        result = await to_thread(source.cancel)
    assert result is True


async def test_queued_call_never_starts_and_is_not_waited_for(framework):
    gate, ran = threading.Event(), []
    if framework == "trio":
        trio.to_thread.current_default_thread_limiter().total_tokens = 1
    else:
        asyncio.get_running_loop().set_default_executor(futures.ThreadPoolExecutor(1))
    async with anyio.create_task_group() as group:
        group.start_soon(to_thread, gate.wait)
        await anyio.wait_all_tasks_blocked()
        try:
            with pytest.raises(DeadlineExceeded), stage("queued", limit=0.01):
                await to_thread(ran.append, 1)
            with anyio.move_on_after(0.01):
                await to_thread(ran.append, 2)
        finally:
            gate.set()
    assert await to_thread(ran.copy) == []


@pytest.mark.only("asyncio")
async def test_to_thread_works_beside_a_trio_before_0_29(monkeypatch):
    monkeypatch.delattr(trio.lowlevel, "in_trio_task")
    assert await to_thread(int, "1") == 1


@pytest.mark.only("asyncio")
async def test_cancellation_that_comes_with_the_refusal_of_a_queued_call_is_not_lost():
    gate, source = threading.Event(), CancellationSource()
    asyncio.get_running_loop().set_default_executor(futures.ThreadPoolExecutor(1))
    busy = asyncio.ensure_future(to_thread(gate.wait))
    with scope(source.token):
        queued = asyncio.ensure_future(to_thread(int))
    await asyncio.sleep(0)
    source.cancel()
    threading.Event().wait(0.01)  # for the refusal, which another thread makes
    queued.cancel()
    await asyncio.wait([queued])
    gate.set()
    assert queued.cancelled() and await busy


async def test_to_thread_refuses_an_async_function():
    with pytest.raises(TypeError, match="fn is async"):
        await to_thread(anyio.sleep, 0)
    with pytest.raises(TypeError, match="fn must be callable"):
        await to_thread(None)


def test_main_threads_slices_leave_a_timeout_and_a_jobs_own_timeout_error_as_they_are(
    pool, monkeypatch
):
    monkeypatch.setattr(_jobs, "SIGNAL_SLICE", 1_000_000)
    go, own = threading.Event(), TimeoutError("the job's own")

    def fail():
        go.wait()
        raise own

    job = pool.submit(fail)
    try:
        for wait in (job.result, job.exception):
            with pytest.raises(TimeoutError, match=r"^$"):
                wait(0.01)
    finally:
        threading.Timer(0.01, go.set).start()
    with pytest.raises(TimeoutError) as caught:
        job.result()
    assert caught.value is own is job.exception(1000)


def test_ctrl_c_as_the_with_statement_begins_to_end_stops_the_jobs():
    def ctrl_c_in_what_exit_calls(frame, event, _):
        if event == "call" and frame.f_back.f_code is ThreadPoolExecutor.__exit__.__code__:
            raise KeyboardInterrupt  # which also unsets this function

    started, over = threading.Event(), CancellationSource()

    def job():
        started.set()
        with scope(over.token):
            current_token().wait()

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        started.wait()
        sys.setprofile(ctrl_c_in_what_exit_calls)
    reason = future.token.reason
    over.cancel()
    pool.shutdown()
    assert reason == "KeyboardInterrupt"
