"""Each cell of the tutorial's table of what the code inside a block sees."""

import asyncio
import re
import time
from contextlib import ExitStack
from pathlib import Path
from threading import Timer

import pytest

from stopcard import CancellationSource, DeadlineBudget, check, current_token
from stopcard.patching import patch_blocking

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")


async def a_blocking_call():
    time.sleep(60)


async def an_await():
    await asyncio.sleep(60)


async def a_check():
    current_token().wait()
    check()


PLACES = {"a blocking call": a_blocking_call, "an await": an_await, "`check()`": a_check}


@pytest.mark.parametrize("stop", ["deadline", "cancel"])
@pytest.mark.parametrize("place", PLACES)
def test_the_code_inside_sees_what_the_table_says(virtual_time, place, stop):
    row = re.search(rf"^\| {re.escape(place)} \| (.*) \|$", TUTORIAL, re.MULTILINE)[1]
    at_a_deadline, on_a_cancel, handler_runs, cleanup_runs = row.replace("`", "").split(" | ")
    raised, ran = [], set()

    async def work(_):
        with ExitStack() as stack:
            stack.push(lambda kind, *_: raised.append(kind.__name__))
            stack.callback(ran.add, "with")
            try:
                await PLACES[place]()
            except Exception:
                ran.add("except")
                raise
            finally:
                ran.add("finally")

    button = CancellationSource()
    with patch_blocking():
        if stop == "cancel":
            Timer(1, button.cancel).start()
        report = asyncio.run(DeadlineBudget(2, caller=button.token).run_async(work))
    assert report.kind == ("deadline-requested" if stop == "deadline" else "caller-requested")
    assert raised == [at_a_deadline if stop == "deadline" else on_a_cancel]
    runs = {"always": True, "at a deadline": stop == "deadline", "never": False}
    assert ("except" in ran) is runs[handler_runs]
    assert ("finally" in ran) is ("with" in ran) is runs[cleanup_runs]
