"""Work that a call starts: a child process, an event loop, a pool's jobs."""

import asyncio
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from contextvars import Context
from multiprocessing import reduction
from subprocess import PIPE

import pytest

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    Interrupted,
    commit,
    current_token,
    scope,
    shield,
    stage,
)
from stopcard.patching import _cleanup
from tests.patching.calls import (
    LONG,
    after_a_request,
    blocked_calls,
    cancelled_when_blocked,
    meanwhile,
    stop,
    wait_until,
)
from tests.systems import needs_fork, not_on_windows

pytestmark = pytest.mark.usefixtures("patched")


def python(code):
    return [sys.executable, "-S", "-X", "utf8", "-uc", f"import sys, time; {code}"]


SLEEPER = python(f"time.sleep({LONG})")


@pytest.fixture
def children(monkeypatch):
    started, start = [], subprocess.Popen.__init__

    def noting(process, *args, **kwargs):
        started.append(process)
        start(process, *args, **kwargs)

    monkeypatch.setattr(subprocess.Popen, "__init__", noting)
    return started


def leave_normally():
    with subprocess.Popen(SLEEPER):
        pass


def sleep_beside_a_child():
    with subprocess.Popen(SLEEPER, stdin=PIPE) as child:
        child.stdin.write(b"never flushed")
        time.sleep(LONG)


RUNS = {
    "run": lambda: subprocess.run(SLEEPER),
    "with a timeout": lambda: subprocess.run(SLEEPER, timeout=LONG),
    "capturing": lambda: subprocess.run(SLEEPER, capture_output=True),
    "check_output": lambda: subprocess.check_output(SLEEPER, text=True),
    "unbuffered": lambda: subprocess.check_output(SLEEPER, bufsize=0),
    "call": lambda: subprocess.call(SLEEPER),
    "with": sleep_beside_a_child,
    "the end of a with": leave_normally,
    "unread input": lambda: subprocess.run(SLEEPER, input=bytes(1 << 20)),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_stop_kills_and_reaps_the_child(run, children):
    stop(run)
    assert children[0].returncode not in (None, 0)


def test_an_error_that_wraps_the_stop_kills_the_child_without_waiting(caplog):
    with pytest.raises(TimeoutError), DeadlineBudget(0.2):
        with subprocess.Popen(SLEEPER) as child:
            try:
                time.sleep(LONG)
            except Exception as error:
                raise LookupError from error
    assert child.returncode not in (None, 0) and not caplog.records


def test_a_grandchild_that_holds_the_pipes_does_not_hold_up_a_stop():
    source = CancellationSource()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        grandchild = python(f"import socket; socket.create_connection({address}).recv(1)")
        child = python(f"import subprocess as s; s.call({grandchild}, stdout=sys.stdout)")
        with meanwhile(lambda: (listener.accept()[0], source.cancel())) as accepted:
            with pytest.raises(Cancelled), scope(source.token):
                subprocess.run(child, capture_output=True)
        accepted[0][0].close()  # which ends the grandchild


def test_run_starts_no_child_after_a_request(children):
    with pytest.raises(Cancelled), after_a_request():
        subprocess.run(SLEEPER)
    assert not children


@not_on_windows("signals to a thread")
def test_after_ctrl_c_a_child_still_gets_a_moment_to_end():
    token, main = CancellationSource().token, threading.get_ident()
    with subprocess.Popen(python("sys.exit(len(sys.stdin.read()) + 3)"), stdin=PIPE) as child:
        child._sigint_wait_secs = LONG

        def press_ctrl_c():
            wait_until(lambda: blocked_calls(token))
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGINT)
            child.stdin.close()

        with meanwhile(press_ctrl_c), pytest.raises(KeyboardInterrupt), scope(token):
            child.wait()
        assert child.returncode == 3


def test_a_wait_for_a_child_that_has_ended_is_not_stopped():
    with subprocess.Popen(python("pass")) as child:
        child.wait()
        with after_a_request():
            assert child.wait() == 0


def test_a_stopped_wait_leaves_the_child_running():
    with subprocess.Popen(python("sys.exit(len(input()))"), stdin=PIPE) as child:
        with pytest.raises(Cancelled), scope(CancellationSource(timeout=0.03).token):
            child.wait()
        with scope(CancellationSource().token):
            with pytest.raises(subprocess.TimeoutExpired) as raised:
                child.wait(0.001)
            assert raised.value.timeout == 0.001
            child.communicate(b"abc\n")
            assert child.wait() == 3


@pytest.mark.parametrize("timeout", [None, LONG])
def test_communicate_loses_neither_buffered_output_nor_what_came_before_a_stop(timeout, tmp_path):
    flag = tmp_path / "go on"
    wait = f"import os\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.005)"
    code = f"sys.stdout.write('a\\nb' + '\\xe9' * 9000); {wait}\nprint('end')"
    with subprocess.Popen(python(code), stdout=PIPE, encoding="utf-8") as child:
        assert child.stdout.readline() == "a\n"
        stop(child.communicate)
        flag.touch()
        assert child.communicate(timeout=timeout) == ("b" + "é" * 9000 + "end\n", None)


def test_asyncio_run_has_its_main_task_interrupted():
    source, cleaned = CancellationSource(), []

    async def main():
        threading.Timer(0.01, source.cancel).start()
        try:
            await asyncio.sleep(LONG)
        finally:
            cleaned.append(True)

    with pytest.raises(Cancelled), scope(source.token):
        asyncio.run(main())
    assert cleaned


def test_asyncio_run_gives_its_result_or_does_not_begin():
    with DeadlineBudget(LONG):
        assert asyncio.run(asyncio.sleep(0.001, "result")) == "result"
    with pytest.raises(Cancelled), after_a_request():
        asyncio.run(asyncio.sleep(LONG))


def test_a_runner_that_is_used_again_follows_each_caller():
    async def pause(seconds):
        time.sleep(seconds)
        return current_token()

    with closing(asyncio.Runner()) as runner:
        for _ in range(2):
            stop(lambda: runner.run(pause(LONG)))
            assert runner.run(pause(0.001)) is NEVER


def test_a_report_says_which_await_of_asyncio_run_was_stopped():
    async def waiting():
        source.cancel()
        await asyncio.sleep(LONG)

    source = CancellationSource()
    report = DeadlineBudget(LONG, caller=source.token).run(lambda _: asyncio.run(waiting()))
    assert "waiting" in [frame.name for frame in report.where]


async def test_a_blocking_call_in_a_task_is_stopped():
    with pytest.raises(TimeoutError, match="budget"):
        with DeadlineBudget(0.01):
            time.sleep(LONG)


def test_a_pool_in_a_with_statement_stops_its_jobs_and_waits_for_them():
    with cancelled_when_blocked(calls=3) as token, pytest.raises(Cancelled), scope(token):
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(time.sleep, LONG) for _ in range(4)]
            futures[0].result()
    assert [type(future.exception(0)) for future in futures] == [Cancelled] * 4


def test_a_pools_exit_checks_if_a_job_was_dropped():
    source = CancellationSource()
    with scope(source.token), pytest.raises(Cancelled), ThreadPoolExecutor(1) as pool:
        pool.submit(source.cancel)
        pool.submit(int)


def test_a_future_holds_its_jobs_interrupted_or_cancelled_if_that_never_started(clock):
    with pytest.raises(TimeoutError), DeadlineBudget(1), ThreadPoolExecutor(1) as pool:
        running, queued = pool.submit(time.sleep, LONG), pool.submit(int)
        wait_until(lambda: blocked_calls(current_token()))
        clock.advance(1)
    assert (type(running.exception()), type(queued.exception())) == (Interrupted, Cancelled)


@pytest.mark.parametrize("spared", [lambda: shield(None), lambda: commit(grace=LONG)])
def test_a_job_follows_the_shield_or_commit_that_submits_it_also_after_that_has_ended(spared):
    source, gate = CancellationSource(), threading.Lock()
    with scope(source.token), ThreadPoolExecutor(1) as pool, gate:
        with spared():
            pool.submit(gate.acquire)
            future = pool.submit(lambda: time.sleep(0.001) or "done")
        source.cancel()
    assert future.result() == "done"


def test_a_job_that_cleanup_submits_has_cleanups_second(monkeypatch):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token), ThreadPoolExecutor(1) as pool:
        try:
            source.cancel()
        finally:
            monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", LONG)
            saved = pool.submit(lambda: time.sleep(0.001) or "saved")
        dropped = pool.submit(int)
    assert (saved.result(), type(dropped.exception())) == ("saved", Cancelled)


def test_a_job_of_cleanups_is_cut_with_the_blocks_own_stop(monkeypatch, caplog):
    source = CancellationSource()
    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0.01)
    with pytest.raises(Cancelled), scope(source.token):
        try:
            source.cancel()
        finally:
            with ThreadPoolExecutor(1) as pool:
                endless = pool.submit(time.sleep, LONG)
    assert endless.exception().came_through(source.token) and "cut short" in caplog.text


def test_a_job_follows_its_submitters_inner_block_and_else_the_pools():
    with scope(CancellationSource().token) as outer, ThreadPoolExecutor(1) as pool:
        with scope(CancellationSource().token) as inner:
            assert pool.submit(current_token).result() is inner
        assert Context().run(pool.submit, current_token).result() is outer


def test_a_pool_that_outlives_its_block_follows_nothing(stack):
    source = CancellationSource()
    with scope(source.token):
        pool = stack.enter_context(ThreadPoolExecutor(1))
        source.cancel()
    with scope(CancellationSource().token):
        assert pool.submit(current_token).result() is NEVER


def test_a_pool_may_be_unhashable():
    class Pool(ThreadPoolExecutor):
        __hash__ = None

    with scope(CancellationSource().token) as token, Pool(1) as pool:
        assert pool.submit(current_token).result() is token


def test_a_stop_that_leaves_a_done_callback_is_logged_and_harms_nothing(caplog):
    source, called = CancellationSource(), []
    with pytest.raises(Cancelled), scope(source.token), ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            future = pool.submit(time.sleep, LONG)
            future.add_done_callback(Future.result)
            future.add_done_callback(called.append)
        source.cancel()
    assert len(called) == caplog.text.count("a stop has left the done-callback") == 3


@needs_fork
def test_a_stop_while_a_process_starts_spares_the_fork_server(monkeypatch):
    context, source = multiprocessing.get_context("forkserver"), CancellationSource()
    send = reduction.sendfds
    with ProcessPoolExecutor(1, context) as other:
        server = other.submit(os.getppid).result()
        monkeypatch.setattr(reduction, "sendfds", lambda *args: (source.cancel(), send(*args)))
        with scope(source.token):
            (process := context.Process(target=int)).start()
        process.join()
        assert source.token.requested and process.exitcode == 0
        assert other.submit(os.getppid).result() == server


def test_a_pools_exit_outwaits_a_job_that_ignores_the_stop():
    source, began, gate = CancellationSource(), threading.Event(), threading.Lock()
    gate.acquire()
    with scope(source.token), ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: began.set() or gate.acquire(timeout=0.1))
        began.wait()
        threading.Timer(0.02, source.cancel).start()
    assert future.result(0) is False


def test_other_pools_and_plain_threads_follow_no_block():
    with ThreadPoolExecutor(1) as shared, after_a_request():
        future = shared.submit(current_token)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(current_token()))
        thread.start()
    thread.join()
    assert (future.result(), seen) == (NEVER, [NEVER])


def test_a_pools_jobs_put_their_stages_in_the_report():
    with DeadlineBudget(LONG) as budget, ThreadPoolExecutor(1) as pool:
        pool.submit(stage("job")(time.sleep), 0.001)
    assert [record.name for record in budget.report.stages] == ["job"]


def nap():
    time.sleep(0.001)
    return current_token() is NEVER


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_worker_that_was_forked_inside_a_block_follows_none():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with after_a_request():
            future = pool.submit(nap)
        assert future.result()
