"""What is special to the clients for httpx and httpx2."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import Context

import anyio
import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, DeadlineExceeded, scope
from stopcard.testing import sweep, sweep_async
from tests.frameworks import ONE_LOOP
from tests.integrations.http_clients import library, moment, no_proxies, serve, server, stopped  # noqa: F401
from tests.integrations.slow_server import PATIENCE, Http2Server, client_context
from tests.patching.libraries.uses import chat, loopback_only, sdk_client

# ruff: noqa: F811


@pytest.fixture(params=["httpx", "httpx2"])
def lib(request):
    return library(request.param)


def options(lib, size=1, **more):
    return {"verify": client_context(), "limits": lib.httpx.Limits(max_connections=size), **more}


def wrapped(lib, inner):
    class Wrapping(lib.httpx.BaseTransport):
        def __init__(self):
            self.inner = inner

        def handle_request(self, request):
            return self.inner.handle_request(request)

        def close(self):
            self.inner.close()

    return Wrapping()


@pytest.mark.parametrize(
    "given",
    [
        lambda lib, transport: {"transport": transport},
        lambda lib, transport: {"mounts": {"http://": transport}},
        lambda lib, transport: {"transport": wrapped(lib, transport)},
    ],
    ids=["transport", "mount", "wrapped"],
)
def test_users_transport_is_stopped_although_it_was_in_use_before(lib, server, given):
    transport = lib.httpx.HTTPTransport(**options(lib))
    lib.httpx.Client(transport=transport).get(server.url + "/ok")
    with lib.Client(timeout=None, **options(lib), **given(lib, transport)) as client:
        with stopped(server.wait_for_stalls):
            client.get(server.url + "/stall")
        server.wait_for_hang_ups()


def test_users_network_backend_still_makes_the_connections(lib, server):
    class Rerouting(lib.httpcore.SyncBackend):
        def connect_tcp(self, host, port, *args, **options):
            return super().connect_tcp(host, server.port, *args, **options)

    transport = lib.httpx.HTTPTransport(**options(lib))
    transport._pool = lib.httpcore.ConnectionPool(network_backend=Rerouting())
    with lib.Client(transport=transport, timeout=None) as client, stopped(server.wait_for_stalls):
        client.get(server.url + "/stall")


def test_transport_without_a_socket_is_not_asked_after_a_stop(lib, clock):
    asked = []
    client = lib.Client(transport=lib.httpx.MockTransport(asked.append))
    with pytest.raises(DeadlineExceeded), DeadlineBudget(3):
        clock.advance(3)
        client.get("http://127.0.0.1")
    assert not asked


def test_stop_ends_the_backoff_between_connect_retries(lib, serve, clock):
    server = serve(tls=True)
    transport = lib.httpx.HTTPTransport(retries=100)  # which does not trust the server
    with lib.Client(transport=transport) as client, stopped(lambda: (moment(), moment())):
        client.get(server.url)


def test_own_pool_timeout_still_applies(lib, server):
    with lib.Client(**options(lib)) as client, client.stream("GET", server.url + "/body"):
        with DeadlineBudget(3600), pytest.raises(lib.httpx.PoolTimeout):
            client.get(server.url + "/ok", timeout=0.01)


def test_waiting_thread_gets_the_slot_that_a_stop_frees(lib, server):
    with lib.Client(**options(lib, timeout=PATIENCE)) as client, ThreadPoolExecutor() as threads:
        waiting = []

        def queue_up():
            server.wait_for_stalls()
            waiting.append(threads.submit(Context().run, client.get, server.url + "/ok"))
            moment()

        with stopped(queue_up):
            client.get(server.url + "/stall")
        assert waiting[0].result().text == "ok"


def test_one_stop_for_many_threads_loses_no_slot(lib, server):
    def fetch(token):
        with pytest.raises(Cancelled), scope(token):
            client.get(server.url + "/stall")

    with (
        lib.Client(**options(lib, 2, timeout=PATIENCE)) as client,
        ThreadPoolExecutor(6) as threads,
    ):
        for _ in range(5):
            source, before = CancellationSource(), server.stalls
            jobs = [threads.submit(fetch, source.token) for _ in range(6)]
            server.wait_for_stalls(before + 2)
            source.cancel()
            for job in jobs:
                job.result()
            server.wait_for_hang_ups()
        with client.stream("GET", server.url + "/body"):
            assert client.get(server.url + "/ok").text == "ok"


async def test_one_stop_for_many_tasks_loses_no_slot(lib, server):
    async def fetch(token):
        with pytest.raises(Cancelled), scope(token):
            await client.get(server.url + "/stall")

    async with lib.AsyncClient(**options(lib, 2, timeout=PATIENCE)) as client:
        for _ in range(3):
            source, before = CancellationSource(), server.stalls
            async with anyio.create_task_group() as tasks:
                for _ in range(6):
                    tasks.start_soon(fetch, source.token)
                await anyio.to_thread.run_sync(server.wait_for_stalls, before + 2)
                source.cancel()
        async with client.stream("GET", server.url + "/body"):
            assert (await client.get(server.url + "/ok")).text == "ok"


@pytest.mark.only("asyncio")
async def test_task_that_did_not_enter_the_block_outlives_its_stop(lib, server):
    source = CancellationSource()
    async with lib.AsyncClient(**options(lib, propagate=True)) as client:
        with pytest.raises(Cancelled), scope(source.token):
            fill = asyncio.create_task(client.get(server.url + "/eof?for=0.02&gap=0.01"))
            source.cancel()
            await asyncio.shield(fill)
        assert (await fill).text.startswith("x")


async def test_frameworks_own_cancellation_is_not_relabelled(lib, server):
    async with lib.AsyncClient(**options(lib)) as client:
        with DeadlineBudget(3600), anyio.move_on_after(0.02) as theirs:
            await client.get(server.url + "/stall")
        assert theirs.cancelled_caught
        assert (await client.get(server.url + "/ok")).text == "ok"


def route(lib, serve, way):
    server = serve(Http2Server) if way == "http2" else serve(tls=way != "plain")
    proxy = serve().url if way == "tunnel" else None
    return server, options(lib, proxy=proxy, http2=way == "http2", timeout=PATIENCE)


@pytest.mark.parametrize("way", ["plain", "tls", "tunnel", "http2"])
def test_stop_at_any_checkpoint_leaves_a_working_pool_and_no_socket(lib, serve, way):
    server, settings = route(lib, serve, way)

    def fetch(token):
        clients.append(lib.Client(**settings))
        return clients[-1].get(server.url + "/ok").text

    clients = []
    for report in sweep(fetch):
        assert report.value in ("ok", None)
        with clients[-1].stream("GET", server.url + "/ok") as response:
            assert response.read() == b"ok"
        clients[-1].close()
        server.wait_for_hang_ups()
    assert report.ok


@pytest.mark.parametrize("way", ["plain", "tls", "tunnel"])
@pytest.mark.only("asyncio-uvloop", "trio")
async def test_stop_at_any_await_leaves_a_working_pool_and_no_socket(lib, serve, way):
    server, settings = route(lib, serve, way)

    async def fetch(token):
        clients.append(lib.AsyncClient(**settings))
        return (await clients[-1].get(server.url + "/ok")).text

    clients = []
    async for report in sweep_async(fetch):
        assert report.value in ("ok", None)
        assert (await clients[-1].get(server.url + "/ok")).text == "ok"
        await clients[-1].aclose()
        await anyio.to_thread.run_sync(server.wait_for_hang_ups)
    assert report.ok


@pytest.mark.parametrize("by", ["deadline", "cancel"])
@pytest.mark.parametrize("reader", ["stopped", "other"])
def test_http2_stop_spares_another_threads_request_whichever_is_reading(lib, serve, reader, by):
    server = serve(Http2Server)
    with (
        lib.Client(**options(lib, http2=True, timeout=None)) as client,
        ThreadPoolExecutor() as pool,
    ):
        other = client.send(client.build_request("GET", server.url + "/body"), stream=True)
        reading = []

        def start_reading():
            reading.append(pool.submit(Context().run, other.read))
            moment()

        def when_both_wait():
            server.wait_for_stalls(2)
            moment()
            if reader == "stopped":
                start_reading()

        if reader == "other":
            start_reading()
        with stopped(when_both_wait, by):
            client.get(server.url + "/stall")
        server.finish()
        assert (reading[0].result(PATIENCE), server.accepted) == (b"ok", 1)
        server.wait_for_hang_ups()


def test_http2_stop_at_any_checkpoint_spares_a_request_beside_it(lib, serve):
    server, others = serve(Http2Server), []

    def fetch(token):
        return client.post(server.url + "/ok", content=b"x").text

    def open_other():
        others.append(client.send(client.build_request("GET", server.url + "/body"), stream=True))

    with lib.Client(**options(lib, http2=True, timeout=PATIENCE)) as client:
        open_other()
        for report in sweep(fetch):
            server.finish()
            assert others[-1].read() == b"ok"
            if not report.ok:
                open_other()
    assert len(others) > 3


def test_http2_read_timeout_in_a_block_is_the_librarys_own(lib, serve):
    server = serve(Http2Server)
    with lib.Client(**options(lib, 2, http2=True)) as client, DeadlineBudget(3600):
        with pytest.raises(lib.httpx.ReadTimeout, match="timed out"):
            client.get(server.url + "/stall", timeout=lib.httpx.Timeout(PATIENCE, read=0.03))
        assert client.get(server.url + "/ok").text == "ok"


def test_stop_ends_a_wait_for_another_threads_handshake_and_spares_that(lib, serve):
    server, in_handshake, go_on = serve(Http2Server), threading.Event(), threading.Event()

    def trace(event, info):
        if event == "connection.start_tls.started":
            in_handshake.set()
            go_on.wait(PATIENCE)

    with lib.Client(**options(lib, 2, http2=True)) as client, ThreadPoolExecutor() as pool:
        first = pool.submit(client.get, server.url + "/ok", extensions={"trace": trace})
        in_handshake.wait(PATIENCE)
        with stopped(moment):
            client.get(server.url + "/ok")
        go_on.set()
        assert (first.result().text, client.get(server.url + "/ok").text) == ("ok", "ok")
    assert server.accepted == 1


def test_http2_connection_is_kept_between_requests(lib, serve):
    server = serve(Http2Server)
    with lib.Client(**options(lib, 2, http2=True)) as client:
        assert [client.get(server.url + "/ok").text for _ in range(3)] == ["ok"] * 3
    assert server.accepted == 1


async def test_http2_stop_spares_the_shared_connection_until_its_last_request_ends(lib, serve):
    server = serve(Http2Server)
    async with lib.AsyncClient(**options(lib, 2, http2=True, timeout=None)) as client:
        async with client.stream("GET", server.url + "/body") as other:
            async with client.stream("GET", server.url + "/finish") as last:
                with stopped(lambda: server.wait_for_stalls(2)):
                    await client.get(server.url + "/stall")
                assert await last.aread() == b"ok"
            assert await other.aread() == b"ok"
        assert server.accepted == 1
        await anyio.to_thread.run_sync(server.wait_for_hang_ups)


@pytest.mark.only("trio")  # test_http_pools.py has the like for asyncio
@pytest.mark.parametrize("lib", ["httpx2"], indirect=True)  # one, since it takes seconds
async def test_http2_stop_at_any_await_spares_a_request_beside_it(lib, serve):
    server = serve(Http2Server)

    async def beside():
        try:
            texts.append((await clients[-1].get(server.url + "/ok")).text)
        finally:
            done.set()

    async def fetch(token):
        clients.append(lib.AsyncClient(**options(lib, 2, http2=True, timeout=PATIENCE)))
        go.set()
        await clients[-1].get(server.url + "/ok")

    async def when_told():
        await go.wait()
        await beside()

    clients, texts = [], []
    async with anyio.create_task_group() as tasks:
        go, done = anyio.Event(), anyio.Event()
        tasks.start_soon(when_told)
        async for report in sweep_async(fetch):
            await done.wait()
            await clients[-1].aclose()
            await anyio.to_thread.run_sync(server.wait_for_hang_ups)
            if not report.ok:
                go, done = anyio.Event(), anyio.Event()
                tasks.start_soon(when_told)
    assert texts == ["ok"] * len(clients)


class Endless:
    def __iter__(self):
        return self

    __aiter__ = __iter__

    def __next__(self):
        return bytes(1 << 16)

    async def __anext__(self):
        return next(self)


def endless_upload(lib, server):
    request = lib.httpx.Request("POST", server.url + "/deaf", content=b"x")
    request.headers["Content-Length"] = str(1 << 40)
    request.stream = type("Upload", (Endless, lib.httpx.ByteStream), {})(b"")
    return request


@pytest.fixture(params=["alone", "shared"])
def shared(request, monkeypatch):
    """Only a write that others depend on waits for cleanup's second."""
    seconds = 0.05 if request.param == "shared" else 3600
    monkeypatch.setattr("stopcard.patching._cleanup.CLEANUP_SECONDS", seconds)
    return request.param == "shared"


def test_stop_ends_a_blocked_http2_write(lib, serve, shared):
    server = serve(Http2Server)
    with lib.Client(**options(lib, 2, http2=True, timeout=None)) as client:
        with client.stream("GET", server.url + "/body") if shared else nullcontext():
            with stopped(lambda: (server.wait_for_stalls(1 + shared), moment()), "deadline"):
                client.send(endless_upload(lib, server))
        assert client.get(server.url + "/ok").text == "ok"


@pytest.mark.only(ONE_LOOP, "trio")
async def test_stop_ends_a_blocked_async_http2_write(lib, serve, shared):
    server = serve(Http2Server)
    async with lib.AsyncClient(**options(lib, 2, http2=True, timeout=None)) as client:
        async with client.stream("GET", server.url + "/body") if shared else nullcontext():
            with stopped(lambda: (server.wait_for_stalls(1 + shared), moment())):
                await client.send(endless_upload(lib, server))
        assert (await client.get(server.url + "/ok")).text == "ok"


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("path", ["/stall", "/answer"])
def test_sdk_takes_the_httpx2_client_and_is_stopped(server, name, path):
    client = library("httpx2").Client(propagate=True)
    with loopback_only(), sdk_client(name, server.url + path, client) as sdk:
        with stopped(server.wait_for_stalls, "deadline"):
            list(chat(sdk, stream=True))
        server.wait_for_hang_ups()
    assert ["x-request-timeout" in headers for _, headers in server.requests] == [True]


async def test_async_sdk_takes_the_httpx2_client_and_is_stopped(server):
    sdk_class, client = (
        pytest.importorskip("anthropic").AsyncAnthropic,
        library("httpx2").AsyncClient,
    )
    with loopback_only():
        async with sdk_class(
            base_url=server.url + "/stall", api_key="dummy", http_client=client()
        ) as sdk:
            with stopped(server.wait_for_stalls):
                await chat(sdk)


def test_redirect_followed_by_hand_does_not_tell_another_origin(lib, serve):
    first, other = serve(), serve()
    with lib.Client(**options(lib, propagate=True)) as client, DeadlineBudget(3600):
        client.send(client.get(f"{first.url}/redirect?to={other.url}/ok").next_request)
    assert "x-request-timeout" in first.requests[0][1]
    assert "x-request-timeout" not in other.requests[0][1]


def test_resent_request_carries_no_stale_time(lib, server):
    with lib.Client(**options(lib, propagate=True)) as client:
        with DeadlineBudget(3600):
            response = client.get(server.url + "/ok")
        client.send(response.request)
    assert ["x-request-timeout" in headers for _, headers in server.requests] == [True, False]
