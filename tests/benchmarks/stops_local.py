"""How soon local work ends, with the standard tools and with stopcard, and what that costs. Linux.

`ROWS` holds `(label, limit, before, after)`. Both functions return the seconds from the start of
the limit until the work had ended (None if it had not after `PATIENCE`), and a note. `OVERHEADS`
holds `(label, setup)`, where `setup()` is a context manager that gives `(bare, wrapped)`.
"""

import asyncio
import multiprocessing
import os
import queue
import signal
import sqlite3
import subprocess
import tempfile
import threading
import time
from concurrent import futures
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from stopcard import stage
from stopcard.integrations import blocking, executors
from stopcard.integrations.signals import on_signal
from stopcard.integrations.sqlite import interruptible
from stopcard.integrations.subprocess import run
from tests.integrations.children import alive, program

PATIENCE = 3.0
LIMIT = 0.5

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


def _sqlite(to_thread, guard):
    db, ended = sqlite3.connect(":memory:", check_same_thread=False), []

    def query():
        try:
            with guard(db):
                db.execute(ENDLESS)
        finally:
            ended.append(time.monotonic())

    async def main():
        start = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(LIMIT):
                await to_thread(query)
        if ended:
            return ended[0] - start, "the query ended"
        await asyncio.sleep(PATIENCE - LIMIT)
        db.interrupt()
        return None, f"the query was still running after {PATIENCE:g} s"

    with closing(db):
        return asyncio.run(main())


def _ending(pids, start, noun):
    """Watch the processes end, and kill those that do not."""
    while (left := [pid for pid in pids if alive(pid)]) and time.monotonic() < start + PATIENCE:
        time.sleep(0.001)
    if not left:
        return time.monotonic() - start, "nothing left behind"
    for pid in left:
        os.kill(int(pid), signal.SIGKILL)
    return None, f"{len(left)} {noun} left running"


# The jobs are the same in both: the standard pools give `check` no token to look at.
POOL = """
    import contextlib, multiprocessing
    from {module} import ProcessPoolExecutor, ThreadPoolExecutor
    from stopcard.integrations.signals import on_signal

    def job():
        say(os.getpid())
        for _ in range({steps}):
            check()
            time.sleep(0.005)

    with {pool} as pool:
        for future in [pool.submit(job) for _ in range(4)]:
            future.result()
"""


def _signalled(number, **details):
    with (
        tempfile.TemporaryDirectory() as directory,
        program(Path(directory), POOL.format(**details)) as child,
    ):
        pids = {child.process.pid, int(child.line()), int(child.line())}
        start = time.monotonic()
        time.sleep(LIMIT)
        child.send(number)
        return _ending(pids, start, "workers")


def _ctrl_c(module):
    seconds, note = _signalled(
        signal.SIGINT, module=module, steps=250, pool="ThreadPoolExecutor(2)"
    )
    return seconds, note if seconds is None else "until the program had exited"


def _sigterm(module, around=""):
    pool = around + "ProcessPoolExecutor(2, multiprocessing.get_context('fork'))"
    return _signalled(signal.SIGTERM, module=module, steps=10_000, pool=pool)


def _subprocess(call):
    with tempfile.NamedTemporaryFile("r") as pids:
        start = time.monotonic()
        with suppress(subprocess.TimeoutExpired, TimeoutError):
            call(["sh", "-c", "sleep 60 & echo $!; sleep 60 & echo $!; wait"], stdout=pids)
        return _ending(Path(pids.name).read_text().split(), start, "grandchildren")


def _run_in_stage(args, **options):
    with stage("child", limit=1):
        run(args, **options)


ROWS = [
    (
        "asyncio.timeout around a SQLite query in a thread",
        LIMIT,
        partial(_sqlite, asyncio.to_thread, nullcontext),
        partial(_sqlite, executors.to_thread, interruptible),
    ),
    (
        "Ctrl-C with a busy ThreadPoolExecutor",
        LIMIT,
        partial(_ctrl_c, "concurrent.futures"),
        partial(_ctrl_c, executors.__name__),
    ),
    (
        "SIGTERM to a parent with a ProcessPoolExecutor",
        LIMIT,
        partial(_sigterm, "concurrent.futures"),
        partial(_sigterm, executors.__name__, "on_signal(), "),
    ),
    (
        "a subprocess with children of its own",
        1.0,
        partial(_subprocess, partial(subprocess.run, timeout=1)),
        partial(_subprocess, _run_in_stage),
    ),
]


@contextmanager
def _pools(name, *args):
    with getattr(futures, name)(1, *args) as bare, getattr(executors, name)(1, *args) as wrapped:
        calls = [lambda pool=pool: pool.submit(int).result() for pool in (bare, wrapped)]
        for call in calls:
            call()  # starts the worker
        yield tuple(calls)


@contextmanager
def _to_thread():
    with asyncio.Runner() as runner:
        run_until_complete = runner.get_loop().run_until_complete
        yield (
            lambda: run_until_complete(asyncio.to_thread(int)),
            lambda: run_until_complete(executors.to_thread(int)),
        )


@contextmanager
def _queue():
    items = queue.Queue()
    yield (
        lambda: (items.put(1), items.get()),
        lambda: (blocking.put(items, 1), blocking.get(items)),
    )


@contextmanager
def _lock():
    lock = threading.Lock()
    yield lambda: (lock.acquire(), lock.release()), lambda: (blocking.acquire(lock), lock.release())


@contextmanager
def _child():
    yield tuple(partial(each, ["true"], capture_output=True) for each in (subprocess.run, run))


@contextmanager
def _query(sql):
    with closing(sqlite3.connect(":memory:")) as db:

        def wrapped():
            with interruptible(db):
                db.execute(sql).fetchall()

        yield lambda: db.execute(sql).fetchall(), wrapped


@contextmanager
def _signals():
    def wrapped():
        with on_signal():
            pass

    yield lambda: None, wrapped


OVERHEADS = [
    ("ThreadPoolExecutor: submit and result", partial(_pools, "ThreadPoolExecutor")),
    (
        "ProcessPoolExecutor: submit and result",
        partial(_pools, "ProcessPoolExecutor", multiprocessing.get_context("spawn")),
    ),
    ("to_thread on asyncio", _to_thread),
    ("blocking: put and get", _queue),
    ("blocking: acquire", _lock),
    ("subprocess.run of true", _child),
    ("sqlite: SELECT 1", partial(_query, "SELECT 1")),
    ("sqlite: count 20,000 rows", partial(_query, ENDLESS.replace("n) S", "n LIMIT 20000) S"))),
    ("on_signal: enter and leave", _signals),
]
