"""When HTTP requests and retry loops really end, and what the integrations add to a call."""

import asyncio
import time
from contextlib import contextmanager
from functools import partial

import httpx
import requests
import tenacity

from stopcard import DeadlineBudget
from stopcard.integrations.httpx import AsyncClient, Client
from stopcard.integrations.requests import Session
from stopcard.integrations.tenacity import retrying
from tests.integrations.slow_server import SlowServer

DRIP = "/eof?for=6"


def _session(kind):
    session = kind()
    session.trust_env = False
    return session


def _client(kind):
    return kind(trust_env=False)


def _timed(work, server=None):
    """Run `work`, and wait until the server has seen its connections end."""
    start = time.perf_counter()
    try:
        response = work()
        note = f"{response.status_code} OK"
    except Exception as error:
        note = type(error).__name__
    if server is not None:
        server.wait_for_hang_ups()
    return time.perf_counter() - start, note


def _within(limit, work):
    with DeadlineBudget(limit):
        return work()


def _drip(build, kind, call):
    """`call(get)` against a dripping body."""
    with SlowServer() as server, build(kind) as client:
        return _timed(lambda: call(partial(client.get, server.url + DRIP, timeout=1)), server)


def _async_drip(kind, limit):
    async def get():
        if limit is None:
            return await client.get(server.url + DRIP, timeout=1)
        with DeadlineBudget(limit):
            return await client.get(server.url + DRIP, timeout=1)

    with SlowServer() as server, asyncio.Runner() as runner:
        client = _client(kind)
        try:
            runner.run(client.get(server.url + "/ok"))  # httpx imports anyio's backend on first use
            return _timed(lambda: runner.run(get()), server)
        finally:
            runner.run(client.aclose())


def _stalls(kind, call):
    """`call(get)` against a server that never answers, so that each attempt takes 0.9 s."""
    with SlowServer() as server, _session(kind) as session:
        return _timed(
            lambda: call(partial(session.get, server.url + "/stall", timeout=0.9)), server
        )


def _once(get):
    return get()


def _tenacity(get):
    stop = tenacity.stop_before_delay(2)
    return tenacity.Retrying(stop=stop, wait=tenacity.wait_fixed(0.05), reraise=True)(get)


def _stopcard(get):
    with DeadlineBudget(2):
        return retrying(wait=tenacity.wait_fixed(0.05))(get)


ROWS = [
    (
        "requests, a body that drips",
        1,
        partial(_drip, _session, requests.Session, _once),
        partial(_drip, _session, Session, partial(_within, 1)),
    ),
    (
        "httpx, a body that drips",
        1,
        partial(_drip, _client, httpx.Client, _once),
        partial(_drip, _client, Client, partial(_within, 1)),
    ),
    (
        "async httpx, a body that drips",
        1,
        partial(_async_drip, httpx.AsyncClient, None),
        partial(_async_drip, AsyncClient, 1),
    ),
    (
        "tenacity, attempts that time out after 0.9 s",
        2,
        partial(_stalls, requests.Session, _tenacity),
        partial(_stalls, Session, _stopcard),
    ),
    (
        "tenacity, a body that drips",
        2,
        partial(_drip, _session, requests.Session, _tenacity),
        partial(_drip, _session, Session, _stopcard),
    ),
]


@contextmanager
def _gets(build, *kinds):
    with SlowServer() as server, build(kinds[0]) as bare, build(kinds[1]) as wrapped:
        yield partial(bare.get, server.url + "/ok"), partial(wrapped.get, server.url + "/ok")


@contextmanager
def _async_gets():
    loop = asyncio.new_event_loop()  # unlike a `Runner`'s, its tasks get the caller's context
    clients = _client(httpx.AsyncClient), _client(AsyncClient)

    def get(client):
        return loop.run_until_complete(client.get(server.url + "/ok"))

    with SlowServer() as server:
        try:
            yield tuple(partial(get, client) for client in clients)
        finally:
            for client in clients:
                loop.run_until_complete(client.aclose())
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()


@contextmanager
def _retries():
    yield partial(tenacity.Retrying(), int), partial(retrying(), int)


OVERHEADS = [
    ("requests GET on a kept connection", partial(_gets, _session, requests.Session, Session)),
    ("httpx GET on a kept connection", partial(_gets, _client, httpx.Client, Client)),
    ("async httpx GET on a kept connection", _async_gets),
    ("tenacity call that succeeds", _retries),
]
