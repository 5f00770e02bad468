"""A loopback HTTP server, and proxy, that is slow in each way that matters to a client.

A slow path goes on until the client hangs up, or for `?for=SECONDS`. `?gap=SECONDS` is its pace,
after a first `?burst=COUNT` pieces. Only a path's first segment picks the behaviour, and for SDKs,
which build their own URLs, a later one may stand for the query: `/body/gap=1/anything`.
"""

import json
import math
import select
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import h2.config
import h2.connection
import h2.events
import trustme

from stopcard.patching._stdlib.connections import shut_down
from tests.systems import WINDOWS

PATIENCE = 20

# One event of a model's streamed answer, which both OpenAI's and Anthropic's SDKs accept.
_DELTA = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "x"}}
_WORD = f"event: content_block_delta\ndata: {json.dumps(_DELTA)}\n\n".encode()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@cache
def authority():
    return trustme.CA()


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


@cache
def _server_context(protocol):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols([protocol])
    return context


def numbered(number):
    """A text that tells whose answer it is, and whether it is whole. Some take many reads."""
    return f"{number}," * (1, 20, 400, 20_000, 1)[number % 5] + "end"


@contextmanager
def full_backlog():
    """The URL of a listener to which a connect blocks."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        with socket.create_connection(listener.getsockname()):
            select.select([listener], [], [], PATIENCE)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def slow_resolver():
    """Makes name lookups hang, and then fail. Gives a function that waits for one."""

    def never_resolve(host, port, family=0, kind=0, protocol=0, flags=0):
        if not flags & socket.AI_NUMERICHOST:
            asked.set()
            with hanging:  # like the resolver, a bare lock cannot be interrupted
                pass
        raise socket.gaierror(socket.EAI_NONAME, "unknown name")

    asked, hanging = threading.Event(), threading.Lock()
    with mock.patch("_socket.getaddrinfo", never_resolve), hanging:
        yield lambda: asked.wait(PATIENCE)


class SlowServer:
    protocol = "http/1.1"

    def __init__(self, tls=False):
        self.tls = tls
        self.mute = False  # accept connections, and say nothing
        self.requests = []  # (target, headers by lower-case name)
        self.accepted = 0
        self.stalls = 0  # how many times a client has been left waiting
        self.stalled = 0  # how many are being given no answer at all now
        self.resume = threading.Event()  # lets `/deaf` read
        self._open = 0
        self._changed = threading.Condition()
        self._sockets, self._threads = [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http{'s' * tls}://127.0.0.1:{self.port}"

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self.resume.set()
        # Each ends a blocked `accept` on its own system only.
        self._listener.close() if WINDOWS else self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for sock in self._sockets:
            shut_down(sock.fileno())
        for thread in self._threads:
            thread.join(PATIENCE)

    def wait_for_stalls(self, count=1):
        self._wait_until(lambda: self.stalls >= count)

    def wait_for_hang_ups(self, still_open=0):
        self._wait_until(lambda: self._open <= still_open)

    def _wait_until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE), vars(self)

    def _count(self, **changes):
        with self._changed:
            for name, change in changes.items():
                setattr(self, name, getattr(self, name) + change)
            self._changed.notify_all()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self.tls and not self.mute:
                    sock = _server_context(self.protocol).wrap_socket(
                        sock, server_side=True, do_handshake_on_connect=False
                    )
                self._count(accepted=1, _open=1)
                self._sockets.append(sock)
                self._threads.append(threading.Thread(target=self._run, args=[sock], daemon=True))
                self._threads[-1].start()

    def _run(self, sock):
        with suppress(OSError), sock:
            if self.mute:
                sock.recv(65536)
                self._stall(sock)
            else:
                self._serve(sock)
        self._count(_open=-1)

    def _stall(self, sock):
        self._count(stalls=1, stalled=1)
        try:
            while sock.recv(1 << 20):
                pass
        finally:
            self._count(stalled=-1)

    def _serve(self, sock):
        with sock.makefile("rb") as lines:
            while request := lines.readline().decode().split():
                headers = {}
                while line := lines.readline().decode().strip():
                    name, _, value = line.partition(":")
                    headers[name.lower()] = value.strip()
                self.requests.append((request[1], headers))
                if request[0] == "CONNECT":
                    return self._tunnel(sock, request[1])
                url = urlsplit(request[1])  # as a plain proxy, it answers for the origin
                if url.path == "/deaf":
                    self._count(stalls=1)
                    self.resume.wait()
                    return self._stall(sock)
                body = lines.read(int(headers.get("content-length", 0)))
                path, *rest = unquote(url.path)[1:].split("/")
                query = dict(parse_qsl("&".join([*rest, url.query])))
                if not self._answer(sock, f"/{path}", query, body):
                    return None

    def _answer(self, sock, path, query, body):
        """Return whether the connection goes on."""

        def reply(status="200 OK", *headers, body=b""):
            head = "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *headers])
            sock.sendall(head.encode() + b"\r\n\r\n" + body)
            return True

        def drip(head, piece, tail=b""):
            sock.sendall(b"HTTP/1.1 200 OK\r\n" + head + piece * int(query.get("burst", 1)))
            self._count(stalls=1)
            end = time.monotonic() + float(query.get("for", math.inf))
            while time.monotonic() < end:
                if select.select([sock], [], [], gap)[0]:
                    return
                sock.sendall(piece)
            sock.sendall(tail)

        gap = float(query.get("gap", 0.1))
        match path:
            case "/ok":
                return reply(body=body or b"ok")
            case "/numbered":
                return self._send_numbered(sock, int(query["n"]))
            case "/busy":
                self._count(stalls=1)
                return reply("503 Busy", f"Retry-After: {query.get('after', 0)}")
            case "/redirect":
                return reply("302 Found", f"Location: {query['to']}")
            case "/redirects":
                self._count(stalls=1)
                if select.select([sock], [], [], 0.5)[0]:
                    return False
                return reply("302 Found", "Location: /redirects")
            case "/headers":
                drip(b"X-Slow: ", b"x", b"\r\nContent-Length: 0\r\n\r\n")
            case "/body":
                drip(b"Content-Length: 1000000\r\n\r\n", b"x")
            case "/eof":
                drip(b"Connection: close\r\n\r\n", b"x")
            case "/events" | "/answer":
                head = b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
                drip(head, _chunk(b"data: x\n\n" if path == "/events" else _WORD), _chunk(b""))
            case "/stall":
                self._stall(sock)
        return False

    def _send_numbered(self, sock, number):
        """In two pieces, and in each of HTTP's three ways to mark a body's end in turn."""
        body, header = numbered(number).encode(), "Connection: close"
        if number % 3 == 0:
            header = f"Content-Length: {len(body)}"
        elif number % 3 == 1:
            body, header = (
                _chunk(body[:2]) + _chunk(body[2:]) + _chunk(b""),
                "Transfer-Encoding: chunked",
            )
        sock.sendall(f"HTTP/1.1 200 OK\r\n{header}\r\n\r\n".encode() + body[: len(body) // 2])
        time.sleep(0.001)
        sock.sendall(body[len(body) // 2 :])
        return number % 3 != 2

    def _tunnel(self, sock, target):
        with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                for source in select.select([sock, far], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (far if source is sock else sock).sendall(data)


class Http2Server(SlowServer):
    """`/ok` answers, `/stall` never does, `/body` begins to, and `/finish` ends each `/body`.

    `/deaf` allows an upload of any size, and reads none of it.
    """

    protocol = "h2"

    def __init__(self):
        super().__init__(tls=True)
        self._finishing = threading.Event()

    def finish(self):
        """As `/finish`, for a connection that takes no new request."""
        self._finishing.set()

    def _serve(self, sock):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(False, "ascii"))
        peer.initiate_connection()
        begun = []
        while True:
            if begun and self._finishing.is_set():
                self._finishing.clear()
                self._end(peer, begun)
            sock.sendall(peer.data_to_send())
            if begun and not select.select([sock], [], [], 0.002)[0]:
                continue
            if not (data := sock.recv(65536)):
                return None
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    path = dict(event.headers)[":path"]
                    if path == "/deaf":
                        return self._go_deaf(sock, peer, event.stream_id)
                    self._respond(peer, event.stream_id, path, begun)

    def _respond(self, peer, stream, path, begun):
        if path != "/stall":
            peer.send_headers(stream, [(":status", "200")])
            peer.send_data(stream, b"ok", end_stream=path != "/body")
        if path == "/body":
            begun.append(stream)
        if path in ("/stall", "/body"):
            self._count(stalls=1)
        if path == "/finish":
            self._end(peer, begun)

    def _end(self, peer, begun):
        while begun:
            peer.end_stream(begun.pop())

    def _go_deaf(self, sock, peer, stream):
        peer.increment_flow_control_window(1 << 30)
        peer.increment_flow_control_window(1 << 30, stream)
        sock.sendall(peer.data_to_send())
        self._count(stalls=1)
        self.resume.wait()
