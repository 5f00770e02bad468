"""A slow upload that is stopped under a real WSGI server still gets its answer."""

import socket
import threading
from contextlib import contextmanager
from wsgiref.simple_server import make_server

import pytest

from stopcard.integrations.wsgi import DeadlineMiddleware
from stopcard.patching import patch_blocking
from tests.patching.gunicorn_server import gunicorn

pytestmark = pytest.mark.usefixtures("patched")


def read_the_upload(environ, start_response):
    environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
    start_response("200 OK", [])
    return []


app = DeadlineMiddleware(read_the_upload, timeout=0.05)


def patched_app():
    patch_blocking()
    return app


@contextmanager
def in_a_thread(server):
    thread = threading.Thread(target=server.handle_request)
    with server:
        thread.start()
        yield server.server_address
        thread.join()


def wsgiref():
    return in_a_thread(make_server("127.0.0.1", 0, app))


def werkzeug():
    return in_a_thread(pytest.importorskip("werkzeug.serving").make_server("127.0.0.1", 0, app))


SERVERS = {
    "wsgiref": wsgiref,
    "werkzeug": werkzeug,
    "gunicorn sync": lambda: gunicorn(f"{__name__}:patched_app()", "sync"),
    "gunicorn gthread": lambda: gunicorn(f"{__name__}:patched_app()", "gthread"),
    "gunicorn gevent": lambda: gunicorn(f"{__name__}:patched_app()", "gevent"),
}


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_a_stopped_upload_gets_its_504_and_the_server_logs_no_error(server, capfd):
    with server() as address, socket.create_connection(address, 60) as client:
        client.sendall(b"POST / HTTP/1.1\r\nHost: here\r\nContent-Length: 1000\r\n\r\nthe start")
        with client.makefile("rb") as response:
            assert response.read().split()[1] == b"504"
    log = capfd.readouterr().err  # under pytest, an app in this process logs elsewhere
    assert log.count("Traceback") == log.count("504 for POST")
