"""Times contenders in turns, so that a noisy moment hits them all, and prints Markdown tables."""

import asyncio
import inspect
import time
import timeit

SAMPLE_SECONDS = 0.005
RACE_SECONDS = 2
LEAST_REPEATS = 5


def statement(code, **names):
    """A contender for one line of code, written out ten times to hide the cost of the loop."""
    timer = timeit.Timer("\n".join([code] * 10), globals=names)
    return lambda count: timer.timeit(count) / 10


def alone(main):
    return asyncio.run(main())


def looped(function, run=alone):
    """A contender that calls `function()`, or awaits it in one task."""

    def in_a_thread(count):
        start = time.perf_counter()
        for _ in range(count):
            function()
        return time.perf_counter() - start

    def in_a_task(count):
        async def main():
            await function()
            start = time.perf_counter()
            for _ in range(count):
                await function()
            return time.perf_counter() - start

        return run(main)

    return in_a_task if inspect.iscoroutinefunction(function) else in_a_thread


def race(contenders):
    """The least seconds per operation of each. `contender(count)` returns the time of `count`."""
    counts = {}
    for name, contender in contenders.items():
        count = 1
        while (took := contender(count)) < SAMPLE_SECONDS / 4:
            count *= 4
        counts[name] = max(1, round(count * SAMPLE_SECONDS / took))
    best = dict.fromkeys(contenders, float("inf"))
    repeats, end = 0, time.perf_counter() + RACE_SECONDS
    while (repeats := repeats + 1) <= LEAST_REPEATS or time.perf_counter() < end:
        for name, contender in contenders.items():
            best[name] = min(best[name], contender(counts[name]) / counts[name])
    return best


def show(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


def table(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
