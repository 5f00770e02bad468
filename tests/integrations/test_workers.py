"""The recipes of docs/integrations/workers.md, each in a process that gets a real SIGTERM."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from stopcard import DeadlineExceeded
from tests.integrations.servers import answer, eventually, request
from tests.patching.libraries.database_servers import redis_server
from tests.systems import not_on_windows

pytestmark = not_on_windows("SIGTERM that a process can handle")


@contextmanager
def module_running(*arguments, **options):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as process:
        try:
            yield process
        finally:
            process.kill()


RETRIED = ["started", "retried for DeadlineExceeded", "started"]
OUT_OF_TIME = {
    "too_slow": ["started", "failed with DeadlineExceeded"],
    "always_slow": [*RETRIED, "failed with DeadlineExceeded"],
    "slow_at_first": [*RETRIED, "succeeded"],
    "retries_itself": ["started", "retried for TimeoutError", "started", "succeeded"],
}
AT_SHUTDOWN = {
    "endless": ["started", "waiting"],
    "committed": ["started", "waiting", "failed with StoppedAfterCommit"],
}


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_celery_task_is_retried_at_its_budget_and_requeued_at_shutdown(pool, monkeypatch):
    def events(name):
        return store.lrange(name, 0, -1)

    celery = pytest.importorskip("celery")
    redis = pytest.importorskip("redis")
    if pool == "gevent":
        pytest.importorskip("gevent")
    worker = [
        *("celery", "--app", "tests.integrations.recipes_celery", "worker", "--pool", pool),
        *("--concurrency", 3, "--without-mingle", "--without-gossip", "--without-heartbeat"),
    ]
    with redis_server() as port, redis.Redis("127.0.0.1", port, decode_responses=True) as store:
        monkeypatch.setenv("STOPCARD_TEST_BROKER", url := f"redis://127.0.0.1:{port}")
        with celery.Celery(broker=url, backend=url, set_as_current=False) as app:
            for name in AT_SHUTDOWN | OUT_OF_TIME:
                app.send_task(name, task_id=name)
            with module_running(*worker) as process:
                eventually(lambda: all("waiting" in events(name) for name in AT_SHUTDOWN))
                eventually(lambda: all(len(events(k)) >= len(v) for k, v in OUT_OF_TIME.items()))
                process.terminate()
                assert process.wait(60) == 0
            assert isinstance(app.backend.get_task_meta("too_slow")["result"], DeadlineExceeded)
        for name, expected in (OUT_OF_TIME | AT_SHUTDOWN).items():
            assert sorted(events(name)) == sorted(expected), name  # a retry may start at once
        assert [json.loads(each)["headers"]["id"] for each in events("celery")] == ["endless"]


@pytest.mark.parametrize(
    ("grace", "work", "expected"),
    [(3600, 0.05, (200, b'"draining"')), (0.05, 3600, (500, b"Internal Server Error"))],
    ids=["ends within the grace", "outlasts it"],
)
def test_uvicorn_drains_and_then_stops_its_requests(grace, work, expected):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = ["tests.integrations.recipes_uvicorn", listener.fileno(), grace]
        with (
            module_running(
                *program, pass_fds=[listener.fileno()], stdout=subprocess.PIPE
            ) as server,
            request(listener.getsockname()[1], f"/poll?then={work}") as connection,
        ):
            assert server.stdout.readline() == b"started\n"
            server.terminate()
            assert answer(connection) == expected
            assert server.communicate(timeout=60)[0] == b"closed\n"
            assert server.returncode == 0
