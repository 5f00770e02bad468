"""One face for the HTTP clients, and fixtures, so that a behaviour is tested once for all."""

import functools
import importlib
import os
import ssl
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import pytest
import requests

from stopcard import CancellationSource, Cancelled, scope
from stopcard.integrations.requests import Session
from stopcard.testing import ManualClock
from tests.frameworks import FRAMEWORKS
from tests.integrations.slow_server import SlowServer, authority, client_context


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def library(name):
    """The modules of "httpx" or "httpx2", and stopcard's clients for it."""
    httpx = pytest.importorskip(name)
    ours = importlib.import_module(f"stopcard.integrations.{name}")
    httpcore = importlib.import_module(name.replace("httpx", "httpcore"))
    return SimpleNamespace(
        httpx=httpx, httpcore=httpcore, Client=ours.Client, AsyncClient=ours.AsyncClient
    )


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda kind=SlowServer, **options: stack.enter_context(kind(**options))


@pytest.fixture
def server(serve):
    return serve()


def moment():
    """For a wait that no server can see. A stop that comes too early must work as well."""
    threading.Event().wait(0.03)


@contextmanager
def stopped(when, by="cancel"):
    """Expect the block to be stopped, by another thread, once `when()` has returned."""
    clock = ManualClock()
    source = CancellationSource(timeout=3600 if by == "deadline" else None, clock=clock)

    def stop():
        try:
            when()
        finally:
            clock.advance(3600) if by == "deadline" else source.cancel()

    thread = threading.Thread(target=stop)
    try:
        with pytest.raises(Cancelled) as caught, scope(source.token):
            thread.start()
            yield
    finally:
        thread.join()
    assert caught.value.came_through(source.token)


class _Requests:
    timeout_error, connect_error = requests.Timeout, requests.ConnectionError
    cut_error = requests.exceptions.ChunkedEncodingError

    def __init__(self, stack, proxy=None, size=10, trust=True, **options):
        self.raw = stack.enter_context(Session(pool_maxsize=size, pool_block=True, **options))
        if trust:
            self.raw.verify = stack.enter_context(authority().cert_pem.tempfile())
        self.raw.trust_env = proxy == "environment"
        self.raw.proxies = {} if self.raw.trust_env else {"all": proxy}

    async def fetch(self, url, body=None, **options):
        return self.raw.request("POST" if body else "GET", url, data=body, **options)

    @asynccontextmanager
    async def stream(self, url):
        with self.raw.get(url, stream=True) as response:
            yield response

    async def read(self, response, each=lambda chunk: None):
        for chunk in response.iter_content(None):
            each(chunk)

    async def close(self):
        self.raw.close()


class _Httpx:
    kind = "Client"

    def __init__(self, name, stack, proxy=None, size=10, trust=True, **options):
        httpx = library(name).httpx
        self.timeout_error, self.connect_error = httpx.TimeoutException, httpx.ConnectError
        self.cut_error = httpx.StreamError
        from_environment = proxy == "environment"
        if proxy and proxy.startswith("https"):
            proxy = httpx.Proxy(proxy, ssl_context=client_context())
        self.raw = getattr(library(name), self.kind)(
            verify=client_context() if trust else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            proxy=None if from_environment else proxy,
            trust_env=from_environment,
            limits=httpx.Limits(max_connections=size),
            follow_redirects=True,
            timeout=None,
            **options,
        )

    async def fetch(self, url, body=None, **options):
        return self.raw.request("POST" if body else "GET", url, content=body, **options)

    @asynccontextmanager
    async def stream(self, url):
        with self.raw.stream("GET", url) as response:
            yield response

    async def read(self, response, each=lambda chunk: None):
        for chunk in response.iter_bytes():
            each(chunk)

    async def close(self):
        self.raw.close()


class _AsyncHttpx(_Httpx):
    kind = "AsyncClient"

    async def fetch(self, url, body=None, **options):
        return await self.raw.request("POST" if body else "GET", url, content=body, **options)

    def stream(self, url):
        return self.raw.stream("GET", url)

    async def read(self, response, each=lambda chunk: None):
        async for chunk in response.aiter_bytes():
            each(chunk)

    async def close(self):
        await self.raw.aclose()


BLOCKING_CLIENTS = ["requests", "httpx", "httpx2"]
CLIENTS = [*BLOCKING_CLIENTS, "httpx-asyncio", "httpx-trio", "httpx2-asyncio"]


def _run_plainly(main):
    with pytest.raises(StopIteration):
        main().send(None)


def on_each_client(test, clients=CLIENTS):
    """Run an `async def test(connect, ...)` on every client. `connect(**options)` builds one."""

    @pytest.mark.parametrize("connect", clients)
    @functools.wraps(test)
    def run(connect, **fixtures):
        name, _, framework = connect.partition("-")
        kind = functools.partial(_AsyncHttpx if framework else _Httpx, name)
        if name == "requests":
            kind = _Requests
        clients = []

        def build(**options):
            clients.append(kind(stack, **options))
            return clients[-1]

        async def main():
            try:
                await test(connect=build, **fixtures)
            finally:
                for client in clients:
                    await client.close()

        with ExitStack() as stack:
            FRAMEWORKS.get(framework, _run_plainly)(main)

    return run


on_each_blocking_client = functools.partial(on_each_client, clients=BLOCKING_CLIENTS)
