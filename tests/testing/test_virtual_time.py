"""`virtual_time`: who is in it, what holds it, and what it leaves behind."""

import asyncio
import gc
import hashlib
import math
import multiprocessing
import os
import queue
import sched
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from _thread import allocate_lock
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from threading import Lock

import pytest
import trio

import stopcard
from stopcard import CancellationSource, Cancelled, DeadlineBudget, SystemClock
from stopcard.integrations import blocking, executors
from stopcard.testing import ManualClock, _activity, virtual_time
from tests.programs import run_program
from tests.systems import not_on_windows
from tests.testing.timed_programs import real_sleep, real_time, side_by_side, started

CLOCKS = ["monotonic", "perf_counter", "time"]
posix = not_on_windows("pthread_kill, and its os.kill ends the process")


@dataclass
class Entry:
    made: float = field(default_factory=time.monotonic)


@pytest.fixture
def vt():
    with virtual_time() as clock:
        yield clock


@pytest.fixture(params=["this system", "without /proc"])
def any_system(request, monkeypatch):
    if request.param == "without /proc":
        monkeypatch.setattr(_activity, "_HAS_PROC", False)


@pytest.fixture
def quick_deadlock(monkeypatch):
    monkeypatch.setattr("stopcard.testing._virtual.world._DEADLOCK_AFTER", 50_000_000)


@pytest.mark.parametrize("name", CLOCKS)
def test_each_clock_goes_on_from_the_real_one_and_moves_only_by_jumps(name):
    before = getattr(time, name)()
    with virtual_time() as clock:
        start, start_ns = getattr(time, name)(), getattr(time, f"{name}_ns")()
        real_sleep(0.002)
        time.sleep(3600.5)
        assert getattr(time, name)() - start == clock.elapsed == 3600.5
        assert getattr(time, f"{name}_ns")() - start_ns == 3_600_500_000_000
    assert isinstance(clock, ManualClock)
    assert before <= start < getattr(time, name)() + 1


def test_other_threads_keep_real_time():
    def look():
        time.sleep(0.001)
        return time.monotonic(), CancellationSource(timeout=1).token.clock

    with ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        with virtual_time() as clock:
            time.sleep(3600)
            now, default = older.submit(look).result()
            assert now < time.monotonic() - 3000 and isinstance(default, SystemClock)
            assert clock.elapsed == 3600


def test_default_factories_of_dataclasses_follow():
    with virtual_time():
        time.sleep(3600)
        assert Entry().made == time.monotonic()
    assert Entry().made <= time.monotonic()


def test_it_decorates_functions_afresh_at_each_call():
    @virtual_time()
    def plain():
        time.sleep(3600)
        return CancellationSource().token.clock.elapsed

    @virtual_time()
    async def in_a_task():
        await asyncio.sleep(3600)
        return CancellationSource().token.clock.elapsed

    assert [plain(), plain(), asyncio.run(in_a_task())] == [3600] * 3


def test_classes_that_were_imported_by_name_follow_and_keep_their_instances():
    older = Lock(), SimpleQueue()
    with virtual_time() as clock:
        lock = Lock()
        assert lock.acquire() and not lock.acquire(timeout=100)
        with pytest.raises(queue.Empty):
            SimpleQueue().get(timeout=100)
        assert isinstance(older[0], Lock) and isinstance(lock, Lock)
        assert isinstance(older[1], SimpleQueue)
        assert not isinstance(older[1], type("Subclass", (SimpleQueue,), {}))
    assert clock.elapsed == 200
    assert (type(Lock()), SimpleQueue) == tuple(map(type, older))


@contextmanager
def pool_server():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda job: pool.submit(job)


@contextmanager
def queue_server():
    jobs = queue.Queue()
    [thread] = started(lambda: jobs.get()())
    while not jobs.not_empty._waiters:
        real_sleep(0.001)
    yield jobs.put
    thread.join()


@contextmanager
def server_of_an_earlier_test():
    with virtual_time():
        jobs = queue.Queue()
        [thread] = started(lambda: jobs.get()())
        time.sleep(1)
    yield jobs.put
    thread.join()


@contextmanager
def loop_server():
    with closing(asyncio.new_event_loop()) as loop:
        [thread] = started(loop.run_forever)
        try:
            yield lambda job: loop.call_soon_threadsafe(job)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


@pytest.mark.parametrize(
    "server", [pool_server, queue_server, server_of_an_earlier_test, loop_server]
)
def test_reply_of_a_thread_in_real_time_is_not_outrun(server):
    done = threading.Event()
    with server() as send, virtual_time(patience=60) as clock:
        send(lambda: real_sleep(0.01) or done.set())
        assert done.wait(5) and clock.elapsed == 0


def test_work_for_a_thread_in_real_time_delays_one_jump_only():
    with pool_server() as send, virtual_time() as clock:
        send(int).result()
        for _ in range(3600):  # with the patience each, they would outlast the test's timeout
            time.sleep(1)
    assert clock.elapsed == 3600


def test_two_threads_can_each_have_their_own():
    both = threading.Barrier(2)

    def run(delay):
        with virtual_time() as clock:
            both.wait()
            stopcard.sleep(delay)
            both.wait()
        return clock.elapsed

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [5, 7])) == [5, 7]


def test_sleeps_that_stopcard_does_not_know_of_overrun_a_budget(vt):
    report = DeadlineBudget(2).run(lambda _: time.sleep(3))
    assert (report.kind, vt.elapsed) == ("deadline-requested", 3)


def test_budget_that_ends_at_a_time_of_day_reads_the_virtual_one(vt):
    time.sleep(3600)
    assert DeadlineBudget.until(time.time() + 5).remaining == 5


def test_budget_interrupts_a_task_on_time(vt):
    report = asyncio.run(DeadlineBudget(60).run_async(lambda _: asyncio.sleep(3600)))
    assert (report.kind, vt.elapsed) == ("deadline-requested", 60)


def test_callback_of_a_deadline_runs_beside_the_sleeper_and_may_wait(vt):
    lock, times = threading.Lock(), []

    def callback():
        times.append(vt.elapsed)
        with lock:
            time.sleep(1)
        times.append(vt.elapsed)

    CancellationSource(timeout=2).token.register(callback)
    with lock:
        time.sleep(5)
    time.sleep(5)
    assert times == [2, 6]


def test_advance_lets_threads_do_what_falls_due_each_at_its_time(vt):
    times = []
    started(lambda: [time.sleep(1) or times.append(vt.elapsed) for _ in range(3)])
    vt.wait_for_sleepers()
    assert (vt.elapsed, vt.pending) == (0, 1)
    vt.advance(3)
    assert times == [1, 2, 3]


def spin(step=int):
    end = real_time() + 0.5
    while real_time() < end:
        step()


def hash_without_the_gil():
    spin(partial(hashlib.pbkdf2_hmac, "sha256", b"", b"", 100_000))


@pytest.mark.parametrize("compute", [spin, hash_without_the_gil])
def test_thread_that_computes_holds_the_clock(any_system, compute):
    times = []
    # Only /proc tells a thread that waits for a core from one that is blocked.
    with virtual_time(patience=0.01 if _activity._HAS_PROC else 0.25) as clock:
        side_by_side(lambda: time.sleep(1), lambda: (compute(), times.append(clock.elapsed)))
    assert (times, clock.elapsed) == ([0], 1)


def test_thread_in_an_unknown_wait_holds_the_clock_for_the_patience(any_system):
    lock = allocate_lock()
    lock.acquire()
    with virtual_time(patience=0.1) as clock:
        [thread] = started(lock.acquire)
        start = real_time()
        time.sleep(3600)
        assert real_time() - start >= 0.1 and clock.elapsed == 3600
        lock.release()
        thread.join()


def test_thread_that_only_polls_does_not_hold_the_clock_for_ever():
    lock = allocate_lock()
    lock.acquire()

    def poll():
        while not lock.acquire(timeout=0.004):
            pass

    with virtual_time(patience=0.005) as clock:
        [thread] = started(poll)
        time.sleep(60)
        lock.release()
        thread.join()
    assert clock.elapsed == 60


def test_loop_gives_a_silent_socket_the_patience_and_then_times_out(vt):
    async def main(near):
        near.setblocking(False)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.get_running_loop().sock_recv(near, 1), 30)

    near, far = socket.socketpair()
    with near, far:
        start = real_time()
        asyncio.run(main(near))
    assert real_time() - start >= 0.05 and vt.elapsed == 30


def test_task_that_sleeps_for_ever_does_not_move_the_clock():
    async def main():
        sleeper = asyncio.create_task(asyncio.sleep(math.inf))
        await asyncio.to_thread(real_sleep, 0.1)
        sleeper.cancel()

    with virtual_time(patience=0.005) as clock:
        asyncio.run(main())
    assert clock.elapsed == 0


def test_loop_that_nobody_has_woken_sleeps_on_as_it_would_in_real_time(vt):
    async def main():
        event = asyncio.Event()
        threading.Timer(1, event.set).start()  # a mistake: it is not safe from another thread
        await asyncio.gather(event.wait(), asyncio.sleep(60))

    asyncio.run(main(), debug=False)
    assert vt.elapsed == 60


@pytest.mark.parametrize(
    "send",
    [
        lambda number: signal.raise_signal(number),
        pytest.param(lambda number: os.kill(os.getpid(), number), marks=posix),
        pytest.param(
            lambda number: signal.pthread_kill(threading.main_thread().ident, number), marks=posix
        ),
    ],
)
@pytest.mark.parametrize("sleep", ["time.sleep", "asyncio.sleep"])
def test_signal_is_handled_at_the_time_that_it_is_sent(vt, send, sleep):
    times = []
    previous = signal.signal(signal.SIGTERM, lambda *_: times.append(vt.elapsed))
    try:
        threading.Timer(25, send, [signal.SIGTERM]).start()
        time.sleep(100) if sleep == "time.sleep" else asyncio.run(asyncio.sleep(100))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (times, vt.elapsed) == ([25], 100)


def test_timeouts_on_processes_stay_real(vt):
    assert subprocess.run([sys.executable, "-c", "pass"], timeout=60).returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):
        forever = [sys.executable, "-c", "import time; time.sleep(60)"]
        subprocess.run(forever, timeout=0.05, capture_output=True)
    near, far = multiprocessing.Pipe()
    with near, far:
        assert not near.poll(0.01)
    assert vt.elapsed == 0


@pytest.mark.parametrize("kind", [ProcessPoolExecutor, executors.ProcessPoolExecutor])
def test_process_pool_gets_the_patience_whenever_it_was_started(kind):
    with kind(1, multiprocessing.get_context("spawn")) as pool:
        for _ in range(2):
            with virtual_time(patience=60) as clock:
                assert pool.submit(time.sleep, 0.02).result(timeout=5) is None
            assert clock.elapsed == 0


def test_pool_of_multiprocessing_gets_the_patience():
    with multiprocessing.get_context("spawn").Pool(1) as pool, virtual_time(patience=60):
        assert pool.apply_async(int).get(timeout=5) == 0


def test_thread_pool_of_multiprocessing_is_virtual(vt):
    with ThreadPool(2) as pool:
        pool.map(time.sleep, [3600] * 4, chunksize=1)
    assert vt.elapsed == 7200


def test_blockings_waits_end_exactly(vt):
    items, source = queue.Queue(), CancellationSource(timeout=3600)
    threading.Timer(1.001, items.put, ["item"]).start()
    assert (blocking.get(items, source.token), vt.elapsed) == ("item", 1.001)
    with pytest.raises(Cancelled):
        blocking.get(items, source.token)
    assert vt.elapsed == 3600


def test_bad_timeouts_raise_what_they_always_do(vt):
    for bad, error in [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]:
        with pytest.raises(error):
            time.sleep(bad)
    with pytest.raises(OverflowError):
        threading.Event().wait(math.inf)
    with pytest.raises(ValueError, match="non-blocking"):
        threading.Lock().acquire(False, 1)
    assert vt.elapsed == 0


@pytest.mark.skipif(sys.version_info < (3, 15), reason="timeouts must be floats or integers")
def test_any_real_number_is_a_timeout(vt):
    time.sleep(Fraction(1, 4))
    threading.Event().wait(Fraction(1, 2))
    assert vt.elapsed == 0.75


def test_misuse_is_refused(vt):
    with pytest.raises(RuntimeError, match="in virtual_time already"), virtual_time():
        pass
    with pytest.raises(ValueError, match="patience"), virtual_time(patience=0):
        pass
    [thread] = started(int)
    with pytest.raises(RuntimeError, match="once"):
        thread.start()
    time.sleep(1)


def test_deadlock_fails_with_each_stack_and_ends_its_threads(quick_deadlock):
    def take_both(first, second):
        with first:
            time.sleep(1)
            with second:
                pass

    with pytest.raises(AssertionError, match="deadlock") as failure, virtual_time():
        a, b = threading.Lock(), threading.Lock()
        threads = started(partial(take_both, a, b), partial(take_both, b, a))
        threads[0].join()
    assert str(failure.value).count("in take_both") == 2
    assert "threads[0].join()" in str(failure.value)
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("wait", [asyncio.Future, partial(asyncio.sleep, math.inf)])
def test_deadlock_of_tasks_names_them_and_fails_even_if_it_is_swallowed(quick_deadlock, wait):
    async def forgotten():
        await wait()

    with pytest.raises(AssertionError, match="in forgotten"), virtual_time():
        with suppress(Exception):
            asyncio.run(forgotten())


def test_waiting_for_real_io_is_no_deadlock(quick_deadlock, vt):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(real_sleep, 0.2).result() is None


def test_everything_is_as_it_was_after_a_failure():
    def state():
        owners = [time, threading, queue, threading.Thread, asyncio.BaseEventLoop, sys]
        return [
            *({k: v for k, v in vars(owner).items() if callable(v)} for owner in owners),
            sched.scheduler.__init__.__defaults__,
            sys.meta_path.copy(),
            CancellationSource().token.clock,
        ]

    before = state()
    with suppress(KeyError), virtual_time() as clock:
        lock, items, kept = threading.Lock(), queue.SimpleQueue(), time.monotonic
        asyncio.run(asyncio.sleep(3600))
        raise KeyError
    assert state() == before
    assert lock.acquire() and not lock.acquire(timeout=0.001) and lock.locked()
    with pytest.raises(queue.Empty):
        items.get(timeout=0.001)
    assert kept() <= time.monotonic() and clock.elapsed == 3600


def test_clock_is_let_go():
    with virtual_time() as clock:
        side_by_side(lambda: asyncio.run(asyncio.sleep(1)))
    gone = weakref.ref(clock)
    del clock
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    "wait",
    [
        lambda: time.sleep(3600),
        lambda: stopcard.sleep(3600),
        lambda: queue.Queue().get(timeout=3600),
        lambda: threading.Semaphore(0).acquire(timeout=3600),
        lambda: asyncio.run(asyncio.sleep(3600)),
        lambda: stopcard.result_of(Future(), CancellationSource(timeout=3600).token),
        lambda: blocking.get(queue.Queue(), CancellationSource(timeout=3600).token),
    ],
)
def test_thread_that_is_still_asleep_wakes_when_the_block_ends(wait):
    def run():
        with suppress(queue.Empty, Cancelled):
            wait()

    with virtual_time() as clock:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        time.sleep(1000)
    thread.join(20)
    assert not thread.is_alive() and clock.elapsed == 1000


def test_threads_that_outlive_the_block_go_on_in_real_time():
    beats = queue.Queue()

    def beat(token):
        while not token.wait(0.01):
            beats.put(None)

    def consume():
        while not source.token.requested:
            with suppress(queue.Empty):
                queue.Queue().get(timeout=0.01)

    with virtual_time():
        time.sleep(3600)
        source, pool = CancellationSource(), ThreadPoolExecutor(3)
        jobs = [pool.submit(beat, source.token), pool.submit(consume), pool.submit(int)]
        time.sleep(0.005)
    for _ in range(3):
        beats.get(timeout=20)
    source.cancel()
    assert [job.result(20) for job in jobs] == [None, None, 0]
    assert pool.submit(int).result(20) == 0
    pool.shutdown()


def test_pool_that_tests_share_keeps_virtual_time_in_each():
    with ThreadPoolExecutor(2) as shared:
        for _ in range(3):
            with virtual_time(patience=0.01) as clock:
                list(shared.map(time.sleep, [3600] * 4))
            assert clock.elapsed == 7200


def test_it_can_begin_and_end_in_a_running_loop_whose_tasks_keep_the_time_they_have_left():
    async def main():
        with virtual_time() as clock:
            others = asyncio.gather(asyncio.sleep(3600.01), stopcard.sleep_async(3600.01))
            await asyncio.sleep(3600)
        await asyncio.wait_for(others, 20)
        return clock.elapsed

    assert asyncio.run(main()) == 3600


def test_uvloop_is_refused_whichever_comes_first():
    uvloop = pytest.importorskip("uvloop")

    async def enter():
        with virtual_time():
            pass

    with pytest.raises(RuntimeError, match="cannot drive the event loop of uvloop"):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(enter())
    with virtual_time(), pytest.raises(RuntimeError, match="cannot drive the event loop of uvloop"):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(asyncio.sleep(3600))


def test_trio_is_refused(vt):
    with pytest.raises(RuntimeError, match="cannot drive the event loop of trio"):
        trio.run(trio.sleep, 3600)


def test_freezing_the_date_inside_or_around_it_leaves_timeouts_virtual():
    pytest.importorskip("freezegun")
    pytest.importorskip("time_machine")
    # In a process of its own: freezegun goes through every module, and the import order matters.
    program = """
        import contextlib, datetime, functools, time, stopcard
        from stopcard.testing import virtual_time

        def work(budget):
            time.sleep(1)
            stopcard.sleep(5)

        day = datetime.date(2020, 1, 1)
        with virtual_time():
            import freezegun, time_machine
        for freeze in functools.partial(time_machine.travel, tick=False), freezegun.freeze_time:
            for order in 1, -1:
                around, inside = (freeze(day), contextlib.nullcontext())[::order]
                with around, virtual_time() as clock, inside:
                    report = stopcard.DeadlineBudget(2).run(work)
                    print(report.elapsed, clock.elapsed, datetime.date.today().year)
    """
    assert run_program(program).splitlines() == ["2.0 2.0 2020"] * 4
