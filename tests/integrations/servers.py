"""uvicorn and Werkzeug on loopback, each in a thread, and a client that can hang up."""

import http.client
import logging
import socket
import threading
import time
from contextlib import closing, contextmanager
from traceback import walk_tb

import uvicorn
from werkzeug.serving import make_server


@contextmanager
def under_uvicorn(app, **options):
    """Give the port. On exit, wait for the requests that are still running."""

    class Server(uvicorn.Server):
        async def startup(self, sockets):
            try:
                await super().startup(sockets)
            finally:
                ready.set()

    ready = threading.Event()
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=10, **options)
    server = Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            assert ready.wait(30) and server.started
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def under_werkzeug(app):
    """Give the port."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield server.port
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def request(port, path, headers=(), method="GET", body=None):
    """Send a request, and give its connection. Leaving the block hangs up."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.putrequest(method, path)
        for name, value in headers:
            connection.putheader(name, value)
        if body is not None:
            connection.putheader("Content-Length", len(body))
        connection.endheaders(body)
        yield connection


def answer(connection):
    with connection.getresponse() as response:
        return response.status, response.read()


def fetch(*args, **kwargs):
    with request(*args, **kwargs) as connection:
        return answer(connection)


def functions_in(record):
    """The names in the traceback of the error that a log record has."""
    return [frame.f_code.co_name for frame, _ in walk_tb(record.exc_info[2])]


def eventually(condition):
    give_up = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.002)
    return result


HEADER_CASES = [  # and the seconds that each leaves of a limit of 5
    ([], 5),
    ([("X-Request-Timeout", "250m")], 0.25),
    ([("X-REQUEST-TIMEOUT", "2S"), ("x-request-timeout", "1S"), ("X-Request-Timeout", "")], 1),
    ([("Grpc-Timeout", "3S"), ("Connect-Timeout-Ms", "2000")], 2),
    ([("x-envoy-expected-rq-timeout-ms", "1500")], 1.5),
    ([("x-envoy-expected-rq-timeout-ms", "0")], 5),
    ([("X-Request-Timeout", "99999999H")], 5),
    ([("X-Request-Timeout", "-1S"), ("grpc-timeout", "")], 5),
    ([("Connect-Timeout-Ms", "9" * 5000)], 5),
    ([("X-Request-Timeout", b"\xff\xb2S"), ("grpc-timeout", "\u0661S".encode())], 5),
]
