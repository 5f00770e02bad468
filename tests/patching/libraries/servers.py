"""Loopback servers for protocols other than plain HTTP. Each can leave a client waiting."""

import http.client
import json
import os
import threading
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.slow_server import SlowServer, numbered


class MemcachedServer(SlowServer):
    """It never answers for the key `stall`. Any other key is a number, and holds `numbered`."""

    @property
    def address(self):
        return "127.0.0.1", self.port

    def _serve(self, sock):
        with sock.makefile("rb") as lines:
            for line in lines:
                self.requests.append(line)
                if (key := line.split()[1]) == b"stall":
                    return self._stall(sock)
                value = numbered(int(key)).encode()
                sock.sendall(b"VALUE %b 0 %d\r\n%b\r\nEND\r\n" % (key, len(value), value))


class XmlRpcServer(SlowServer):
    """It never answers a call of `stall`, and answers any other with `numbered` of its argument."""

    def _answer(self, sock, path, query, body):
        arguments, method = xmlrpc.client.loads(body)
        if method == "stall":
            return self._stall(sock)
        body = xmlrpc.client.dumps((numbered(*arguments),), methodresponse=True).encode()
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        return True


class ModelServer(SlowServer):
    """OpenAI's chat API. `/chat` answers, `/first` streams one word and hangs, `/stall` hangs."""

    def _answer(self, sock, path, query, body):
        if path == "/stall":
            return self._stall(sock)
        word = {"role": "assistant", "content": "x"}
        choice = {"index": 0, "message": word, "delta": word, "finish_reason": "stop"}
        reply = {"id": "1", "created": 1, "model": "dummy", "object": "chat.completion"}
        text, kind = json.dumps(reply | {"choices": [choice]}), "application/json"
        if json.loads(body).get("stream"):
            text, kind = f"data: {text}\n\n", "text/event-stream"
        length = len(text) + (path == "/first")
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n"
        sock.sendall((head + text).encode())
        return path == "/chat" or self._stall(sock)


class S3Server(SlowServer):
    """Each object has `SIZE` bytes. `steps` lists the requests, and those in `stall_at` hang.

    A step is `head`, `get` (which hangs after its first byte), `put`, `create`, `part`, `complete`
    or `abort`. An upload hangs before its `100 Continue`. Only the key `stall` ever hangs.
    """

    SIZE = 1000

    def __init__(self, stall_at=("get", "put", "part")):
        super().__init__()
        self.stall_at, self.steps = stall_at, []

    def _serve(self, sock):
        with sock.makefile("rb") as lines:
            while request := lines.readline().decode().split():
                headers = http.client.parse_headers(lines)
                method, target, _ = request
                step = _S3_STEPS[method, "uploadId" in target]
                self.requests.append((target, headers))
                self.steps.append(step)
                stalls = step in self.stall_at and "/stall" in target
                if stalls and step != "get":
                    return self._stall(sock)
                if "Expect" in headers:
                    sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                lines.read(int(headers.get("Content-Length", 0)))
                body = b"<Result><UploadId>1</UploadId></Result>" if method == "POST" else b""
                if step in ("head", "get"):
                    first, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
                    body = bytes(self.SIZE)[int(first) : int(last or self.SIZE) + 1]
                head = b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % len(body)
                sock.sendall(head + (b"" if step == "head" else body[: 1 if stalls else None]))
                if stalls:
                    return self._stall(sock)


_S3_STEPS = {
    ("HEAD", False): "head",
    ("GET", False): "get",
    ("PUT", False): "put",
    ("POST", False): "create",
    ("PUT", True): "part",
    ("POST", True): "complete",
    ("DELETE", True): "abort",
}


class GrpcServer:
    """`call(kind, request)` makes a call of one of `KINDS` on a stock channel to this server.

    The request `stall` is not answered until the call ends, except for a stream's first item.
    `left` gets the seconds that the server was given, `fail` an error, and a number `numbered`.
    """

    KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

    def __init__(self):
        self.requests, self._stalled = [], set()

    def __enter__(self):
        # With its fork handlers, gRPC would disturb the tests that fork.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        self.grpc = grpc = pytest.importorskip("grpc")
        handlers = {
            kind: getattr(grpc, f"{kind}_rpc_method_handler")(
                self._stream if kind.endswith("stream") else self._unary
            )
            for kind in self.KINDS
        }
        self._threads = ThreadPoolExecutor(16)
        self._server = grpc.server(
            self._threads, [grpc.method_handlers_generic_handler("test", handlers)]
        )
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        return self

    def __exit__(self, *exc_info):
        self.channel.close()
        self._server.stop(None).wait()
        self._threads.shutdown()
        del self.channel, self._server

    @property
    def stalled(self):
        return len(self._stalled)

    def method(self, kind):
        return getattr(self.channel, kind)(f"/test/{kind}")

    def call(self, kind, request, **options):
        """Return the last reply, as text."""
        request = str(request).encode()
        argument = iter([request]) if kind.startswith("stream") else request
        reply = self.method(kind)(argument, **options)
        return (list(reply)[-1] if kind.endswith("stream") else reply).decode()

    def _stream(self, request, context):
        yield b"first"
        yield self._unary(request, context)

    def _unary(self, request, context):
        request = request if isinstance(request, bytes) else next(request, b"0")
        self.requests.append(request)
        if request == b"stall":
            ended = threading.Event()
            if context.add_callback(ended.set):
                self._stalled.add(ended)
                ended.wait()
                self._stalled.remove(ended)
            return b""
        if request == b"fail":
            context.abort(self.grpc.StatusCode.NOT_FOUND, "no such thing")
        facts = {b"left": context.time_remaining, b"peer": context.peer}
        return str(facts[request]() if request in facts else numbered(int(request))).encode()
