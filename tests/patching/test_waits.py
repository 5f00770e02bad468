"""Sleeps, selectors, conditions and their kin, and joins."""

import concurrent.futures
import os
import queue
import select
import selectors
import signal
import socket
import threading
import time
from time import sleep as imported_early

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    scope,
    shield,
    time_limit,
)
from stopcard.patching._stdlib import readiness as _readiness
from tests.patching import soak
from tests.patching.calls import (
    LONG,
    after_a_request,
    blocked_calls,
    meanwhile,
    stop,
    wait_until,
)
from tests.systems import not_on_windows

pytestmark = pytest.mark.usefixtures("patched")

SELECTORS = sorted(
    name
    for name in ("SelectSelector", "PollSelector", "EpollSelector", "KqueueSelector")
    if hasattr(selectors, name)
)


def full_queue():
    full = queue.Queue(1)
    full.put(0)
    return full


WAITS = {
    "sleep": lambda: time.sleep(LONG),
    "sleep by another name": lambda: imported_early(LONG),
    "Event": lambda: threading.Event().wait(),
    "Event with a timeout": lambda: threading.Event().wait(LONG),
    "Semaphore": lambda: threading.Semaphore(0).acquire(),
    "Barrier": lambda: threading.Barrier(2).wait(),
    "Queue.get": lambda: queue.Queue().get(),
    "Queue.put": lambda: full_queue().put(1),
    "Queue.join": lambda: full_queue().join(),
    "Future": lambda: concurrent.futures.Future().result(),
    "futures.wait": lambda: concurrent.futures.wait([concurrent.futures.Future()]),
}
each_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@each_wait
def test_a_wait_is_stopped(wait):
    stop(wait)


@each_wait
def test_a_wait_does_not_begin_after_a_request(wait):
    with pytest.raises(Cancelled), after_a_request():
        wait()


@each_wait
def test_a_deadline_is_an_ordinary_error_of_the_wait(wait, clock):
    with pytest.raises(DeadlineExceeded), time_limit(1):
        clock.advance(1)
        with pytest.raises(Interrupted):
            wait()


def test_a_real_deadline_ends_a_sleep():
    with pytest.raises(TimeoutError, match="budget"), DeadlineBudget(0.01):
        time.sleep(LONG)


def test_a_sleep_in_a_block_lasts_and_rejects_what_it_always_did():
    with scope(CancellationSource().token):
        start = time.monotonic()
        time.sleep(0.05)
        assert time.monotonic() - start > 0.03  # less a tick of Windows' clock
        for bad, error in [(-1, ValueError), (None, TypeError), (float("inf"), OverflowError)]:
            with pytest.raises(error):
                time.sleep(bad)


def test_a_sleep_for_another_kind_of_number_is_stopped():
    numpy = pytest.importorskip("numpy")
    stop(lambda: time.sleep(numpy.int64(LONG)))


def test_a_stopped_wait_breaks_a_barrier_as_its_timeout_does():
    barrier = threading.Barrier(3)
    with meanwhile(barrier.wait) as other:
        wait_until(lambda: barrier.n_waiting)
        stop(barrier.wait)
    assert barrier.broken
    assert isinstance(other[0], threading.BrokenBarrierError)


@pytest.mark.parametrize(
    "wait",
    [lambda fs: concurrent.futures.wait(fs), lambda fs: next(concurrent.futures.as_completed(fs))],
    ids=["wait", "as_completed"],
)
def test_a_stopped_wait_for_futures_leaves_no_waiter_on_them(wait):
    futures = [concurrent.futures.Future() for _ in range(2)]
    stop(lambda: wait(iter(futures)))
    assert [future._waiters for future in futures] == [[], []]


def test_what_need_not_wait_is_never_stopped():
    items, done = queue.Queue(), threading.Event()
    finished = threading.Thread(target=done.set)
    finished.start()
    finished.join()
    with after_a_request():
        items.put(1)
        assert items.get() == 1
        assert done.wait()
        assert not threading.Semaphore(0).acquire(timeout=0)
        assert not threading.Event().wait(0)
        time.sleep(0)
        finished.join()


def test_a_shield_keeps_a_stop_out():
    with after_a_request(), shield(None):
        assert not threading.Event().wait(0.001)


def test_a_condition_is_held_again_after_a_stop_and_keeps_no_waiter():
    condition = threading.Condition()
    with condition, condition:
        stop(condition.wait)
    assert repr(condition).endswith(", 0)>")


def test_a_notification_that_comes_with_the_stop_is_not_lost():
    condition, source = threading.Condition(), CancellationSource()

    def wait():
        with scope(source.token), condition:
            return condition.wait()

    with meanwhile(wait) as outcome:
        wait_until(lambda: blocked_calls(source.token))
        with condition:
            source.cancel()
            condition.notify()
    assert outcome == [True]


@pytest.mark.parametrize("trial", [soak.queues, soak.semaphores])
def test_randomly_timed_stops_lose_no_item_or_permit(trial):
    trial(stops=300)


@not_on_windows("pthread_kill")
def test_a_signal_handler_can_stop_the_call_that_it_interrupts(stack):
    source, main = CancellationSource(), threading.get_ident()
    stack.callback(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, lambda *_: source.cancel())

    def send_the_signal():
        wait_until(lambda: blocked_calls(source.token))
        while not source.token.wait(0.01):  # one that comes just before the wait is not seen
            signal.pthread_kill(main, signal.SIGUSR1)

    with pytest.raises(Cancelled), meanwhile(send_the_signal), scope(source.token):
        time.sleep(LONG)


def test_a_stopped_join_leaves_the_thread_running():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    stop(thread.join)
    with scope(CancellationSource().token) as token:
        thread.join(0.001)
        assert thread.is_alive()
        with meanwhile(lambda: (wait_until(lambda: blocked_calls(token)), done.set())):
            thread.join()
    assert not thread.is_alive()


def test_a_join_of_the_main_thread_is_stopped():
    def join():
        with scope(CancellationSource(timeout=0.02).token):
            threading.main_thread().join()

    with meanwhile(join) as outcome:
        pass
    assert isinstance(outcome[0], Cancelled)


@pytest.fixture
def pair(stack):
    return [stack.enter_context(end) for end in socket.socketpair()]


def ready_once_it_waits(pair, wait):
    token = CancellationSource().token
    with meanwhile(lambda: (wait_until(lambda: blocked_calls(token)), pair[1].send(b"a"))):
        with scope(token):
            return wait()


def test_select_is_stopped_and_otherwise_gives_what_is_ready(pair):
    stop(lambda: select.select([pair[0]], [], []))
    with scope(CancellationSource().token):
        assert select.select([pair[0]], [], [], 0.001) == ([], [], [])
    ready = ready_once_it_waits(pair, lambda: select.select(iter([pair[0]]), [], [], LONG))
    assert ready == ([pair[0]], [], [])


@pytest.mark.parametrize("name", SELECTORS)
def test_a_selector_is_stopped_and_left_as_it_was(pair, name):
    with getattr(selectors, name)() as selector:
        key = selector.register(pair[0], selectors.EVENT_READ)
        stop(selector.select)
        assert list(selector.get_map().values()) == [key]
        assert ready_once_it_waits(pair, selector.select) == [(key, selectors.EVENT_READ)]
        with after_a_request():
            assert selector.select(0)
            with pytest.raises(Cancelled):  # or a flood of data would never end
                selector.select()


@not_on_windows("poll")
@pytest.mark.parametrize("timeout", [None, -1, LONG * 1000])
def test_a_poll_object_is_stopped_and_otherwise_gives_what_is_ready(pair, timeout):
    poll = select.poll()
    poll.register(pair[0], select.POLLIN)
    stop(lambda: poll.poll(timeout))
    assert ready_once_it_waits(pair, lambda: poll.poll(timeout)) == [
        (pair[0].fileno(), select.POLLIN)
    ]


def through_select(sock):
    return select.select([sock], [], [])[0]


def through_poll(sock):
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return poll.poll()


def through(kind):
    def wait(sock):
        with getattr(selectors, kind)() as selector:
            selector.register(sock, selectors.EVENT_READ)
            return selector.select()

    return wait


READY = [through_select, through_poll, through("PollSelector"), lambda sock: sock.recv(1)]


@pytest.fixture
def datagram_socket(stack):
    def make():
        sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        sock.bind(("127.0.0.1", 0))
        return sock

    return make


def waiting_under(stack, token, wait, sock):
    def run():
        with scope(token):
            return wait(sock)

    return stack.enter_context(meanwhile(run))


@not_on_windows("/proc")
def test_waits_need_no_descriptor_and_leave_no_watcher(stack, datagram_socket):
    source, sock = CancellationSource(), datagram_socket()
    before = len(os.listdir("/proc/self/fd"))
    outcomes = [waiting_under(stack, source.token, wait, sock) for wait in READY[:3]]
    outcomes.append(waiting_under(stack, source.token, READY[3], datagram_socket()))
    wait_until(lambda: blocked_calls(source.token) >= len(READY))
    opened = len(os.listdir("/proc/self/fd")) - before
    source.cancel()
    wait_until(lambda: all(outcomes))
    assert opened <= 1  # the second socket
    assert not source.token._watch


@not_on_windows("poll")
def test_a_crowd_of_idle_waits_rests_until_data_or_a_stop(stack, datagram_socket, monkeypatch):
    monkeypatch.setattr(_readiness, "_IDLE_AFTER", 0)
    monkeypatch.setattr(_readiness, "_CROWD", 0)
    source, waits = CancellationSource(), [*READY, through("DefaultSelector")] * 2
    socks = [datagram_socket() for _ in waits]
    outcomes = [
        waiting_under(stack, source.token, *each) for each in zip(waits, socks, strict=True)
    ]
    stack.callback(source.cancel)
    wait_until(lambda: len(_readiness._lookout._resting) == len(waits))
    for sock in socks[:5]:
        sock.sendto(b"a", sock.getsockname())
    wait_until(lambda: all(outcomes[:5]))
    source.cancel()
    wait_until(lambda: all(outcomes) and not _readiness._lookout._on_duty.locked())
    assert all(found and not isinstance(found, BaseException) for [found] in outcomes[:5])
    assert all(isinstance(error, Cancelled) for [error] in outcomes[5:])


@not_on_windows("wait that outlasts its socket")
def test_a_file_that_another_thread_closes_is_no_error_for_select(pair):
    token = CancellationSource().token

    class Closing:
        """A socket that is closed once the wait has begun."""

        numbers = iter([pair[0].fileno()])

        def fileno(self):
            return next(self.numbers, -1)

    with scope(token):
        assert select.select([Closing()], [], [], LONG) == ([], [], [])


def test_a_sleep_for_longer_than_windows_lets_a_lock_wait_is_stopped():
    stop(lambda: time.sleep(10 * 365 * 86_400))
