"""Stops a library's calls at random moments, from more threads than its pool has slots."""

import gc
import itertools
import os
import random
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, scope, time_limit
from tests.integrations.slow_server import numbered
from tests.patching.libraries.uses import POOL, USES, eventually

SOAKED = ["requests", "httpx", "httpx2", "boto3", "gRPC unary", "gRPC streaming"]
SOAKED += ["pymemcache", "redis", "pymongo"]
SOAKED += [f"SQLAlchemy with {driver}" for driver in ("PyMySQL", "psycopg", "psycopg2")]
THREADS = 3 * POOL


def soak(name, ports, stops, by):
    """Count the "stops" and the right "answers". Any other key of the result names a fault.

    The stops are `by` "deadline", "cancel" or "both".
    """
    with USES[name](ports) as use:  # what is started once, such as a server, is no leak
        _stop_at_random(use, 1, by)
    gc.collect()
    descriptors, threads = _descriptors(), _threads()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        with USES[name](ports) as use:
            counts = _stop_at_random(use, stops, by)
            counts["wrong answers afterwards"] = sum(
                use.ask(number) != numbered(number) for number in range(THREADS)
            )
            if use.slots is not None:
                counts["slots lost or gained"] = abs(count_slots(use) - use.slots)
        del use
        gc.collect()
    counts["sockets left to the collector"] = sum(
        each.category is ResourceWarning for each in caught
    )
    eventually(lambda: _descriptors() <= descriptors and _threads() <= threads)
    counts["descriptors lost"] = _descriptors() - descriptors
    counts["threads lost"] = len(_threads() - threads)
    return +counts


def _descriptors():
    return len(os.listdir("/dev/fd")) if os.name == "posix" else 0


def _threads():
    return {each for each in threading.enumerate() if not each.name.startswith("stopcard")}


def _stop_at_random(use, stops, by):
    """A deadline is a call's own time limit.

    A cancel is its own source's timeout, or one for all the calls that are under way.
    """
    numbers, lock, counts = itertools.count(), threading.Lock(), Counter()
    everyone = CancellationSource()
    scale = 0.005  # follows the calls' speed, so that about half of them are stopped

    def call(limit, number):
        token = everyone.token
        if by == "cancel" or (by == "both" and number % 2):
            token, limit = CancellationSource(token, timeout=limit).token, None
        began, answer = False, None
        try:
            with scope(token), time_limit(limit):
                began = True
                answer = use.ask(number)
        except (Cancelled, DeadlineExceeded):
            if answer is None:
                return "stops" if began else "too early"
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:200]
        return "answers" if answer == numbered(number) else "wrong answers"

    def work(seed):
        nonlocal scale
        chance = random.Random(seed)
        while counts["stops"] < stops or not counts["answers"]:
            with lock:
                number = next(numbers)
            outcome = call(chance.uniform(0, scale), number)
            with lock:
                counts[outcome] += 1
                scale *= 1.03 if outcome in ("stops", "too early") else 0.97
                if scale > 20:
                    counts["threads that got no more answers"] += 1
            if scale > 20 or len(counts) > 10:
                return

    with ThreadPoolExecutor(THREADS) as threads:
        jobs = [threads.submit(work, seed) for seed in range(THREADS)]
        chance = random.Random(0)
        while wait(jobs, timeout=chance.uniform(0, 8 * scale)).not_done:
            if by != "deadline":
                last, everyone = everyone, CancellationSource()
                last.cancel()
    for job in jobs:
        job.result()
    del counts["too early"]
    return counts


def count_slots(use):
    """How many calls reach the server at once, when more are made than the pool should allow."""
    source = CancellationSource()

    def hang():
        with suppress(Cancelled), scope(source.token):
            use.hang()

    assert eventually(lambda: not use.hanging())  # the server may be slow to notice earlier stops
    with ThreadPoolExecutor(use.slots + 1) as threads:
        jobs = [threads.submit(hang) for _ in range(use.slots + 1)]
        try:
            eventually(lambda: use.hanging() >= use.slots)
            eventually(lambda: use.hanging() > use.slots, patience=0.1)
            reached = use.hanging()
        finally:
            source.cancel()
    for job in jobs:
        job.result()
    return reached
