"""Cleanup on the very connection that a stop broke will fail, and counts as that stop."""

import socket
from contextlib import contextmanager

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    check,
    scope,
    stage,
    time_limit,
)
from stopcard.patching import patch_blocking
from tests.tasks import PATIENCE, leaves, outcomes


class DriverError(Exception):
    pass


@pytest.fixture
def connection():
    """To a server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server, patch_blocking():
        with socket.create_connection(server.getsockname(), PATIENCE) as client:
            yield client


TRANSACTION = """
@contextmanager
def transaction(connection):
    try:
        yield
    finally:
        try:
            connection.sendall(b"ROLLBACK")
        except OSError:
            raise DriverError("cannot roll back") from None
"""


def transaction_in(filename):
    names = {"contextmanager": contextmanager, "DriverError": DriverError}
    exec(compile(TRANSACTION, filename, "exec"), names)
    return names["transaction"]


transaction = transaction_in("/site-packages/driver.py")


def late_query(connection, clock):
    with transaction(connection):
        clock.advance(1)
        connection.recv(1)


@pytest.mark.parametrize(
    "block", [time_limit, DeadlineBudget, lambda limit: stage("step", limit=limit)]
)
def test_the_owner_takes_it_for_its_stop_and_logs_it_once(connection, clock, caplog, block):
    with pytest.raises(DeadlineExceeded), block(1), time_limit(9), stage("inner"):
        late_query(connection, clock)
    [record] = caplog.records
    assert "cannot roll back" in record.getMessage()


def test_the_report_is_that_of_a_stop_in_the_query(connection, clock):
    report = DeadlineBudget(1).run(stage("query")(lambda _: late_query(connection, clock)))
    assert (report.kind, outcomes(report)) == ("deadline-requested", [("query", "stopped")])
    assert report.timeline().endswith(" in late_query")


def test_a_scope_lets_the_stop_out_in_its_place(connection, clock):
    with pytest.raises(Cancelled), scope(CancellationSource(timeout=1).token):
        late_query(connection, clock)


@pytest.mark.parametrize(
    "block", [time_limit, lambda s: scope(CancellationSource(timeout=s).token)]
)
def test_an_error_that_the_programs_own_cleanup_raises_stays_an_error(connection, clock, block):
    with pytest.raises(DriverError), block(1), transaction_in("/app/orders.py")(connection):
        clock.advance(1)
        connection.recv(1)


def test_in_a_group_only_the_other_errors_remain(connection, clock):
    with pytest.raises(ExceptionGroup) as caught, time_limit(1):
        with pytest.raises(DriverError) as cleanup:
            late_query(connection, clock)
        raise ExceptionGroup("jobs", [cleanup.value, KeyError()])
    assert [type(each) for each in leaves(caught.value)] == [KeyError]


def test_after_a_stop_that_broke_nothing_an_error_stays_an_error(connection, clock, caplog):
    with pytest.raises(DriverError), time_limit(1), transaction(connection):
        connection.shutdown(socket.SHUT_RDWR)
        clock.advance(1)
        check()
    assert not caplog.records


def test_so_does_one_that_comes_after_the_stop_was_handled(connection, clock):
    with pytest.raises(DriverError), time_limit(60):
        try:
            with time_limit(1):
                late_query(connection, clock)
        except DeadlineExceeded:
            clock.advance(60)
            raise DriverError("no fallback") from None


def test_ctrl_c_in_such_a_cleanup_is_not_taken_for_the_stop(connection, clock):
    with pytest.raises(KeyboardInterrupt), time_limit(1):
        try:
            late_query(connection, clock)
        finally:
            raise KeyboardInterrupt
