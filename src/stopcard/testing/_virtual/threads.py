"""Threads that are started in virtual time, and their waits for each other.

The stand-ins for locks and for `SimpleQueue` work in real time too, and afterwards. Every other
wait of `threading`, `queue` and `concurrent.futures` is on a `Condition`, which blocks on a new
lock from `threading._allocate_lock`.
"""

import _thread
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from threading import Event, Thread
from typing import Any

from ...patching._install import Function
from .._scheduler import Pause
from .times import is_timeout
from .world import VirtualThread, VirtualTime, expect_reply, virtual_caller, virtual_thread

_ENDED = "_stopcard_ended"  # the attribute for a thread's `Event`
_MEMBER = "_stopcard_member"  # and for its latest `VirtualThread`

_SimpleQueue = queue.SimpleQueue
_Lock = threading.Lock


class _Waiters:
    """The threads that wait for one lock or queue, first come first served."""

    def __init__(self) -> None:
        self._pauses: deque[Pause] = deque()

    def call_next(self) -> None:
        if not self._pauses:
            return
        with suppress(IndexError):
            pause = self._pauses.popleft()
            if (caller := virtual_thread()) is not None and caller.scheduler is not pause.scheduler:
                expect_reply()  # from a thread that an earlier test has left waiting
            pause.ring()

    def wait(
        self,
        member: VirtualThread,
        attempt: Callable[[], bool],
        timeout: float | None,
        *,
        spare: bool = False,
    ) -> bool:
        """Try `attempt` at each call, until it succeeds or the time is up."""
        until = None if timeout is None else member.scheduler.after(timeout)
        while True:
            pause = Pause(member)
            pause.spare = spare
            answered = False
            self._pauses.append(pause)  # before the attempt, so that no call is missed
            try:
                if attempt():
                    return True
                pause.wait_until(until)
                answered = True
            finally:
                try:
                    self._pauses.remove(pause)
                except ValueError:
                    if not answered:  # it was called, but leaves: the call goes to the next
                        self.call_next()
            if until is not None and member.scheduler.now_ns() >= until:
                return attempt()


class _VirtualLock:
    """Stands in for a lock of either kind."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self._waiters = _Waiters()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if blocking and (timeout == -1 or is_timeout(timeout)):
            if self._real.acquire(False):
                return True
            if (member := virtual_thread()) is not None:
                limit = None if timeout == -1 else timeout
                return self._waiters.wait(member, lambda: self._real.acquire(False), limit)
        return self._real.acquire(blocking, timeout)  # type: ignore[no-any-return]

    __enter__ = acquire

    def release(self) -> None:
        self._real.release()
        self._waiters.call_next()

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def __repr__(self) -> str:
        return repr(self._real)


class _VirtualRLock(_VirtualLock):
    def _release_save(self) -> object:
        state = self._real._release_save()
        self._waiters.call_next()
        return state

    def _acquire_restore(self, state: tuple[int, int]) -> None:
        for _ in range(state[0]):
            self.acquire()


class _StandIn(type):
    """The class that is stood in for still has its instances."""

    def __instancecheck__(cls, instance: object) -> bool:
        kinds = {Lock: (_thread.LockType, _VirtualLock), SimpleQueue: (_SimpleQueue,)}
        return isinstance(instance, kinds[cls]) if cls in kinds else cls in type(instance).__mro__


class Lock(metaclass=_StandIn):
    """Stands in for `threading.Lock`, which is a class from Python 3.13."""

    def __new__(cls) -> Any:
        return _Lock() if virtual_caller() is None else _VirtualLock(_Lock())


class SimpleQueue(_SimpleQueue, metaclass=_StandIn):  # type: ignore[type-arg]
    """Stands in for `queue.SimpleQueue`, in which the idle workers of a thread pool wait."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        self = super().__new__(cls)
        self._waiters = _Waiters()
        return self

    _waiters: _Waiters

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        super().put(item)
        self._waiters.call_next()

    def put_nowait(self, item: object) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        member = virtual_thread()
        if member is None or not block or not (timeout is None or is_timeout(timeout)):
            return super().get(block, timeout)
        taken = []

        def take() -> bool:
            with suppress(queue.Empty):
                taken.append(self.get_nowait())
            return bool(taken)

        in_pool = sys._getframe(1).f_globals.get("__name__") == "concurrent.futures.thread"
        if not self._waiters.wait(member, take, timeout, spare=in_pool):
            raise queue.Empty
        return taken[0]


def _make_lock(kind: type[_VirtualLock], real: Function, *args: object, **kwargs: object) -> object:
    lock = real(*args, **kwargs)
    return lock if virtual_caller() is None else kind(lock)


def _notify(real: Function, condition: Any, n: int = 1) -> None:
    # `patch_blocking` waits with an object that holds the lock.
    woken = (getattr(each, "_lock", each) for each in islice(condition._waiters, max(n, 0)))
    if virtual_thread() is not None and not all(isinstance(lock, _VirtualLock) for lock in woken):
        expect_reply()
    real(condition, n)


def _start(real: Function, thread: Thread) -> None:
    starter, attributes = virtual_caller(), vars(thread)
    if starter is None or _ENDED in attributes:
        expect_reply()  # `start` waits for the thread, which keeps real time
        real(thread)
        return
    member, ended = starter.scheduler.admit(), Event()

    def bootstrap() -> None:
        del attributes["_bootstrap_inner"]
        member.attach()
        try:
            thread._bootstrap_inner()  # type: ignore[attr-defined]
        finally:
            ended.set()
            latest = attributes.pop(_MEMBER)
            latest.scheduler.leave(latest)

    attributes.update({"_bootstrap_inner": bootstrap, _ENDED: ended, _MEMBER: member})
    try:
        real(thread)
    except RuntimeError:  # it has not started
        del attributes["_bootstrap_inner"], attributes[_ENDED], attributes[_MEMBER]
        member.scheduler.dismiss(member)
        raise


def _join(real: Function, thread: Thread, timeout: float | None = None) -> None:
    member, ended = virtual_thread(), vars(thread).get(_ENDED)
    if member is None or ended is None or thread is threading.current_thread():
        real(thread, timeout)
    elif ended.wait(timeout):
        member.ready = True  # which holds the clock: the thread has only its last steps to take
        try:
            real(thread, None)
        finally:
            member.ready = False


def _is_alive(real: Function, thread: Thread) -> bool:
    # The clock moves on once a thread's work has ended, which is just before the thread does.
    ended = vars(thread).get(_ENDED)
    return real(thread) and not (ended is not None and ended.is_set())


def _submit(real: Function, pool: Any, /, *args: object, **kwargs: object) -> object:
    if (member := virtual_thread()) is not None:
        pools, jobs = member.scheduler.pools, pool._work_queue  # a pool need not be hashable
        if jobs not in pools:
            taken = [_take_in(each, member.scheduler) for each in tuple(pool._threads)]
            pools[jobs] = not all(taken)
        if pools[jobs]:
            expect_reply()
    return real(pool, *args, **kwargs)


def _take_in(worker: Thread, scheduler: VirtualTime) -> bool:
    """A pool that two tests share would otherwise keep virtual time in the first of them alone."""
    member = vars(worker).get(_MEMBER)
    if member is not None and member.scheduler.ended_at is not None:
        member = vars(worker)[_MEMBER] = scheduler.readmit(member, worker)
    return member is not None and member.scheduler is scheduler


def _give_to_process(real: Function, /, *args: object, **kwargs: object) -> object:
    expect_reply()
    return real(*args, **kwargs)


CLASSES: dict[str, tuple[object, object]] = {
    "Lock": (_Lock, Lock),  # by this name only: under its others, Python needs the real lock
    "SimpleQueue": (_SimpleQueue, SimpleQueue),
}

TARGETS: dict[str, Function] = {
    "threading:_allocate_lock": partial(_make_lock, _VirtualLock),
    "threading:_CRLock": partial(_make_lock, _VirtualRLock),
    "threading:Condition.notify": _notify,
    "threading:Thread.start": _start,
    "threading:Thread.join": _join,
    "threading:Thread.is_alive": _is_alive,
    "concurrent.futures.thread:ThreadPoolExecutor.submit": _submit,
    "concurrent.futures.process:ProcessPoolExecutor.submit": _give_to_process,
    "stopcard.integrations.executors:ProcessPoolExecutor.submit": _give_to_process,
    "multiprocessing.pool:ApplyResult.__init__": _give_to_process,
    "multiprocessing.pool:IMapIterator.__init__": _give_to_process,
}
