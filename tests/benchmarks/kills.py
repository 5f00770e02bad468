"""A process pool that kills: its speed and lateness beside Pebble's, and a soak of random kills.

python -m tests.benchmarks.kills [KILLS [START_METHOD]]
"""

import gc
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from stopcard import CancellationSource, Cancelled, scope
from stopcard.integrations.executors import ProcessPoolExecutor
from tests.benchmarks.timing import row, show, table


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def note_and_spin(log, number, seconds):
    with open(log, "a") as file:
        file.write(f"{number} {os.getpid()}\n")
    spin(seconds)
    return bytes(number % 7 * 50_000), number  # a kill may cut the reply too


def soak(kills, method, seed=0):
    """Mix jobs that must finish with jobs that are stopped at about their end, and count harm."""
    rng, lost, number, killed = random.Random(seed), 0, 0, 0
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(int)  # which starts the helpers of `multiprocessing`
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with ProcessPoolExecutor(3, context, grace=0) as pool:
            while killed < kills:
                jobs = {}
                for _ in range(6):
                    timeout = rng.uniform(0, 0.02) if rng.random() < 0.6 else None
                    number += 1
                    with suppress(Cancelled), scope(CancellationSource(timeout=timeout).token):
                        job = pool.submit(note_and_spin, log, number, rng.uniform(0, 0.02))
                        jobs[job] = number, timeout
                for job, (expected, timeout) in jobs.items():
                    if timeout is None or not isinstance(job.exception(), Cancelled):
                        lost += job.exception() is not None or job.result()[1] != expected
                    else:
                        killed += not job.refused and job.exception().__cause__ is None
        numbers, pids = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    return {
        "lost": lost,
        "repeated": sum(count > 1 for count in Counter(numbers).values()),
        "processes": sum(os.path.exists(f"/proc/{pid}") for pid in set(pids)),
        "descriptors": max(0, len(os.listdir("/proc/self/fd")) - descriptors),
    }


def time_per_job(submit, count, *, one_by_one):
    began = time.perf_counter()
    if one_by_one:
        for _ in range(count):
            submit(int, (), 60).result()
    else:
        for job in [submit(int, (), 60) for _ in range(count)]:
            job.result()
    return (time.perf_counter() - began) / count


def lateness(submit):
    submit(int, (), 60).result()
    began = time.perf_counter()
    submit(spin, (60,), 0.05).exception()
    return time.perf_counter() - began - 0.05


@contextmanager
def ours(context):
    def submit(function, args, timeout):
        with scope(CancellationSource(timeout=timeout).token):
            return pool.submit(function, *args)

    with ProcessPoolExecutor(2, context, grace=0) as pool:
        yield submit


@contextmanager
def pebbles(context):
    import pebble

    with pebble.ProcessPool(2, context=context) as pool:
        yield lambda function, args, timeout: pool.schedule(function, args, timeout=timeout)


def compare(method):
    """In turns, so that a noisy moment hits both, and never at once."""
    context, pools = multiprocessing.get_context(method), {"stopcard": ours, "Pebble": pebbles}
    samples = {name: ([], [], []) for name in pools}
    for _ in range(7):
        for name, (among_many, alone, late) in samples.items():
            with pools[name](context) as submit:
                late += [lateness(submit) for _ in range(3)]
                time_per_job(submit, 1000, one_by_one=False)  # while the last worker starts
                among_many.append(time_per_job(submit, 1000, one_by_one=False))
                alone.append(time_per_job(submit, 300, one_by_one=True))
    columns = "a job among 1,000", "a job alone", "an overdue job ends after", "at worst, of 21"
    table("A job that can be killed, on two workers: medians", "pool", *columns)
    for name, (*times, late) in samples.items():
        row(name, *(show(statistics.median(each)) for each in (*times, late)), show(max(late)))


def main(kills="2000", method=None):
    compare(method)
    print(f"\n{kills} kills:", harm := soak(int(kills), method))
    return any(harm.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
