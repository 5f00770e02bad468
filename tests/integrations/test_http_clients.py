"""What `Session`, `Client` and `AsyncClient` all do."""

import functools
import pkgutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import urllib3

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    scope,
)
from stopcard.integrations._web.headers import read_timeout
from stopcard.integrations.requests import Session
from tests.integrations.http_clients import (  # noqa: F401
    library,
    moment,
    no_proxies,
    on_each_blocking_client,
    on_each_client,
    serve,
    server,
    stopped,
)
from tests.integrations.slow_server import PATIENCE, full_backlog, slow_resolver

# ruff: noqa: F811

both_ways = pytest.mark.parametrize("by", ["deadline", "cancel"])


def sent_limits(server):
    limits = [read_timeout(headers.items()) for _, headers in server.requests]
    return [None if limit == float("inf") else limit for limit in limits]


@on_each_client
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("path", ["/stall", "/headers", "/body", "/eof", "/events", "/redirects"])
async def test_stop_ends_a_slow_response_and_closes_its_connection(connect, serve, path, tls):
    server, client = serve(tls=tls), connect()
    with stopped(server.wait_for_stalls, "deadline"):
        await client.fetch(server.url + path)
    server.wait_for_hang_ups()


@on_each_client
async def test_budget_on_the_system_clock_limits_a_dripping_body(connect, server):
    client = connect()
    with pytest.raises(DeadlineExceeded), DeadlineBudget(0.05):
        await client.fetch(server.url + "/body?gap=0.01", timeout=30)


@on_each_blocking_client
@pytest.mark.parametrize("path", ["/stall", "/eof"])
async def test_deadline_is_an_ordinary_error_and_a_cancel_is_not(connect, server, clock, path):
    async def fetch():
        try:
            await client.fetch(server.url + path)
        except Exception as error:
            caught.append(type(error))
            raise

    client, caught = connect(size=1), []
    with stopped(server.wait_for_stalls):
        await fetch()
    with ThreadPoolExecutor() as pool, pytest.raises(DeadlineExceeded), DeadlineBudget(5):
        pool.submit(lambda: (server.wait_for_stalls(2), clock.advance(5)))
        await fetch()
    assert (caught, len(server.requests)) == ([Interrupted], 2)
    assert (await client.fetch(server.url + "/ok")).text == "ok"


@on_each_blocking_client
async def test_cleanup_is_sent_after_a_stop_and_is_not_called_expired(
    connect, server, clock, monkeypatch
):
    monkeypatch.setattr("stopcard.patching._cleanup.CLEANUP_SECONDS", PATIENCE)
    client = connect(propagate=True)
    with pytest.raises(DeadlineExceeded), DeadlineBudget(5):
        clock.advance(5)
        try:
            await client.fetch(server.url + "/ok?work")
        finally:
            await client.fetch(server.url + "/ok?cleanup")
    assert [target for target, _ in server.requests] == ["/ok?cleanup"]
    assert sent_limits(server) == [None]


@on_each_blocking_client
async def test_calls_that_are_not_the_clients_own_are_left_alone(connect, server):
    def between_chunks(chunk):
        source.cancel()
        time.sleep(0.001)
        texts.append(requests.get(server.url + "/ok").text)

    client, source, texts = connect(), CancellationSource(), []
    with pytest.raises(Cancelled), scope(source.token):
        async with client.stream(server.url + "/events?gap=60") as response:
            await client.read(response, between_chunks)
    assert texts == ["ok"]


@on_each_client
@both_ways
async def test_stop_ends_a_stall_on_a_reused_connection(connect, server, by):
    client = connect()
    await client.fetch(server.url + "/ok")
    with stopped(server.wait_for_stalls, by):
        await client.fetch(server.url + "/stall")
    server.wait_for_hang_ups()
    assert server.accepted == 1


@on_each_client
@both_ways
async def test_stop_ends_a_stalled_handshake(connect, serve, by):
    server, client = serve(tls=True), connect(size=1)
    server.mute = True
    with stopped(server.wait_for_stalls, by):
        await client.fetch(server.url + "/ok")
    server.wait_for_hang_ups()
    server.mute = False
    assert (await client.fetch(server.url + "/ok")).text == "ok"


@on_each_client
async def test_stop_ends_a_blocked_connect(connect):
    client = connect()
    with full_backlog() as url, stopped(moment):
        await client.fetch(url)


@on_each_client
async def test_stop_ends_a_slow_lookup(connect, server):
    client = connect()
    with slow_resolver() as until_asked, stopped(until_asked):
        await client.fetch(f"http://localhost:{server.port}")


@on_each_client
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
# httpcore drops the generator of a body that it has not sent, with or without stopcard.
@pytest.mark.filterwarnings("ignore:Async generator 'httpx._content.ByteStream:ResourceWarning")
async def test_stop_ends_a_blocked_upload(connect, serve, tls):
    server, client = serve(tls=tls), connect()
    with stopped(lambda: (server.wait_for_stalls(), moment()), "deadline"):
        await client.fetch(server.url + "/deaf", body=bytes(16 << 20))
    server.resume.set()
    server.wait_for_hang_ups()


@on_each_client
@both_ways
async def test_stop_ends_a_wait_for_the_pool_and_takes_no_slot(connect, server, by):
    client = connect(size=1)
    async with client.stream(server.url + "/body"):
        for _ in range(2):  # the second would get through if the first had added a slot
            with stopped(moment, by):
                await client.fetch(server.url + "/ok")
        assert server.accepted == 1
    assert (await client.fetch(server.url + "/ok")).text == "ok"


@on_each_client
@pytest.mark.parametrize("stall", ["plain", "connect", "handshake", "tunnel", "tls-in-tls"])
async def test_stop_ends_a_request_through_a_proxy(connect, serve, stall):
    if stall == "connect" and urllib3.__version__ < "2" and sys.version_info < (3, 11, 4):
        pytest.skip("http.client leaks the socket of any failed CONNECT")
    proxy, origin = serve(tls=stall == "tls-in-tls"), serve(tls=stall != "plain")
    proxy.mute, origin.mute = stall == "connect", stall == "handshake"
    client = connect(proxy=proxy.url, size=1)
    with stopped((proxy if stall in ("plain", "connect") else origin).wait_for_stalls):
        await client.fetch(origin.url + "/eof")
    proxy.wait_for_hang_ups()
    proxy.mute = origin.mute = False
    assert (await client.fetch(origin.url + "/ok")).text == "ok"
    assert proxy.accepted == 2


@on_each_client
async def test_proxy_from_the_environment_is_used_and_stopped(connect, serve, monkeypatch):
    proxy, origin = serve(), serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    client = connect(proxy="environment")
    with stopped(proxy.wait_for_stalls):
        await client.fetch(origin.url + "/stall")
    assert origin.accepted == 0


@on_each_client
async def test_pool_of_two_still_works_after_ten_stops(connect, server):
    client = connect(size=2)
    for count, path in enumerate(["/stall", "/headers", "/body", "/eof", "/events"] * 2, 1):
        with stopped(lambda count=count: server.wait_for_stalls(count)):
            await client.fetch(server.url + path)
    server.wait_for_hang_ups()
    async with client.stream(server.url + "/body"):
        assert (await client.fetch(server.url + "/ok")).text == "ok"


@on_each_client
async def test_stop_between_two_events_closes_the_stream(connect, server):
    client, source, events = connect(size=1), CancellationSource(), []
    async with client.stream(server.url + "/events?gap=60") as response:
        with pytest.raises(Cancelled), scope(source.token):
            await client.read(response, lambda event: (events.append(event), source.cancel()))
        server.wait_for_hang_ups()
        assert (await client.fetch(server.url + "/ok")).text == "ok"
    assert events == [b"data: x\n\n"]


@on_each_client
async def test_stream_follows_the_token_that_is_current_when_it_is_read(connect, server):
    client = connect()
    async with client.stream(server.url + "/events?gap=60") as response:
        with stopped(moment):
            await client.read(response)
        server.wait_for_hang_ups()


@on_each_client
async def test_stream_outlives_the_scope_that_opened_it(connect, server):
    client, source, chunks = connect(), CancellationSource(), []
    opening = client.stream(server.url + "/eof?for=0.03&gap=0.01")
    with scope(source.token):
        response = await opening.__aenter__()
    source.cancel()
    await client.read(response, chunks.append)
    await opening.__aexit__(None, None, None)
    assert b"".join(chunks).startswith(b"x")


@on_each_client
async def test_body_that_was_cut_short_cannot_be_read_as_whole(connect, server):
    client = connect()
    async with client.stream(server.url + "/eof?gap=60") as response:
        with stopped(moment):
            await client.read(response)
        with pytest.raises(client.cut_error):
            await client.read(response)


@on_each_client
async def test_nothing_is_sent_after_a_stop(connect, server):
    client, source = connect(), CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        await client.fetch(server.url + "/ok")
    assert server.accepted == 0


@on_each_client
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
async def test_later_stop_leaves_a_kept_connection_alone(connect, serve, tls):
    server, client, body = serve(tls=tls), connect(), bytes(range(256)) * 1000
    for _ in range(3):
        source = CancellationSource(timeout=3600)
        with scope(source.token):
            assert (await client.fetch(server.url + "/ok", body=body)).content == body
        source.cancel()
    assert server.accepted == 1


@on_each_client
async def test_shorter_timeouts_and_errors_are_the_librarys_own(connect, serve):
    server, client = serve(tls=True), connect()
    with DeadlineBudget(3600), socket.socket() as unlistening, full_backlog() as blocked:
        for url in (server.url + "/stall", blocked):
            with pytest.raises(client.timeout_error):
                await client.fetch(url, timeout=0.03)
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(client.connect_error):
            await client.fetch(f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        with pytest.raises((client.connect_error, ssl.SSLError)):  # old httpcore does not wrap it
            await connect(trust=False).fetch(server.url + "/ok")


@on_each_client
async def test_time_left_is_sent_only_on_request_and_with_a_deadline(connect, server, clock):
    plain, telling = connect(), connect(propagate=True)
    await telling.fetch(server.url + "/ok")
    with DeadlineBudget(5):
        await plain.fetch(server.url + "/ok")
        await telling.fetch(server.url + "/ok")
        clock.advance(2)
        await telling.fetch(server.url + "/ok")
    assert sent_limits(server) == [None, None, 5, 3]


@on_each_client
async def test_time_left_follows_redirects_only_within_the_origin(connect, serve, clock):
    first, other = serve(), serve()
    with DeadlineBudget(5):
        await connect(propagate=True).fetch(
            f"{first.url}/redirect?to=/redirect?to={other.url}/redirect?to=/ok"
        )
    assert (sent_limits(first), sent_limits(other)) == ([5, 5], [None, None])


@on_each_client
async def test_users_own_limit_is_shortened_but_never_lengthened(connect, server, clock):
    client = connect(propagate=True)
    with DeadlineBudget(5):
        for given in ("2S", "9S", "soon"):
            await client.fetch(server.url + "/ok", headers={"x-request-timeout": given})
    assert sent_limits(server) == [2, 5, 5]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("requests", "urllib3.util.connection.create_connection"),
        ("requests", "urllib3.connection.HTTPConnection._new_conn"),
        ("httpx", "socket.create_connection"),
        ("httpx", "httpcore.SyncBackend.connect_tcp"),
        ("httpx2", "socket.create_connection"),
    ],
)
def test_users_wrapper_around_the_connect_still_vets_addresses(server, monkeypatch, name, target):
    @functools.wraps(original := pkgutil.resolve_name(target))
    def vet(*args, **options):
        if not allowed:
            raise LookupError("not on the allow-list")
        return original(*args, **options)

    allowed = False
    monkeypatch.setattr(target, vet)
    with Session() if name == "requests" else library(name).Client() as client:
        with DeadlineBudget(3600), pytest.raises(LookupError, match="allow-list"):
            client.get(server.url + "/ok")
        allowed = True
        with stopped(server.wait_for_stalls):
            client.get(server.url + "/stall")
    assert server.accepted == 1


@on_each_client
async def test_propagate_must_be_a_flag(connect):
    with pytest.raises(TypeError, match="propagate must be True or False"):
        connect(propagate="no")


@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests", "tenacity"])
def test_missing_extra_is_named(name):
    code = f"import sys; sys.modules[{name!r}] = None; import stopcard.integrations.{name}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"pip install 'stopcard[{name}]'" in result.stderr.splitlines()[-1]
