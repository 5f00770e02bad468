"""Randomly timed stops on queues and semaphores: `python -m tests.patching.soak [stops]`."""

import queue
import random
import sys
import threading
import time
from contextlib import contextmanager, suppress

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, scope, time_limit
from stopcard.patching import patch_blocking

THREADS = 6
LONGEST = 0.0005


@contextmanager
def cancelled_after(seconds):
    with CancellationSource(timeout=seconds) as source, scope(source.token):
        yield


def hammer(steps, stops):
    """Repeat each step in a thread, with deadlines and cancels, until that many were stopped."""
    stopped = []

    def repeat(seed, step):
        chance = random.Random(seed)
        while len(stopped) < stops:
            began = ended = False
            with suppress(Cancelled, DeadlineExceeded):
                with chance.choice([time_limit, cancelled_after])(chance.uniform(0, LONGEST)):
                    began = True
                    step()
                    ended = True
            if began and not ended:
                stopped.append(seed)
            time.sleep(chance.uniform(0, LONGEST))

    threads = [threading.Thread(target=repeat, args=each) for each in enumerate(steps)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(stopped)


def queues(stops):
    """Beside the stopped threads is one with no limit, which a lost notification would strand."""
    items, given, taken = queue.Queue(1), [], []

    def put():
        items.put(item := object())
        given.append(item)

    def patiently():
        while (item := items.get()) is not None:
            taken.append(item)
            time.sleep(LONGEST)

    patient = threading.Thread(target=patiently, daemon=True)
    patient.start()
    steps = [put, lambda: taken.append(items.get())] * (THREADS // 2)
    stopped = hammer(steps, stops)
    items.put(None, timeout=30)
    patient.join(30)
    assert not patient.is_alive()
    assert sorted(map(id, taken)) == sorted(map(id, given))
    return f"{stopped} stops, {len(given)} items, each taken once"


def semaphores(stops):
    permits, holders, crowds = threading.BoundedSemaphore(2), [], []

    def hold():
        with permits:
            holders.append(None)
            try:
                crowds.append(len(holders))
                time.sleep(LONGEST / 2)
            finally:
                holders.pop()

    stopped = hammer([hold] * THREADS, stops)
    assert max(crowds) <= 2
    assert [permits.acquire(blocking=False) for _ in range(3)] == [True, True, False]
    return f"{stopped} stops, {len(crowds)} permits, all given back"


if __name__ == "__main__":
    with patch_blocking():
        for trial in (queues, semaphores):
            print(f"{trial.__name__}:", trial(int(sys.argv[1]) if sys.argv[1:] else 10_000))
