"""Stops a library's call once it is stuck, by either kind of stop."""

import threading
from contextlib import contextmanager

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, scope, time_limit
from stopcard.testing import ManualClock

each_stop = pytest.mark.parametrize("by", ["deadline", "cancel"])


@contextmanager
def stopped(when, by="cancel"):
    """Expect the block to be stopped, by another thread, once `when()` has returned.

    A deadline is the expiry of a time limit, so a blocking call raises `Interrupted` for it.
    """
    clock = ManualClock()
    source = CancellationSource(clock=clock)
    limit, expected = (3600, DeadlineExceeded) if by == "deadline" else (None, Cancelled)

    def stop():
        try:
            when()
        finally:
            clock.advance(limit) if limit else source.cancel()

    thread = threading.Thread(target=stop)
    try:
        with pytest.raises(expected), scope(source.token), time_limit(limit):
            thread.start()
            yield
    finally:
        thread.join()
