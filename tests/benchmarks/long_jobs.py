"""Each loop that a long job runs in one budget, at two sizes, in a thread and in a task."""

import asyncio
import socket
from contextlib import ExitStack

import sqlalchemy

from stopcard import DeadlineBudget, all_of, all_of_async, commit, stage, time_limit
from stopcard.patching import patch_blocking
from tests.benchmarks.scale import measure
from tests.benchmarks.timing import row, show, table
from tests.tasks import drive, in_task

SIZES = 10_000, 100_000


async def commits(rounds, _):
    for _ in rounds:
        with commit("row", grace=5):
            pass


async def stages(rounds, _):
    for _ in rounds:
        with stage("row", limit=60):
            pass


async def groups(rounds, _):
    for _ in rounds:
        await all_of_async({"row": lambda: asyncio.sleep(0)}) if in_task() else all_of({"row": int})


async def transactions(rounds, stack):
    db = stack.enter_context(sqlalchemy.create_engine("sqlite://").connect())
    for _ in rounds:
        with db.begin():
            db.exec_driver_sql("SELECT 1")


async def patched_calls(rounds, stack):
    near, far = map(stack.enter_context, socket.socketpair())
    for _ in rounds:
        with time_limit(60):
            near.send(b"x")
            far.recv(1)


LOOPS = {each.__name__: each for each in (commits, stages, groups, transactions, patched_calls)}


def run(name, place, size):
    async def job():
        with DeadlineBudget(3600) as budget, budget.token.register(print), ExitStack() as stack:
            await LOOPS[name](range(size), stack)

    patch_blocking()
    (asyncio.run if place == "task" else drive)(job())


def main():
    table("Long jobs", "loop", "in a", *(f"time, memory for {size:,}" for size in SIZES))
    for name in LOOPS:
        for place in ("thread", "task"):
            call = f"run({name!r}, {place!r}, {{}})"
            results = (measure("tests.benchmarks.long_jobs", call, size) for size in SIZES)
            cells = (f"{show(time)}, {memory:.1f} MB" for time, memory in results)
            row(name.replace("_", " "), place, *cells)
