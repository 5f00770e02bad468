"""What the manual warns of, and the remedies that it gives."""

import asyncio
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest

from stopcard import CancellationSource, Cancelled, check, commit, scope, sleep
from stopcard.integrations.signals import on_signal
from stopcard.patching import patch_blocking
from tests.tasks import forever, tick


def test_the_job_of_a_standard_process_pool_runs_on_after_its_wait_has_stopped():
    button, spawn = CancellationSource(), multiprocessing.get_context("spawn")
    with patch_blocking(), ProcessPoolExecutor(1, spawn) as pool:
        with pytest.raises(Cancelled), scope(button.token):
            job = pool.submit(sleep, 0.05)
            button.cancel()
            job.result()
            check()  # if a busy machine has let the job finish first
        assert job.exception() is None


def test_a_scope_lets_a_late_result_through_unless_it_ends_with_a_check():
    def late(last_step):
        button = CancellationSource()
        with scope(button.token):
            button.cancel()
            last_step()
            return "late"

    assert late(lambda: None) == "late"
    with pytest.raises(Cancelled):
        late(check)


def test_on_signal_cuts_neither_a_commit_nor_the_child_that_it_awaits():
    async def charge():
        signal.raise_signal(signal.SIGTERM)
        await tick(20)
        ledger.append("charged")

    async def main():
        with on_signal():
            with commit(grace=60):
                await asyncio.create_task(charge())
                ledger.append("recorded")
            await forever()

    ledger = []
    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert ledger == ["charged", "recorded"]
