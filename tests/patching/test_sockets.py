"""Plain, TLS and datagram sockets, and name lookups."""

import _thread
import errno
import os
import socket
import struct
import sys
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, scope
from stopcard.patching._install import Patch, install
from stopcard.patching._stdlib import lookups as _lookups
from stopcard.patching._stdlib import sockets as _sockets
from tests.patching.calls import (
    LONG,
    after_a_request,
    blocked_calls,
    connected,
    connected_with_tls,
    meanwhile,
    stop,
    tls_contexts,
    wait_until,
)
from tests.systems import WINE, needs_fork, not_on_windows

pytestmark = pytest.mark.usefixtures("patched")

needs_a_full_backlog = pytest.mark.skipif(
    sys.platform != "linux" and not WINE, reason="Windows and macOS refuse at a full backlog"
)


@pytest.fixture(params=[connected, connected_with_tls], ids=["plain", "tls"])
def pair(request, stack):
    return request.param(stack)


@pytest.fixture(params=[None, LONG], ids=["blocking", "with a timeout"])
def timeout(request):
    return request.param


@pytest.fixture
def open_block():
    with scope(CancellationSource().token):
        yield


def sees_the_end(sock):
    with suppress(OSError):
        while sock.recv(1 << 20):
            pass
    return True


def read_as_a_file(sock):
    with sock.makefile("rb") as file:
        file.readline()


RECEIVES = {
    "recv": lambda sock: sock.recv(1),
    "recv_into": lambda sock: sock.recv_into(buffer=bytearray(1)),
    "makefile": read_as_a_file,
}


@pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
def test_a_stopped_receive_shuts_the_connection_down(pair, timeout, receive):
    client, server = pair
    client.settimeout(timeout)
    stop(lambda: receive(client))
    assert sees_the_end(server)


def test_a_receive_is_stopped_where_a_shutdown_would_not_end_it(pair, monkeypatch):
    monkeypatch.setattr(_sockets, "_SHUTDOWN_ENDS_A_RECEIVE", False)
    client, server = pair
    server.sendall(b"ab")
    with scope(CancellationSource().token):
        assert client.recv(1) + client.recv(1) == b"ab"
    stop(lambda: client.recv(1))
    assert sees_the_end(server)


def test_a_reply_that_had_arrived_never_reaches_the_next_user(pair):
    client, server = pair
    server.sendall(b"reply")
    with pytest.raises(Cancelled), after_a_request():
        client.recv(5)
    with pytest.raises(ConnectionError):
        client.recv(5)


def test_a_thread_that_shares_the_connection_gets_an_error_and_no_clean_end(stack):
    client, _ = connected(stack)
    with meanwhile(lambda: client.recv(1)) as outcome:
        stop(lambda: client.recv(1))
    # Windows has an error of its own for a call that was aborted.
    assert isinstance(outcome[0], ConnectionError) or outcome[0].winerror == 995


def test_a_send_into_a_full_buffer_is_stopped(pair, timeout):
    client, server = pair
    client.settimeout(timeout)
    stop(lambda: [client.sendall(bytes(1 << 20)) for _ in range(1000)])
    assert sees_the_end(server)


def test_sendfile_is_stopped(pair, timeout, tmp_path):
    client, server = pair
    client.settimeout(timeout)
    with open(tmp_path / "large", "w+b") as file:
        file.truncate(1 << 26)
        stop(lambda: client.sendfile(file))
    assert sees_the_end(server)


SENDS = {
    "send": lambda sock: sock.send(b"late"),
    "sendall": lambda sock: sock.sendall(b"late"),
    "sendto": lambda sock: sock.sendto(b"late", sock.getpeername()),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_nothing_is_sent_after_a_request(stack, send):
    client, server = connected(stack)
    with pytest.raises(Cancelled), after_a_request():
        send(client)
    assert server.recv(4) == b""


def test_a_server_whose_receive_was_stopped_can_still_answer(pair, timeout):
    client, server = pair
    server.settimeout(timeout)
    stop(lambda: server.recv(1))
    server.sendall(b"504")
    assert client.recv(3) == b"504"


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot tell a socket's mode")
def test_a_default_timeout_does_not_unblock_a_server_whose_receive_was_stopped(stack):
    _, server = connected(stack)
    stack.callback(socket.setdefaulttimeout, None)
    socket.setdefaulttimeout(LONG)
    stop(lambda: server.recv(1))
    assert os.get_blocking(server.fileno())


def test_a_deadline_ends_a_receive(stack, clock):
    client, _ = connected(stack)
    budget = DeadlineBudget(5)

    def expire():
        wait_until(lambda: blocked_calls(budget.token))
        clock.advance(5)

    with pytest.raises(TimeoutError, match="budget"), meanwhile(expire), budget:
        client.recv(1)


def test_a_stop_spares_a_connection_that_is_not_in_a_call(pair):
    client, server = pair
    source = CancellationSource()
    with scope(source.token):
        client.sendall(b"a")
        source.cancel()
    client.sendall(b"b")
    assert server.recv(1) + server.recv(1) == b"ab"


@pytest.mark.parametrize("side", [0, 1], ids=["client", "server"])
def test_a_calls_own_timeout_gives_its_own_error(pair, side, open_block):
    pair[side].settimeout(0.01)
    with pytest.raises(TimeoutError, match="timed out"):
        pair[side].recv(1)
    pair[1 - side].sendall(b"a")
    pair[side].settimeout(None)
    assert pair[side].recv(1) == b"a"


def test_a_receive_of_nothing_does_not_wait(pair, open_block):
    assert pair[1].recv(0) == pair[0].recv(0) == b""


def test_a_call_that_does_not_block_is_never_stopped(stack):
    client, _ = connected(stack)
    with after_a_request():
        if hasattr(socket, "MSG_DONTWAIT"):
            with pytest.raises(BlockingIOError):
                client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        client.setblocking(False)
        assert client.send(b"a") == 1


def test_a_stopped_handshake_closes_the_socket(stack):
    client, server = connected(stack)
    context = tls_contexts()[0]
    client = context.wrap_socket(client, server_hostname="localhost", do_handshake_on_connect=False)
    stop(client.do_handshake)
    assert client.fileno() == -1
    assert sees_the_end(server)


def full_listener(stack, family, address):
    listener = stack.enter_context(socket.socket(family))
    listener.bind(address)
    listener.listen(0)
    stack.enter_context(socket.socket(family)).connect(listener.getsockname())
    return listener


@needs_a_full_backlog
@pytest.mark.parametrize("method", ["connect", "connect_ex"])
def test_a_stopped_connect_closes_the_socket(stack, timeout, method):
    listener = full_listener(stack, socket.AF_INET, ("127.0.0.1", 0))
    client = socket.socket()
    client.settimeout(timeout)
    stop(lambda: getattr(client, method)(listener.getsockname()))
    assert client.fileno() == -1


@needs_a_full_backlog
@not_on_windows("AF_UNIX in Python")
def test_a_connect_to_a_full_unix_socket_waits_for_room_or_a_stop(stack):
    listener = full_listener(stack, socket.AF_UNIX, "")
    stop(lambda: socket.socket(socket.AF_UNIX).connect(listener.getsockname()))
    client, token = stack.enter_context(socket.socket(socket.AF_UNIX)), CancellationSource().token

    def make_room():
        wait_until(lambda: blocked_calls(token))
        listener.accept()[0].close()

    with meanwhile(make_room), scope(token):
        client.connect(listener.getsockname())
    assert client.getpeername() == listener.getsockname()


@needs_a_full_backlog
def test_a_connect_keeps_its_timeout_and_its_errors(stack, open_block):
    listener = full_listener(stack, socket.AF_INET, ("127.0.0.1", 0))
    address = listener.getsockname()
    with pytest.raises(TimeoutError, match="timed out"):
        socket.create_connection(address, 0.01)
    listener.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.socket() as client:
        assert client.connect_ex(address) == errno.ECONNREFUSED
        assert client.gettimeout() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux applies SO_SNDTIMEO to a connect")
def test_a_connect_keeps_its_timeout_in_the_system(stack, open_block):
    listener = full_listener(stack, socket.AF_INET, ("127.0.0.1", 0))
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 1000))
        assert client.connect_ex(listener.getsockname()) == errno.EINPROGRESS


def test_a_stopped_accept_leaves_the_listener_good(stack, timeout):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(timeout)
    stop(listener.accept)
    client = stack.enter_context(socket.create_connection(listener.getsockname()))
    with scope(CancellationSource().token):
        accepted, address = listener.accept()
    accepted.close()
    assert address == client.getsockname()


def test_threads_that_lose_the_race_for_a_connection_are_still_stopped(stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    source, accepted = CancellationSource(), []

    def serve():
        with scope(source.token):
            while True:
                accepted.append(listener.accept()[0].close())

    with meanwhile(serve) as one, meanwhile(serve) as two, meanwhile(serve) as three:
        for _ in range(50):
            socket.create_connection(listener.getsockname()).close()
        wait_until(lambda: len(accepted) == 50)
        source.cancel()
    assert {type(outcome) for outcome in one + two + three} == {Cancelled}


def test_a_datagram_socket_stays_good_and_its_send_is_never_stopped(stack, timeout):
    sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("127.0.0.1", 0))
    sock.settimeout(timeout)
    stop(lambda: sock.recvfrom(9))
    with after_a_request():
        sock.sendto(b"metric", sock.getsockname())
        sock.connect(sock.getsockname())
        sock.send(b"metric")
    with scope(CancellationSource().token):
        assert sock.recv(9) == sock.recv(9) == b"metric"


@pytest.mark.parametrize("moment", range(20))
def test_ctrl_c_at_any_moment_of_a_receive_leaves_a_datagram_socket_good(stack, moment):
    sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("127.0.0.1", 0))
    returns = count()

    def interrupt(frame, event, arg):
        if event == "c_return" and frame.f_globals is vars(_sockets) and next(returns) == moment:
            raise KeyboardInterrupt

    def receive():
        with scope(CancellationSource().token):
            sock.sendto(b"a", sock.getsockname())
            return sock.recv(1)

    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        receive()
    sys.setprofile(None)
    with meanwhile(receive) as outcome:
        pass
    assert outcome == [b"a"]


@pytest.fixture
def slow_resolver():
    """Lookups wait, out of any patch's reach, until the test ends."""
    gate = _thread.allocate_lock()

    def gated(original):
        def resolve(*args):
            with gate:
                return original(*args)

        return resolve

    names = ["_socket:getaddrinfo", "socket:gethostbyname"]
    with install(Patch(name, gated, beneath=True, aliases=False) for name in names), gate:
        yield


LOOKUPS = {
    "getaddrinfo": lambda port: socket.getaddrinfo("localhost", port),
    "gethostbyname": lambda port: socket.gethostbyname("localhost"),
    "create_connection": lambda port: socket.create_connection(("localhost", port)),
    "connect": lambda port: socket.socket().connect(("localhost", port)),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_slow_lookup_is_left_behind(slow_resolver, lookup):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stop(lambda: lookup(listener.getsockname()[1]))


class Outage:
    """A resolver that hangs for names that end in ".down", until `end`."""

    def __init__(self):
        self.asked, self._gate = [], _thread.allocate_lock()
        self._gate.acquire()

    def __call__(self, host, *args):
        self.asked.append(host)
        if host.endswith(".down"):
            with self._gate:
                pass
        return [host, *args]

    def end(self):
        if self._gate.locked():
            self._gate.release()


@pytest.fixture
def outage():
    outage = Outage()
    with install([Patch("socket:getaddrinfo", lambda _: outage, beneath=True, aliases=False)]):
        wait_until(lambda: not _lookups._still_running())
        yield outage
    outage.end()


def test_stopped_lookups_of_one_name_share_a_thread_and_its_result(outage):
    for port in (1, 1, 2):
        stop(partial(socket.getaddrinfo, "cache.down", port))
    token = CancellationSource().token
    with meanwhile(lambda: (wait_until(lambda: blocked_calls(token)), outage.end())), scope(token):
        assert socket.getaddrinfo("cache.down", 1) == ["cache.down", 1]
        assert outage.asked == ["cache.down"]
        assert socket.getaddrinfo("cache.down", 2) == ["cache.down", 2]


def test_an_outage_leaves_few_threads_and_holds_up_no_name_that_resolves(outage, monkeypatch):
    monkeypatch.setattr(_lookups, "_MOST_LEFT", 2)
    with scope(CancellationSource().token):
        socket.getaddrinfo("db.up", 1)
    for number in range(4):
        stop(partial(socket.getaddrinfo, f"{number}.down", 1))
    with scope(CancellationSource().token):
        assert socket.getaddrinfo("db.up", 1) == ["db.up", 1]
        wait_until(lambda: len(outage.asked) >= 4)
        assert sorted(outage.asked) == ["0.down", "1.down", "db.up", "db.up"]
        outage.end()
        assert socket.getaddrinfo("new.up", 1) == ["new.up", 1]


def test_a_lookup_gives_its_result_or_its_error():
    expected = socket.getaddrinfo("localhost", 1)
    with scope(CancellationSource().token):
        assert socket.getaddrinfo(host="localhost", port=1) == expected
        with pytest.raises(socket.gaierror):
            socket.getaddrinfo("localhost", 1, flags=socket.AI_NUMERICHOST)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_stop_in_a_forked_child_leaves_the_parents_calls_alone(stack):
    client, server = connected(stack)
    source = CancellationSource()

    def receive():
        with scope(source.token):
            return client.recv(1)

    with meanwhile(receive) as outcome:
        wait_until(lambda: blocked_calls(source.token))
        if (child := os.fork()) == 0:
            source.cancel()
            os._exit(0)
        os.waitpid(child, 0)
        server.sendall(b"a")
    assert outcome == [b"a"]
