import asyncio
import multiprocessing
import queue
import subprocess
import sys
import threading
from multiprocessing.pool import ThreadPool

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, scope, stage, time_limit
from stopcard.integrations.blocking import acquire, get, put, wait
from stopcard.patching import patch_blocking


def full(items):
    items.put("old")
    return items


def held(lock):
    lock.acquire()
    return lock


processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
BLOCKED = {
    "Queue.get": lambda **options: get(queue.Queue(), **options),
    "SimpleQueue.get": lambda **options: get(queue.SimpleQueue(), **options),
    "Queue.put": lambda **options: put(full(queue.Queue(1)), "new", **options),
    "Lock": lambda **options: acquire(held(threading.Lock()), **options),
    "Semaphore": lambda **options: acquire(threading.Semaphore(0), **options),
    "Event": lambda **options: wait(threading.Event(), **options),
    "process Queue": lambda **options: get(processes.Queue(), **options),
    "process Lock": lambda **options: acquire(held(processes.Lock()), **options),
    "process Event": lambda **options: wait(processes.Event(), **options),
}


@pytest.mark.parametrize("name", BLOCKED)
def test_deadline_ends_the_wait(name):
    with pytest.raises(DeadlineExceeded), stage("wait", limit=0.01):
        BLOCKED[name]()


@pytest.mark.parametrize("name", BLOCKED)
def test_cancel_of_an_explicit_token_ends_the_wait(name):
    source = CancellationSource()
    threading.Timer(0.005, source.cancel).start()
    with pytest.raises(Cancelled) as stop:
        BLOCKED[name](token=source.token)
    assert stop.value.came_through(source.token)


def test_explicit_token_adds_to_the_current_one():
    with pytest.raises(DeadlineExceeded), stage("wait", limit=0.01):
        wait(threading.Event(), CancellationSource().token)


def test_waits_end_when_another_thread_gives_way_after_several_slices():
    items, room, lock = queue.Queue(), full(queue.Queue(1)), held(threading.Lock())
    event = threading.Event()
    cases = [
        (lambda: items.put(None), lambda: get(items)),
        (room.get, lambda: put(room, "new")),
        (lock.release, lambda: acquire(lock)),
        (event.set, lambda: wait(event)),
    ]
    with scope(CancellationSource().token):
        for give_way, block in cases:
            threading.Timer(0.03, give_way).start()
            block()
    assert (items.empty(), list(room.queue)) == (True, ["new"])
    assert lock.locked() and event.is_set()


def test_nothing_is_taken_or_added_after_a_stop():
    items, lock, source = full(queue.Queue()), threading.Lock(), CancellationSource()
    with scope(source.token):
        source.cancel()
        for call in (lambda: get(items), lambda: put(items, "new"), lambda: acquire(lock)):
            with pytest.raises(Cancelled):
                call()
    assert (list(items.queue), lock.locked()) == (["old"], False)


def test_item_that_arrives_with_the_stop_is_returned():
    source = CancellationSource()

    class Racing(queue.Queue):
        def _get(self):
            source.cancel()
            return super()._get()

    assert get(full(Racing()), source.token) == "old"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="queue is async"):
        get(asyncio.Queue())
    with pytest.raises(TypeError, match="lock must have the method acquire"):
        acquire(threading.Event())
    with pytest.raises(TypeError, match="token must be"):
        wait(threading.Event(), 5)


def test_objects_whose_timeout_means_something_else_are_refused_unharmed():
    barrier, simple = threading.Barrier(2), processes.SimpleQueue()
    with subprocess.Popen([sys.executable, "-c", ""]) as child, ThreadPool(1) as pool:
        result = pool.apply_async(int)
        for target in (child, barrier, threading.Condition(), result):
            with pytest.raises(TypeError, match=rf"{type(target).__name__}\.wait\(\) cannot be"):
                wait(target)
        for target in (simple, result, {}):
            with pytest.raises(TypeError, match=rf"{type(target).__name__}\.get\(\) cannot be"):
                get(target)
        with pytest.raises(TypeError, match=r"SimpleQueue\.put\(\) cannot be"):
            put(simple, "new")
    assert simple.empty() and not barrier.broken


def test_a_managers_objects_are_accepted():
    with multiprocessing.get_context("spawn").Manager() as manager:
        items, event = manager.Queue(), manager.Event()
        put(items, "new")
        acquire(manager.Lock())
        event.set()
        wait(event)
        assert get(items) == "new"


def test_deadline_raises_plain_cancelled_under_the_patch_too():
    with patch_blocking(), pytest.raises(DeadlineExceeded) as expiry, time_limit(0.005):
        wait(threading.Event())
    assert type(expiry.value.__cause__) is Cancelled
