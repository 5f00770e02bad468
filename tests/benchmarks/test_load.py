"""A small form of the load run. It asks nothing of speed."""

import pytest

from tests.benchmarks import load
from tests.postgres import dsn
from tests.systems import not_on_windows

CHOSEN = [
    ("FastAPI", "async def, BaseHTTPMiddleware", "uvicorn"),
    ("Django", "wrapped", "uvicorn"),
    ("Django", "wrapped", "gunicorn gevent"),
]


@not_on_windows("way to hand a server a listening descriptor")
@pytest.mark.parametrize("setup", CHOSEN, ids="-".join)
def test_each_request_gets_its_answer_and_the_database_is_left_whole(setup):
    dsn()
    site, _, server = setup
    # The sites need SQLAlchemy's psycopg dialect, or Django's pool.
    pytest.importorskip(*(("sqlalchemy", "2") if site == "FastAPI" else ("django", "5.1")))
    needs = ["greenlet"] if site == "FastAPI" else ["psycopg_pool"]
    for name in needs + [word for word in server.split() if word in ("gunicorn", "gevent")]:
        pytest.importorskip(name)
    outcome = load.run(load.Setup(*setup), 40)
    assert outcome.lateness
    assert (outcome.wrong, outcome.errors, outcome.running) == (0, [], 0)
    assert outcome.connections == load.CONNECTIONS
