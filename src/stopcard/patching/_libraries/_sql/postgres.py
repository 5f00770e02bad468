"""What a stop does to one call on a PostgreSQL connection, whatever the driver."""

from contextlib import suppress
from typing import Any
from weakref import WeakSet

from ..._calls import Calls
from .postgres_drivers import FAILED, Driver
from .postgres_watch import GRACE, Watch, open_watch

# The connections whose transaction a cancelled statement has failed: see `lost`.
_stopped: WeakSet[Any] = WeakSet()


def watch_for(driver: Driver, calls: Calls, *, checks: bool, cancels: bool) -> Watch:
    """The block for a call that is about to begin. Raises `Cancelled` first if it `checks`."""
    grace = GRACE
    if outer := open_watch(driver.connection):
        grace = outer.grace
        if not outer.cancels:
            checks = cancels = False
    if checks:
        calls.check()
    if not cancels and calls.is_cleanup:
        grace = 0  # the one second of a cleanup is grace enough
    return Watch(driver, calls, grace, cancels=cancels)


def note_stop(driver: Driver) -> None:
    if driver.status() == FAILED:
        _stopped.add(driver.connection)


def forget_stop(driver: Driver) -> bool:
    """For the end of a transaction. Return whether a stop has failed it."""
    with suppress(KeyError):
        _stopped.remove(driver.connection)
        return driver.status() == FAILED
    return False
