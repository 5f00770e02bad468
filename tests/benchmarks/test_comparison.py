"""Each cell of the README's table of other libraries. It needs the `bench` extra."""

import asyncio
import contextlib
import re
import sys
import time
from pathlib import Path

import anyio
import pytest

import stopcard

cancelscope = pytest.importorskip("cancelscope")
cantok = pytest.importorskip("cantok")


@contextlib.contextmanager
def in_stopcard(seconds):
    with stopcard.stage("limit", limit=seconds) as token:
        yield stopcard.check, lambda: token.remaining


@contextlib.contextmanager
def in_asyncio(seconds):
    timeout = asyncio.timeout(seconds)
    finish(timeout.__aenter__())
    try:
        yield None, lambda: timeout.when() - time.monotonic()
    finally:
        finish(timeout.__aexit__(*sys.exc_info()))


@contextlib.contextmanager
def in_anyio(seconds):
    with anyio.fail_after(seconds):
        yield (
            lambda: finish(anyio.lowlevel.checkpoint_if_cancelled()),
            lambda: anyio.current_effective_deadline() - time.monotonic(),
        )


@contextlib.contextmanager
def in_cancelscope(seconds):
    with cancelscope.fail_after(seconds) as scope:
        yield cancelscope.checkpoint, scope.remaining


@contextlib.contextmanager
def in_cantok(seconds):
    yield cantok.TimeoutToken(seconds).check, lambda: float("inf")  # it has no such method


def finish(coroutine):
    with contextlib.suppress(StopIteration):
        coroutine.send(None)


def with_no_loop(limit):
    with contextlib.suppress(RuntimeError), limit(60):
        return True


async def interrupts(limit):
    with contextlib.suppress(TimeoutError), limit(0.05):
        await asyncio.sleep(0.5)
        return False
    return True


async def interrupts_again(limit):
    cleaned = []
    with contextlib.suppress(TimeoutError), limit(0.05):
        try:
            await asyncio.sleep(0.5)
        finally:
            cleaned.append(await asyncio.sleep(0.05))
    return not cleaned


async def sees_a_deadline(limit):
    interval, seen = sys.getswitchinterval(), False
    sys.setswitchinterval(60)  # so that no timer thread gets a turn
    try:
        with contextlib.suppress(TimeoutError), limit(0.05) as (check, _):
            if check is None:
                return "no check"
            end = time.monotonic() + 0.1
            while time.monotonic() < end:
                pass
            try:
                check()
            except (stopcard.Cancelled, cancelscope.Cancelled, cantok.CancellationError):
                seen = True
    finally:
        sys.setswitchinterval(interval)
    return seen


async def knows_outer_limits(limit):
    with limit(60), limit(600) as (_, remaining):
        return remaining() <= 60


ROWS = [with_no_loop, interrupts, interrupts_again, sees_a_deadline, knows_outer_limits]


@pytest.mark.parametrize("number", range(len(ROWS)))
def test_the_readme_says_what_each_library_does(number):
    table = (Path(__file__).parents[2] / "README.md").read_text().split("| | stopcard |")[1]
    claimed = re.findall(r"(?<=\| )(yes|no|no check)(?= \|)", table.splitlines()[2 + number])
    found = []
    for limit in (in_stopcard, in_asyncio, in_anyio, in_cancelscope, in_cantok):
        answer = ROWS[number](limit)
        answer = asyncio.run(answer) if asyncio.iscoroutine(answer) else answer
        found.append(answer if isinstance(answer, str) else "yes" if answer else "no")
    assert found == claimed
