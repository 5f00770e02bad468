"""Under `virtual_time`, a socket's own timeout is a timer, with and without `patch_blocking`."""

import socket
import ssl
import sys
import threading
import time
from contextlib import ExitStack, nullcontext

import pytest
import trustme

from stopcard import DeadlineExceeded, time_limit
from stopcard.patching import patch_blocking
from stopcard.testing import virtual_time
from tests.testing.timed_programs import started

PATIENCE = 0.01 if sys.platform == "linux" else 0.25  # only Linux shows who waits for a core


@pytest.fixture(params=[nullcontext, patch_blocking], ids=["plain", "patched"])
def vt(request):
    with request.param(), virtual_time(patience=PATIENCE) as clock:
        yield clock


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        yield server


@pytest.fixture
def pair(listener):
    with socket.create_connection(listener.getsockname(), 30) as near, listener.accept()[0] as far:
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a send may be 40 ms late
        yield near, far


@pytest.fixture(scope="module")
def contexts():
    authority, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)
    authority.issue_cert("here").configure_cert(server := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return client, server


def fill(sock):
    while True:
        sock.sendall(bytes(1 << 20))


@pytest.mark.parametrize("call", [lambda s: s.recv(1), lambda s: s.recv_into(bytearray(1)), fill])
def test_transfer_times_out_before_a_longer_limit(pair, vt, call):
    with time_limit(600), pytest.raises(TimeoutError, match=r"^timed out$"):
        call(pair[0])
    assert vt.elapsed == 30


def test_accept_and_datagram_time_out(listener, vt):
    with socket.socket(type=socket.SOCK_DGRAM) as udp, time_limit(600):
        udp.bind(("127.0.0.1", 0))
        for sock, call in (listener, listener.accept), (udp, lambda: udp.recvfrom(1)):
            sock.settimeout(30)
            with pytest.raises(TimeoutError, match=r"^timed out$"):
                call()
    assert vt.elapsed == 60


@pytest.mark.skipif(sys.platform != "linux", reason="a full backlog must leave a connect waiting")
def test_connect_times_out(listener, vt):
    with ExitStack() as stack, time_limit(600), pytest.raises(TimeoutError, match=r"^timed out$"):
        while True:
            stack.enter_context(socket.create_connection(listener.getsockname(), 30))
    assert vt.elapsed == 30


def test_refused_connect_fails_as_ever():
    with socket.socket() as deaf, virtual_time(patience=60), pytest.raises(ConnectionRefusedError):
        deaf.bind(("127.0.0.1", 0))
        socket.create_connection(deaf.getsockname(), 30)


def test_tls_handshake_times_out(pair, contexts, vt):
    with time_limit(600), pytest.raises(TimeoutError, match="handshake operation timed out"):
        contexts[0].wrap_socket(pair[0], server_hostname="here")
    assert vt.elapsed == 30


def test_tls_read_times_out_although_session_tickets_came(pair, contexts, vt):
    def serve():
        with contexts[1].wrap_socket(pair[1], server_side=True) as far:
            time.sleep(45)
            far.sendall(b"late")
            time.sleep(1)

    [server] = started(serve)
    with time_limit(600), contexts[0].wrap_socket(pair[0], server_hostname="here") as near:
        with pytest.raises(TimeoutError, match="read operation timed out"):
            near.recv(4)
        assert vt.elapsed == 30
        assert (near.recv(4), vt.elapsed, near.gettimeout()) == (b"late", 45, 30)
    server.join()


def test_data_that_comes_in_time_is_received_at_that_time(pair, vt):
    (near, far), data = pair, bytes(range(256)) * 20_000
    near.settimeout(3600)
    far.settimeout(3600)
    threading.Timer(29, far.sendall, [data]).start()
    with near.makefile("rb") as file:
        assert (file.read(len(data)) == data, vt.elapsed) == (True, 29)


def test_shorter_limit_comes_first(pair):
    with patch_blocking(), virtual_time(patience=PATIENCE) as clock:
        with pytest.raises(DeadlineExceeded), time_limit(2):
            pair[0].recv(1)
    assert clock.elapsed == 2


def test_requests_raises_its_own_timeout(listener, vt):
    requests = pytest.importorskip("requests")
    with requests.Session() as session, time_limit(600), pytest.raises(requests.ReadTimeout):
        session.trust_env = False
        session.get(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=30)
    assert vt.elapsed == 30
