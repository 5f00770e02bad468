"""`sweep` stops at patched calls, with the error that each would really raise."""

import queue
import socket
import time
from contextlib import suppress

import pytest

from stopcard import Cancelled, DeadlineExceeded, Interrupted, stage, time_limit
from stopcard.patching import patch_blocking
from stopcard.testing import sweep


@pytest.fixture(autouse=True)
def patched(virtual_time):
    with patch_blocking():
        yield


def errors_of_each_call(around, *, expire):
    """For each run, the call that was stopped and the class of its error."""
    errors = []

    def operation(_):
        near, far = socket.socketpair()
        calls = {
            "sleep": lambda: time.sleep(1),
            "send": lambda: far.sendall(b"a"),
            "receive": lambda: near.recv(1),
            "get": lambda: queue.Queue().get(timeout=1),
        }
        with near, far, suppress(DeadlineExceeded), around():
            for name, call in calls.items():
                try:
                    with suppress(queue.Empty):
                        call()
                except BaseException as error:
                    errors.append((name, type(error)))
                    raise

    list(sweep(operation, expire=expire))
    return errors


@pytest.mark.parametrize(
    ("around", "expire", "error"),
    [
        (lambda: time_limit(60), True, Interrupted),
        (lambda: stage("step", limit=60, optional=True), True, Interrupted),
        (lambda: time_limit(60), False, Cancelled),
        (suppress, True, Cancelled),  # without a limit, a source times out
    ],
)
def test_each_call_is_stopped_once_with_its_real_error(around, expire, error):
    expected = [(name, error) for name in ("sleep", "send", "receive", "get")]
    assert errors_of_each_call(around, expire=expire) == expected


@pytest.mark.parametrize(("expire", "totals"), [(True, {100}), (False, {70, 100})])
def test_rollback_in_except_exception_runs_at_a_deadline_and_not_at_a_cancel(expire, totals):
    accounts = {}

    def transfer(_):
        accounts.update(checking=100, savings=0)
        with suppress(DeadlineExceeded), time_limit(60):
            try:
                accounts["checking"] -= 30
                time.sleep(1)
                accounts["savings"] += 30
            except Exception:
                accounts["checking"] += 30
                raise

    assert {sum(accounts.values()) for _ in sweep(transfer, expire=expire)} == totals
