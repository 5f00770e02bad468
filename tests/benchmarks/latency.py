"""How late a waiter wakes, after a deadline or after a cancel from another thread."""

import asyncio
import contextlib
import statistics
import threading
import time

import cancelscope

from stopcard import CancellationSource, Cancelled, DeadlineBudget, scope
from tests.benchmarks.timing import row, show, table

SAMPLES = 400
DELAY = 0.003


def since_the_deadline(start):
    return time.perf_counter() - start - DELAY


@contextlib.contextmanager
def cancelled_soon():
    source, made = CancellationSource(), []
    timer = threading.Timer(DELAY, lambda: (made.append(time.perf_counter()), source.cancel()))
    timer.start()
    yield source.token, lambda: time.perf_counter() - made[0]
    timer.join()


async def thread_at_a_deadline():
    start = time.perf_counter()
    CancellationSource(timeout=DELAY).token.wait()
    return since_the_deadline(start)


async def cancelscope_at_a_deadline():
    start = time.perf_counter()
    with cancelscope.move_on_after(DELAY):
        cancelscope.sleep(60)
    return since_the_deadline(start)


async def callback_at_a_deadline():
    start, late, ran = time.perf_counter(), [], threading.Event()
    token = CancellationSource(timeout=DELAY).token
    token.register(lambda: (late.append(since_the_deadline(start)), ran.set()))
    ran.wait()
    return late[0]


async def thread_after_a_cancel():
    with cancelled_soon() as (token, since_the_cancel):
        token.wait()
        return since_the_cancel()


async def task_at_a_deadline():
    start = time.perf_counter()
    await DeadlineBudget(DELAY).run_async(lambda _: asyncio.sleep(60))
    return since_the_deadline(start)


async def asyncio_timeout_at_a_deadline():
    start = time.perf_counter()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DELAY):
            await asyncio.sleep(60)
    return since_the_deadline(start)


async def task_after_a_cancel():
    with cancelled_soon() as (token, since_the_cancel):
        with contextlib.suppress(Cancelled), scope(token):
            await asyncio.sleep(60)
        return since_the_cancel()


WAITERS = {
    "a thread, at a deadline": thread_at_a_deadline,
    "the same in cancelscope": cancelscope_at_a_deadline,
    "a callback, at a deadline": callback_at_a_deadline,
    "a thread, after a cancel": thread_after_a_cancel,
    "an asyncio task, at a deadline": task_at_a_deadline,
    "the same in `asyncio.timeout`": asyncio_timeout_at_a_deadline,
    "an asyncio task, after a cancel": task_after_a_cancel,
}


async def measure(others):
    crowd = CancellationSource()
    budgets = [DeadlineBudget(3600, caller=crowd.token) for _ in range(others)]
    waiting = asyncio.gather(*(each.run_async(lambda b: b.token.wait_async()) for each in budgets))
    await asyncio.sleep(1.5)
    samples = {label: [] for label in WAITERS}
    for _ in range(SAMPLES):
        for label, waiter in WAITERS.items():
            samples[label].append(await waiter())
    crowd.cancel()
    await waiting
    return {label: statistics.quantiles(each, n=100)[49::49] for label, each in samples.items()}


def main():
    idle, crowded = asyncio.run(measure(0)), asyncio.run(measure(10_000))
    table("Lateness", "waiter", "median", "99th", "median with 10,000 others", "99th")
    for label in WAITERS:
        row(label, *map(show, idle[label] + crowded[label]))
