"""`virtual_time` together with `patch_blocking`, whichever comes first."""

import asyncio
import math
import queue
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from stopcard import DeadlineBudget
from stopcard.patching import patch_blocking
from stopcard.testing import virtual_time
from tests.testing.timed_programs import PROGRAMS, started


@pytest.fixture(params=["patches first", "patches last"])
def vt(request):
    if request.param == "patches first":
        with patch_blocking(), virtual_time() as clock:
            yield clock
    else:
        with virtual_time() as clock, patch_blocking():
            yield clock


def sleep_in_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 3600)


def receive():
    near, far = socket.socketpair()
    with near, far:
        near.recv(1)


def test_each_blocking_call_ends_at_the_deadline(vt):
    calls = [
        lambda: time.sleep(3600),
        lambda: threading.Event().wait(),
        lambda: queue.Queue().get(timeout=3600),
        lambda: started(lambda: time.sleep(3600))[0].join(),
        lambda: asyncio.run(asyncio.sleep(3600)),
        sleep_in_a_pool,
        receive,
    ]
    reports = [DeadlineBudget(2).run(lambda _, call=call: call()) for call in calls]
    assert [(each.kind, each.elapsed) for each in reports] == [("deadline-requested", 2)] * 7


def test_child_is_killed_at_the_deadline():
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    with patch_blocking(), virtual_time(patience=0.001):
        report = DeadlineBudget(3600).run(lambda _: subprocess.run(command))
    assert (report.kind, report.elapsed) == ("deadline-requested", 3600)


def test_wait_that_the_patch_makes_in_slices_does_not_hold_the_clock(vt, monkeypatch):
    monkeypatch.setattr("stopcard.testing._activity._POLLING_AFTER", math.inf)
    near, far = socket.socketpair()
    with near, far:
        assert DeadlineBudget(2).run(lambda _: select.select([near], [], [])).elapsed == 2


def test_cleanups_second_is_virtual_too(vt):
    def work(_):
        try:
            time.sleep(60)
        finally:
            time.sleep(60)

    assert DeadlineBudget(2).run(work).elapsed == 3


def test_calls_that_are_not_stopped_keep_their_times(vt):
    for name in ("each_wait_of_threading_times_out", "pool_overlaps_its_jobs"):
        program, expected = PROGRAMS[name]
        start = vt.elapsed
        with DeadlineBudget(3600):
            assert program(lambda start=start: vt.elapsed - start) == expected


@pytest.mark.parametrize("first_in", [0, 1])
@pytest.mark.parametrize("first_out", [0, 1])
def test_either_can_begin_and_end_while_the_other_is_in_force(first_in, first_out):
    def state():
        return time.sleep, type(time.sleep), vars(socket.socket).copy(), threading.Thread.join

    before, blocks = state(), [virtual_time, patch_blocking]
    with ExitStack() as virtual, ExitStack() as patched:
        stacks = [virtual, patched]
        for index in (first_in, 1 - first_in):
            stacks[index].enter_context(blocks[index]())
        assert DeadlineBudget(2).run(lambda _: time.sleep(3600)).elapsed == 2
        stacks[first_out].close()
        report = DeadlineBudget(0.01).run(lambda _: time.sleep(3600))
        assert (report.kind, report.elapsed == 3600) == ("deadline-requested", first_out == 1)
    assert state() == before
