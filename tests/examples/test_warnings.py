"""What the manual warns of: work that a stop does not reach, or does not refuse."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from stopcard import CancellationSource, Cancelled, check, scope, sleep
from stopcard.patching import patch_blocking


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
