"""Which calls a stop ends: cleanup, what is never stopped, and `interrupt=False`."""

import asyncio
import importlib.abc
import importlib.util
import logging
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from textwrap import dedent
from types import ModuleType

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    StopKind,
    commit,
    scope,
    shield,
    stage,
    time_limit,
)
from stopcard.patching import _cleanup
from tests.patching.calls import (
    LONG,
    after_a_request,
    cancelled_when_blocked,
    connected,
    meanwhile,
    stop,
)
from tests.tokens.late_clock import LateClock

pytestmark = pytest.mark.usefixtures("patched")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No load on the machine can use up the time for cleanup."""
    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", LONG)


def goes_through():
    """Whether a blocking call is let run here."""
    try:
        time.sleep(0.001)
    except Cancelled:
        return False
    return True


# Each of these calls a function from a place of its own kind, and returns the result.


def in_a_handler(function):
    try:
        raise ValueError
    except BaseException:
        return function()


def in_a_finally(function):
    results = []
    with suppress(ValueError):
        try:
            raise ValueError
        finally:
            results.append(function())
    return results[0]


def in_a_plain_finally(function):
    try:
        pass
    finally:
        result = function()
    return result


def in_a_weakref_finalizer(function):
    results = []
    weakref.finalize(threading.Event(), lambda: results.append(function()))
    return results[0]


def in_an_exit(function):
    results = []
    with ExitStack() as stack:
        stack.callback(lambda: results.append(function()))
    return results[0]


def in_an_async_exit(function):
    class Resource:
        async def __aexit__(self):
            return function()

    with pytest.raises(StopIteration) as end:
        Resource().__aexit__().send(None)
    return end.value.value


def in_a_finalizer(function):
    results = []

    class Resource:
        def __del__(self):
            results.append(function())

    Resource()
    return results[0]


def in_an_import(function):
    class Finder:
        def find_spec(self, name, *_):
            return importlib.util.spec_from_loader(name, self) if name == "slow_module" else None

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            module.result = function()

    sys.meta_path.append(finder := Finder())
    try:
        return importlib.import_module("slow_module").result
    finally:
        sys.meta_path.remove(finder)
        sys.modules.pop("slow_module", None)


def in_a_log_call(function):
    results, logger, handler = [], logging.Logger("of its own"), logging.Handler()
    handler.emit = lambda record: results.append(function())
    logger.addHandler(handler)
    logger.error("anything")
    return results[0]


def in_a_log_filter(function):
    results, logger = [], logging.Logger("of its own")
    logger.addFilter(lambda record: results.append(function()))
    logger.error("anything")
    return results[0]


def in_a_flush_of_logs(function):
    results, handler = [], logging.Handler()
    handler.emit = lambda record: results.append(function())
    handler.handle(logging.makeLogRecord({}))
    return results[0]


def in_a_module_that_is_loaded_by_hand(function):
    class Loader(importlib.abc.InspectLoader):
        def get_source(self, name):
            return "result = function()"

    module = ModuleType("plugin")
    module.function = function
    Loader().exec_module(module)
    return module.result


CLEANUP = [in_a_handler, in_a_finally, in_a_plain_finally, in_a_weakref_finalizer]
CLEANUP += [in_an_exit, in_an_async_exit, in_a_finalizer]
NEVER_STOPPED = [in_an_import, in_a_log_call]
AND_THEIR_KIN = [in_a_log_filter, in_a_flush_of_logs, in_a_module_that_is_loaded_by_hand]


@pytest.mark.parametrize("place", CLEANUP + NEVER_STOPPED + AND_THEIR_KIN)
def test_a_call_goes_through_after_the_request_only_in_these_places(place):
    with after_a_request():
        assert place(goes_through)
        assert not goes_through()


@pytest.mark.parametrize("place", CLEANUP)
def test_cleanup_that_hangs_ends_with_the_blocks_own_stop_whatever_its_clock(
    place, monkeypatch, clock
):
    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0.01)

    def hang():
        with pytest.raises(Cancelled) as raised:
            time.sleep(LONG)
        return raised.value.token

    with after_a_request() as token:
        assert place(hang) is token


def test_cleanup_has_its_time_once_for_each_thread_and_request(monkeypatch):
    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0)
    with after_a_request():
        assert not in_an_exit(goes_through)
        monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", LONG)
        assert not in_a_handler(goes_through)
        context = copy_context()
        with shield(None), meanwhile(lambda: context.run(in_an_exit, goes_through)) as elsewhere:
            assert goes_through()
    assert elsewhere == [True]
    with after_a_request():
        assert in_an_exit(goes_through)


def test_cleanup_has_its_time_once_for_each_task(monkeypatch):
    async def child():
        return in_an_exit(goes_through)

    async def main():
        with after_a_request():
            monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0)
            assert not in_an_exit(goes_through)
            monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", LONG)
            task = asyncio.create_task(child())
        return await task

    assert asyncio.run(main())


@pytest.mark.parametrize("place", [in_a_handler, in_an_exit])
def test_a_call_that_began_before_the_request_is_no_cleanup(place):
    stop(lambda: place(lambda: time.sleep(LONG)))


@pytest.mark.parametrize("place", NEVER_STOPPED)
def test_a_request_spares_an_import_or_a_log_call_that_is_waiting(place, stack):
    client, server = connected(stack)
    with cancelled_when_blocked(then=lambda: server.send(b"a")) as token, scope(token):
        assert place(lambda: client.recv(1)) == b"a"


def test_a_thread_starts_after_the_request():
    ran = []
    with after_a_request():
        threads = [threading.Thread(target=ran.append, args=[each]) for each in range(20)]
        for thread in threads:
            thread.start()
    for thread in threads:
        thread.join()
    assert len(ran) == 20


def test_a_tokens_callback_is_not_stopped_by_the_request_that_runs_it():
    source, results = CancellationSource(), []
    with scope(source.token), source.token.register(lambda: results.append(goes_through())):
        source.cancel()
    assert results == [True]


# Each of these runs `work` in a block of one second.


def by_a_limit(work):
    with time_limit(1):
        work()


def by_a_budget(work):
    with DeadlineBudget(1):
        work()


def by_a_stage(work):
    with DeadlineBudget(LONG), stage("step", limit=1):
        work()


def by_a_source(work):
    with CancellationSource(timeout=1) as source, scope(source.token):
        work()


def by_a_commit(work):
    with commit(grace=1):
        work()


def by_an_exit_stack(work):
    with ExitStack() as stack:
        stack.enter_context(time_limit(1))
        work()


def by_a_generator(work):
    @contextmanager
    def limited():
        with time_limit(1):
            yield

    with limited():
        work()


def by_a_child_task(work):
    async def child():
        work()

    async def main():
        async with time_limit(1):
            await asyncio.create_task(child())

    asyncio.run(main())


LIMITS = {
    "time_limit": by_a_limit,
    "decorator": lambda work: time_limit(1)(work)(),
    "budget": by_a_budget,
    "budget.run": lambda work: DeadlineBudget(1).run(lambda budget: work()).unwrap(),
    "stage": by_a_stage,
    "scope": by_a_source,
    "commit": by_a_commit,
    "ExitStack": by_an_exit_stack,
    "contextmanager": by_a_generator,
    "child task": by_a_child_task,
}


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
@pytest.mark.parametrize("place", [in_a_handler, in_a_plain_finally, in_an_exit, *NEVER_STOPPED])
def test_only_what_began_inside_the_block_counts(place, limit, clock):
    results = []

    def work():
        clock.advance(1)
        results.append(goes_through())
        results.extend(
            each(goes_through) for each in (in_a_handler, in_a_plain_finally, in_an_exit)
        )

    def run():
        with suppress(DeadlineExceeded):
            limit(work)

    place(run)
    assert results == [False, True, True, True]


def test_asyncio_run_as_cleanup_goes_through_and_a_hung_one_ends(monkeypatch):
    with after_a_request():
        assert in_an_exit(lambda: asyncio.run(asyncio.sleep(0.001, "closed"))) == "closed"
    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0.02)
    with pytest.raises(Cancelled) as raised, after_a_request() as token:
        in_an_exit(lambda: asyncio.run(asyncio.sleep(LONG)))
    assert raised.value.token is token


def test_failed_cleanup_on_the_connection_that_the_stop_broke_counts_as_the_stop(
    stack, clock, caplog
):
    client, _ = connected(stack)
    with DeadlineBudget(LONG) as budget, stage("extra", limit=1, optional=True):
        clock.advance(1)
        try:
            client.recv(1)
        finally:
            client.sendall(b"ROLLBACK")
    assert budget.report.kind is StopKind.SUCCESS
    assert "cleanup failed on a connection that a stop had broken" in caplog.text


def test_any_other_error_of_cleanup_stays_an_error(clock):
    with pytest.raises(ZeroDivisionError), stage("extra", limit=1, optional=True):
        clock.advance(1)
        try:
            time.sleep(LONG)
        finally:
            raise ZeroDivisionError


def in_a_pool(seconds):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, seconds).result()


PAUSES = {
    "sleep": lambda seconds: time.sleep(seconds),
    "asyncio.run": lambda seconds: asyncio.run(asyncio.sleep(seconds)),
    "pool": in_a_pool,
}


@pytest.mark.parametrize("pause", [PAUSES["sleep"], PAUSES["asyncio.run"]], ids=["sleep", "run"])
@pytest.mark.parametrize("around", [nullcontext, lambda: time_limit(LONG)], ids=["alone", "nested"])
def test_a_budget_without_interrupts_stops_no_call(pause, around, clock):
    finished = []
    with around(), pytest.raises(DeadlineExceeded), DeadlineBudget(1, interrupt=False):
        with stage("step"):
            clock.advance(1)
            finished.append(pause(0.005))
    assert finished


@pytest.mark.parametrize("pause", PAUSES.values(), ids=PAUSES)
def test_a_block_around_a_budget_without_interrupts_still_stops_its_calls(pause):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        with DeadlineBudget(LONG, interrupt=False) as budget:
            threading.Timer(0.01, source.cancel).start()
            pause(LONG)
    assert budget.report.kind is StopKind.LINKED_REQUESTED


def test_work_that_outlives_its_block_is_not_stopped_by_it(clock):
    with time_limit(1):
        assert goes_through()
        context = copy_context()
    clock.advance(1)
    assert context.run(goes_through)


def test_work_that_outlives_a_shield_is_stopped_by_the_block_around():
    with after_a_request():
        with shield(None):
            assert goes_through()
            context = copy_context()
        assert not context.run(goes_through)


def test_a_call_sees_a_deadline_whose_timer_is_late():
    clock = LateClock()
    with scope(CancellationSource(timeout=1, clock=clock).token):
        assert goes_through()
        clock.skip(1)
        assert not goes_through()


def test_a_finalizers_call_that_is_under_way_is_not_cut():
    with ExitStack() as stack:
        client, server = connected(stack)
        with cancelled_when_blocked(then=lambda: server.send(b"bye")) as token, scope(token):
            assert in_a_finalizer(lambda: client.recv(3)) == b"bye"
            with pytest.raises(Cancelled):
                client.recv(3)


def test_a_finalizers_call_that_hangs_still_ends(monkeypatch):
    def hang():
        with pytest.raises(Cancelled):
            time.sleep(LONG)
        return "ended"

    monkeypatch.setattr(_cleanup, "CLEANUP_SECONDS", 0.01)
    with cancelled_when_blocked() as token, scope(token):
        assert in_a_finalizer(hang) == "ended"


def test_a_block_that_is_still_held_at_exit_is_freed_in_silence():
    program = """
        import contextvars, os, time, stopcard.patching
        from stopcard.patching import _calls
        stopcard.patching.patch_blocking()
        with stopcard.time_limit(60):
            time.sleep(0.001)
            os.kept = _calls, contextvars.copy_context()  # `os` is cleared after `_calls`
    """
    ended = subprocess.run([sys.executable, "-c", dedent(program)], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
