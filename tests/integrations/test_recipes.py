import asyncio
import importlib.util
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from stopcard import (
    CancellationSource,
    DeadlineBudget,
    StopKind,
    check,
    observe,
    observe_async,
)
from tests.integrations.recipes import recipe


@pytest.fixture(params=["caller-requested", "deadline-requested"])
def stop_when(request, clock):
    """Runs `work` in a thread, and stops it in one of the two ways once `blocked` returns."""

    def run(work, blocked):
        caller = CancellationSource()
        budget = DeadlineBudget(5, caller=caller.token)
        with ThreadPoolExecutor(1) as pool, caller:
            report = pool.submit(budget.run, lambda _: work())
            blocked()
            caller.cancel() if request.param == "caller-requested" else clock.advance(5)
            assert report.result().kind == request.param

    return run


class TestPostgres:
    @pytest.fixture
    def address(self):
        return os.environ.get("STOPCARD_TEST_POSTGRES") or pytest.skip("no STOPCARD_TEST_POSTGRES")

    @pytest.fixture
    def postgres(self, address):
        return recipe("PostgreSQL")

    @pytest.fixture
    def connection(self, postgres, address):
        with postgres.psycopg.connect(address, autocommit=True) as connection:
            yield connection

    @pytest.fixture
    def sleeping(self, postgres, address):
        query = "select 1 from pg_stat_activity where pid = %s and wait_event = 'PgSleep'"
        with postgres.psycopg.connect(address, autocommit=True) as monitor:
            yield lambda pid: monitor.execute(query, [pid]).fetchone() is not None

    def test_a_stop_ends_the_statement_and_rolls_back(
        self, postgres, connection, sleeping, stop_when
    ):
        pid = connection.info.backend_pid
        connection.execute("create temporary table notes (id int)")

        def work():
            with connection.transaction():
                postgres.execute(connection, "insert into notes values (%s)", [1])
                postgres.execute(connection, "select pg_sleep(3600)")

        def blocked():
            while not sleeping(pid):
                time.sleep(0.005)

        stop_when(work, blocked)
        assert not sleeping(pid)
        assert postgres.execute(connection, "select count(*) from notes").fetchone() == (0,)

    def test_the_servers_own_timeout_stays_an_error(self, postgres, connection):
        connection.execute("set statement_timeout = 1")
        with pytest.raises(postgres.psycopg.errors.QueryCanceled), DeadlineBudget(3600):
            postgres.execute(connection, "select pg_sleep(3600)")

    @pytest.mark.only("asyncio")
    async def test_an_async_connection_needs_no_recipe(self, postgres, address, sleeping):
        caller = CancellationSource()
        async with await postgres.psycopg.AsyncConnection.connect(address) as connection:
            pid = connection.info.backend_pid
            report = asyncio.create_task(
                observe_async(
                    lambda _: connection.execute("select pg_sleep(3600)"), caller=caller.token
                )
            )
            while not sleeping(pid):
                await asyncio.sleep(0.005)
            caller.cancel()
            assert (await report).kind == "caller-requested"
            assert not sleeping(pid)


class TestSocket:
    @pytest.fixture
    def pair(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with socket.create_connection(listener.getsockname()) as near:
                with listener.accept()[0] as far:
                    yield near, far

    def test_a_stop_ends_a_read_and_the_short_data_is_not_returned(self, pair, stop_when):
        near, far = pair
        results = []

        def work():
            with recipe("A plain socket").interruptible(near), near.makefile("rb") as stream:
                near.sendall(b"?")
                data = stream.read()
            results.append(data)

        far.sendall(b"half")
        stop_when(work, lambda: far.recv(1))
        assert results == []

    def test_a_stop_ends_a_write(self, pair, stop_when):
        near, far = pair

        def work():
            with recipe("A plain socket").interruptible(near):
                while True:
                    near.sendall(bytes(1 << 20))

        stop_when(work, lambda: far.recv(1))

    def test_the_sockets_own_timeout_stays_an_error(self, pair):
        near, _ = pair
        near.settimeout(0.001)
        with pytest.raises(TimeoutError, match=r"^timed out$"), DeadlineBudget(3600):
            with recipe("A plain socket").interruptible(near):
                near.recv(1)


@pytest.mark.skipif(not importlib.util.find_spec("grpc"), reason="grpcio is not installed")
def test_grpc_carries_deadline_and_cancellation_both_ways():
    # In a child, since grpc's threads and fork handlers would disturb the tests that fork.
    child = subprocess.run(
        [sys.executable, "-m", "tests.integrations.recipes_grpc"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout.splitlines() == [
        "a call returns its reply",
        "the time left reaches the handler",
        "a cancel reaches the handler of the second service",
        "an expiry stops both ends",
        "the limit of the server is a status for the client",
    ]


def test_opentelemetry_counts_each_kind_apart(clock):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def run(seconds, cancel):
        caller = CancellationSource()

        def work(_):
            clock.advance(seconds)
            if cancel:
                caller.cancel()

        DeadlineBudget(2, caller=caller.token).run(work)

    with recipe("OpenTelemetry").record_reports(provider.get_meter("test")):
        run(1, cancel=False)
        run(0.5, cancel=False)
        run(1, cancel=True)
        run(3, cancel=True)
        DeadlineBudget(2).run(lambda _: observe(lambda _: (clock.advance(2), check())))
    [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {point.attributes["kind"]: point for point in metric.data.data_points}
    assert {kind: point.count for kind, point in points.items()} == Counter([*StopKind, "success"])
    assert points["success"].sum == 1.5
