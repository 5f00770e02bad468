"""`as_cancellation`: the policy for an API that knows nothing of tokens."""

import socket
import threading

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    as_cancellation,
    observe,
    scope,
)
from tests.tasks import PATIENCE, requested


@pytest.mark.parametrize("which", [0, 1], ids=["current", "explicit"])
def test_listed_error_under_a_request_becomes_cancelled(which):
    sources, error = (CancellationSource(), CancellationSource()), ConnectionResetError()
    with pytest.raises(Cancelled) as stop, scope(sources[0].token):
        with as_cancellation(KeyError, OSError, token=sources[1].token):
            sources[which].cancel()
            raise error
    assert stop.value.came_through(sources[which].token)
    assert stop.value.__cause__ is error


@pytest.mark.parametrize(("error", "cancel"), [(OSError, False), (KeyError, True)])
@pytest.mark.parametrize("abort", [None, lambda: None], ids=["plain", "abort"])
def test_any_other_error_is_unchanged(error, cancel, abort):
    source = CancellationSource()
    with pytest.raises(error), as_cancellation(OSError, abort=abort, token=source.token):
        if cancel:
            source.cancel()
        raise error


def test_entry_checks_and_does_not_abort():
    with pytest.raises(Cancelled), as_cancellation(abort=pytest.fail, token=requested()):
        pytest.fail("entered")


def test_normal_exit_raises_only_if_abort_ran():
    source, aborts = CancellationSource(), []
    with as_cancellation(OSError, token=source.token):
        source.cancel()
    source = CancellationSource()
    with as_cancellation(abort=lambda: aborts.append("after the block"), token=source.token):
        pass
    with pytest.raises(Cancelled):
        with as_cancellation(abort=lambda: aborts.append("ran"), token=source.token):
            source.cancel()
    assert aborts == ["ran"]


def test_exit_waits_for_an_abort_that_is_running():
    source, order, started = CancellationSource(), [], threading.Event()

    def abort():
        started.set()
        threading.Event().wait(0.01)
        order.append("aborted")

    thread = threading.Thread(target=source.cancel)
    with pytest.raises(Cancelled), as_cancellation(abort=abort, token=source.token):
        thread.start()
        started.wait()
    order.append("left")
    thread.join()
    assert order == ["aborted", "left"]


def test_socket_timeout_from_as_timeout_is_the_budgets_stop():
    def read(budget):
        with as_cancellation(TimeoutError):
            near.settimeout(budget.token.as_timeout())
            return near.recv(1)

    near, far = socket.socketpair()
    with near, far:
        assert DeadlineBudget(0.003).run(read).kind == "deadline-requested"


def test_read_that_abort_cut_short_is_not_a_result():
    results = []

    def read(token):
        with as_cancellation(OSError, abort=lambda: near.shutdown(socket.SHUT_RDWR)):
            data = near.recv(1)
        results.append(data)

    near, far = socket.socketpair()
    with near, far:
        near.settimeout(PATIENCE)
        assert not observe(read, deadline=CancellationSource(timeout=0.003).token)
    assert results == []


def test_block_cannot_be_entered_while_it_is_open():
    block = as_cancellation(abort=lambda: None, token=CancellationSource().token)
    with block, pytest.raises(RuntimeError), block:
        pytest.fail("entered")
