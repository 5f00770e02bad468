"""The repairs that `patch_blocking` makes to urllib3 and httpcore, with their stock clients."""

import asyncio
import urllib.request
from contextlib import aclosing, closing

import pytest
import requests

from stopcard import CancellationSource, Cancelled, DeadlineBudget, scope
from stopcard.integrations.requests import Session
from stopcard.testing import sweep, sweep_async
from tests.frameworks import ONE_LOOP
from tests.integrations.http_clients import library, moment, serve, server, stopped  # noqa: F401
from tests.integrations.slow_server import PATIENCE, Http2Server, client_context
from tests.patching.libraries.soak import count_slots
from tests.patching.libraries.uses import POOL, httpx_client
from tests.programs import run_program

# ruff: noqa: F811

both = pytest.mark.parametrize("name", ["httpx", "httpx2"])


@pytest.mark.parametrize("name", ["requests", "httpx", "httpx2", "redis", "pymongo"])
def test_one_stop_for_holders_and_waiters_leaves_the_pool_its_size(use):
    assert [count_slots(use) for _ in range(3)] == [POOL] * 3


@pytest.mark.parametrize("kind", [requests.Session, Session])
def test_stopped_wait_for_urllib3s_pool_adds_no_slot(server, kind):
    with kind() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True))
        with session.get(server.url + "/body", stream=True):
            for _ in range(2):  # the second would get through if the first had added a slot
                with stopped(moment):
                    session.get(server.url + "/ok")
        assert session.get(server.url + "/ok").text == "ok"


@pytest.mark.parametrize("path", ["/body", "/eof", "/events"])
def test_body_that_was_cut_short_is_never_whole_in_requests(server, path):
    with requests.get(f"{server.url}{path}?gap=60", stream=True) as response:
        with stopped(moment):
            assert response.content
        with pytest.raises(requests.exceptions.ChunkedEncodingError, match="cut short"):
            assert response.content


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_body_that_was_cut_short_is_never_whole_in_urllib(serve, tls):
    with urllib.request.urlopen(
        serve(tls=tls).url + "/eof?gap=60", context=client_context()
    ) as body:
        with stopped(moment):
            body.read()
        with pytest.raises(ConnectionError):
            body.read()


@both
@pytest.mark.parametrize("path", ["/stall", "/body"])
def test_http2_connection_that_a_stop_broke_is_not_used_again(serve, name, path):
    server = serve(Http2Server)
    with httpx_client(name, http2=True) as client:
        with stopped(lambda: (server.wait_for_stalls(), moment())):
            client.get(server.url + path)
        assert client.get(server.url + "/ok").text == "ok"


@both
@pytest.mark.parametrize("way", ["tls", "tunnel", "http2"])
def test_stop_at_any_checkpoint_leaves_httpcore_no_busy_slot(serve, name, way):
    server = serve(Http2Server) if way == "http2" else serve(tls=True)
    proxy = serve().url if way == "tunnel" else None

    def fetch(token):
        clients.append(httpx_client(name, proxy=proxy, http2=way == "http2"))
        clients[-1].get(server.url + "/ok")

    clients, stops = [], 0
    for report in sweep(fetch):
        stops += not report.ok
        with closing(clients[-1]) as client:
            pool = client._transport_for_url(library(name).httpx.URL(server.url))._pool
            assert all(each.is_idle() for each in pool.connections)
            assert client.get(server.url + "/ok").text == "ok"
        server.wait_for_hang_ups()
    assert stops > 3


def test_answer_to_another_threads_request_is_not_taken_for_a_hang_up(server, monkeypatch):
    def overtaken(sock):
        monkeypatch.undo()
        others.append(client.send(client.build_request("GET", server.url + "/body"), stream=True))
        return True

    others = []
    with httpx_client("httpx") as client:
        client.get(server.url + "/ok")
        (connection,) = client._transport._pool.connections
        monkeypatch.setattr("httpcore._backends.sync.is_socket_readable", overtaken)
        assert not connection.has_expired()
        others[0].close()


@both
@pytest.mark.only(ONE_LOOP)
@pytest.mark.parametrize("way", ["tls", "http2"])
async def test_stop_at_any_turn_of_the_loop_ends_a_stock_async_request_alone(serve, name, way):
    async def cancel_after(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        source.cancel()

    server, turns = serve(Http2Server) if way == "http2" else serve(tls=True), 0
    while not server.stalls:
        source, turns = CancellationSource(), turns + 1 + turns // 25
        options = {"verify": client_context(), "http2": way == "http2", "timeout": PATIENCE}
        async with library(name).httpx.AsyncClient(**options) as client:
            other = asyncio.create_task(client.get(server.url + "/ok"))
            canceller = asyncio.create_task(cancel_after(turns))
            with pytest.raises(Cancelled), scope(source.token):
                await client.get(server.url + "/stall")
            assert (await other).text == "ok"
            await canceller
            assert all(each.is_idle() for each in client._transport._pool.connections)
        await asyncio.to_thread(server.wait_for_hang_ups)


@both
@pytest.mark.only(ONE_LOOP)
async def test_stop_at_any_await_leaves_a_stock_async_client_no_busy_slot(server, name):
    async def fetch(token):
        clients.append(library(name).httpx.AsyncClient(verify=client_context()))
        await clients[-1].get(server.url + "/ok")

    clients, stops = [], 0
    async for report in sweep_async(fetch):
        stops += not report.ok
        async with aclosing(clients[-1]) as client:
            assert all(each.is_idle() for each in client._transport._pool.connections)
            assert (await client.get(server.url + "/ok")).text == "ok"
    assert stops > 3


@both
def test_stock_http2_client_shares_one_connection_and_a_stop_spares_the_rest(serve, name):
    server = serve(Http2Server)
    with httpx_client(name, http2=True) as client, DeadlineBudget(3600):
        with client.stream("GET", server.url + "/body") as other:
            with stopped(lambda: server.wait_for_stalls(2)):
                client.get(server.url + "/stall")
            server.finish()
            assert (other.read(), server.accepted) == (b"ok", 1)


@both
def test_http2_request_that_begins_after_a_stop_does_not_touch_the_connection(serve, name):
    server, source = serve(Http2Server), CancellationSource()
    with httpx_client(name, http2=True) as client:
        client.get(server.url + "/ok")
        with pytest.raises(Cancelled), scope(source.token):
            source.cancel()
            client.get(server.url + "/stall")
        client.get(server.url + "/ok")
    assert (server.stalls, server.accepted) == (0, 1)


def test_httpcore_that_is_too_old_gets_one_warning_and_keeps_its_pool(server):
    printed = run_program(f"""
        import logging, sys, httpcore, httpx
        from stopcard import time_limit
        from stopcard.patching import patch_blocking

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        httpcore.__version__, before = "1.0.2", dict(vars(httpcore.ConnectionPool))
        with patch_blocking(), httpx.Client(trust_env=False) as client, time_limit(60):
            print([client.get("{server.url}/ok").text for _ in range(2)])
            print(vars(httpcore.ConnectionPool) == before)
    """)
    warning, *rest = printed.splitlines()
    assert warning.startswith("httpcore 1.0.2 is older than 1.0.3, so a stop may lose")
    assert (rest, server.accepted) == (["['ok', 'ok']", "True"], 1)
