"""How late the calls of real libraries end under `patch_blocking`, by deadline and by cancel."""

import gc
import logging
import statistics
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, guard, scope, time_limit
from stopcard.patching import patch_blocking
from tests.benchmarks.timing import row, show, table
from tests.patching.libraries.servers import ModelServer
from tests.patching.libraries.slow_calls import SLOW_CALLS
from tests.patching.libraries.uses import Ports, eventually, langchain_streams, loopback_only

REPEATS = 5
LIMIT = 0.15  # long enough for each call to get stuck
SETTLE = 0.02


@contextmanager
def _no_collections():
    """As in `timeit`. With all these libraries loaded, one can take over 100 ms."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def after_a_cancel(call, until_stuck):
    source, cancelled_at = CancellationSource(), []

    def cancel():
        until_stuck()
        time.sleep(SETTLE)
        cancelled_at.append(time.perf_counter())
        source.cancel()

    (canceller := threading.Thread(target=cancel)).start()
    with pytest.raises(Cancelled), scope(source.token):
        call()
    ended = time.perf_counter()
    canceller.join()
    return ended - cancelled_at[0]


def after_a_deadline(call, until_stuck):
    due = time.perf_counter() + LIMIT
    with pytest.raises(DeadlineExceeded), time_limit(LIMIT):
        call()
    return time.perf_counter() - due


def lateness(slow_call, ports, measure):
    """Return how late the call ended, and the names of the threads and processes that it left."""
    before = _threads_and_children()
    with slow_call(ports) as (call, until_stuck), _no_collections():
        late = measure(call, until_stuck)
    eventually(lambda: _threads_and_children() <= before, patience=1)
    return late, _threads_and_children() - before


def _threads_and_children():
    """It leaves out stopcard's timer, and the processes of systems other than Linux."""
    threads = {each.name for each in threading.enumerate() if not each.name.startswith("stopcard")}
    children = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):  # its thread has ended
            children.update(f"process {pid}" for pid in listing.read_text().split())
    return threads | children


def idle_lateness():
    with ModelServer() as server, langchain_streams(server.url) as stream, _no_collections():
        words = guard(stream("/first"), idle=LIMIT)
        next(words)
        due = time.perf_counter() + LIMIT
        with pytest.raises(DeadlineExceeded):
            next(words)
        return time.perf_counter() - due


def _median_and_worst(samples):
    return show(statistics.median(samples)), show(max(samples))


def main(words=()):
    """Given `words`, it times only the calls whose names have one of them."""
    table(
        f"How late a call ends: the median and the worst of {REPEATS}",
        *("call", "after a deadline", "worst", "after a cancel", "worst", "left running"),
    )
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # its server logs each hang-up
    everything = []
    with loopback_only(), Ports() as ports, patch_blocking():
        for name, slow_call in SLOW_CALLS.items():
            if words and not any(word in name for word in words):
                continue
            cells, left = [], set()
            try:
                with slow_call(ports) as stuck:  # imports its modules, and starts its server
                    after_a_cancel(*stuck)
            except pytest.skip.Exception as reason:
                row(name, f"skipped: {reason}", "", "", "", "")
                continue
            for measure in (after_a_deadline, after_a_cancel):
                runs = [lateness(slow_call, ports, measure) for _ in range(REPEATS)]
                cells += _median_and_worst([late for late, _ in runs])
                everything += [late for late, _ in runs]
                left.update(*(names for _, names in runs))
            row(name, *cells, ", ".join(sorted(left)) or "nothing")
            if name.startswith("LangChain"):
                samples = [idle_lateness() for _ in range(REPEATS)]
                row("LangChain, its idle limit", *_median_and_worst(samples), "", "", "")
    median, worst = _median_and_worst(everything)
    print(f"\nOf all {len(everything)} stops, the median is {median} and the worst {worst}.")


if __name__ == "__main__":
    main(sys.argv[1:])
