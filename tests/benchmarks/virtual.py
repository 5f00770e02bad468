"""What virtual time costs: `python -m tests.benchmarks.virtual`.

With `--repeat 200`, it runs each timed program so often, with every core kept busy, and counts the
runs whose virtual times are not exact. That takes several minutes.
"""

import argparse
import asyncio
import importlib.util
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial

import pytest

import stopcard
from stopcard.testing import virtual_time
from tests.benchmarks.timing import looped, race, row, show, statement, table
from tests.testing.timed_programs import PROGRAMS, real_time, side_by_side

PROJECT = ["django.test", "django.contrib.admin", "fastapi", "openai"]


def best(work, within=virtual_time):
    """The least real seconds of five runs, without entering and leaving."""
    times = []
    for _ in range(5):
        with within():
            start = real_time()
            work()
            times.append(real_time() - start)
    return min(times)


def in_threads(count, sleeps, sleep=None):
    def work():
        for _ in range(sleeps):
            (sleep or time.sleep)(1)

    return work if count == 1 else partial(side_by_side, *[work] * count)


def in_tasks(count, sleeps, sleep=asyncio.sleep, loop_factory=None):
    async def work():
        for _ in range(sleeps):
            await sleep(1)

    async def main():
        await asyncio.gather(*(work() for _ in range(count)))

    def run():
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(main())

    return run


def on_looptime(count, sleeps):
    if importlib.util.find_spec("looptime") is None:
        return "not installed"
    import looptime

    return show(best(in_tasks(count, sleeps, loop_factory=looptime.new_event_loop), nullcontext))


def entering(block):
    def enter_and_leave():
        with block():
            pass

    return enter_and_leave


def beside_other_tools():
    """With a web project's modules loaded, which freezegun goes through at each use."""
    import freezegun
    import time_machine

    for name in PROJECT:
        importlib.import_module(name)
    start = datetime(2030, 1, 1, tzinfo=UTC)
    blocks = {
        "`virtual_time`": partial(virtual_time, start=start),
        "freezegun": partial(freezegun.freeze_time, start),
        "time-machine": partial(time_machine.travel, start),
    }
    table(f"With {len(sys.modules):,} modules loaded", "", *blocks)
    uses = {name: entering(block) for name, block in blocks.items()}
    row("the first use", *(show(looped(use)(1)) for use in uses.values()))
    later = race({name: looped(use) for name, use in uses.items()})
    row("entering and leaving, later", *map(show, later.values()))


def time_of_now():
    return show(race({"now": statement("datetime.now()", datetime=datetime)})["now"])


def main():
    before = time_of_now()
    beside_other_tools()
    print(f"\nOutside any block, `datetime.now()` took {before} at first, and {time_of_now()} now.")
    table("Virtual time", "one-second sleeps", "`virtual_time`", "looptime")
    row("an hour of `time.sleep`", show(best(in_threads(1, 3600))), "")
    row("an hour of `stopcard.sleep`", show(best(in_threads(1, 3600, stopcard.sleep))), "")
    row("an hour of `asyncio.sleep`", show(best(in_tasks(1, 3600))), on_looptime(1, 3600))
    row("an hour of `sleep_async`", show(best(in_tasks(1, 3600, stopcard.sleep_async))), "")
    for count in (10, 100):
        row(f"a minute in each of {count} threads", show(best(in_threads(count, 60))), "")
    for count in (1000, 10_000):
        took = show(best(in_tasks(count, 10)))
        row(f"10 s in each of {count:,} tasks", took, on_looptime(count, 10))


def times_of(program):
    with virtual_time() as clock:
        return program(lambda: clock.elapsed)


def repeat(runs, hogs):
    logging.disable()
    table(f"{runs} runs on busy cores", "program", "runs with other times")
    with ExitStack() as stack:
        for _ in range(hogs):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        for name, (program, expected) in PROGRAMS.items():
            with suppress(pytest.skip.Exception):  # its library is missing
                wrong = sum(times_of(program) != expected for _ in range(runs))
                row(name.replace("_", " "), wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int)
    parser.add_argument("--hogs", type=int, default=os.cpu_count(), help="busy processes to start")
    if (options := parser.parse_args()).repeat:
        repeat(options.repeat, options.hogs)
    else:
        main()
