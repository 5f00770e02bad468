"""Each place in which a real library can wait, for the tests and for the lateness benchmark."""

import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import requests
import urllib3

from stopcard import CancellationSource, Cancelled, scope
from tests.integrations.http_clients import moment
from tests.integrations.slow_server import SlowServer, full_backlog, slow_resolver
from tests.patching.libraries.uses import HTTP, POOL, USES, urllib3_on_pyopenssl


@contextmanager
def _no_answer(name, ports):
    with USES[name](ports) as use:
        use.connection()
        yield use.hang, use.wait_for_hangs


@contextmanager
def _full_pool(name, ports):
    def hold():
        with suppress(Cancelled), scope(holders.token):
            use.hang()

    holders = CancellationSource()
    with USES[name](ports) as use, ThreadPoolExecutor(POOL) as threads:
        try:
            for _ in range(POOL):
                threads.submit(hold)
            use.wait_for_hangs(POOL)
            yield use.connection, moment
        finally:
            holders.cancel()


@contextmanager
def _http(path, name, ports, *, tls=False, mute=False):
    with SlowServer(tls=tls) as server, (HTTP | _PYOPENSSL)[name](server.url) as get:
        server.mute = mute
        yield partial(get, path), lambda: (server.wait_for_stalls(), moment())


@contextmanager
def _connect(name, ports):
    with full_backlog() as url, HTTP[name](url) as get:
        yield partial(get, "/ok"), moment


@contextmanager
def _lookup(name, ports):
    with (
        SlowServer() as server,
        HTTP[name](f"http://localhost:{server.port}") as get,
        slow_resolver() as until_asked,
    ):
        yield partial(get, "/ok"), until_asked


@contextmanager
def _upload(name, ports):
    with SlowServer() as server:
        post = partial(requests.post, server.url + "/deaf", bytes(16 << 20))
        yield post, lambda: (server.wait_for_stalls(), moment())


@contextmanager
def _urllib3_retry(name, ports):
    with SlowServer() as server, requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(5)))
        get = partial(session.get, server.url + "/busy?after=60")
        yield get, lambda: (server.wait_for_stalls(), moment())


@contextmanager
def _standard(call, name, ports):
    yield call, moment


_CHILD = [sys.executable, "-c", "import time; time.sleep(600)"]
_PYOPENSSL = {
    "pyOpenSSL without a timeout": urllib3_on_pyopenssl,
    "pyOpenSSL with a timeout": partial(urllib3_on_pyopenssl, timeout=600),
}
_SDKS = ["openai", "anthropic"]
_POOLED = ["requests", "httpx", "httpx2", "redis", "pymongo", "SQLAlchemy with PyMySQL"]
_PLACES = [
    ("sleep", partial(_standard, lambda: time.sleep(600)), ["time"]),
    ("get", partial(_standard, lambda: queue.Queue().get()), ["queue"]),
    ("run", partial(_standard, lambda: subprocess.run(_CHILD)), ["subprocess"]),
    ("no answer", _no_answer, USES),
    ("no answer over TLS", partial(_http, "/stall", tls=True), [*HTTP, "pyOpenSSL with a timeout"]),
    ("a TLS handshake", partial(_http, "/ok", tls=True, mute=True), HTTP | _PYOPENSSL),
    ("a blocked connect", _connect, HTTP),
    ("a slow lookup", _lookup, HTTP),
    ("a dripping body", partial(_http, "/body"), HTTP),
    ("a dripping body with no length", partial(_http, "/eof"), HTTP),
    ("a dripping body over TLS", partial(_http, "/body", tls=True), _PYOPENSSL),
    ("a full send buffer", _upload, ["requests"]),
    ("a streamed answer", partial(_http, "/answer"), _SDKS),
    ("Retry-After", partial(_http, "/busy/after=50"), _SDKS),
    ("Retry-After", _urllib3_retry, ["requests"]),
    ("a retry's backoff", partial(_http, "/busy"), ["boto3"]),
    ("a wait for the pool", _full_pool, _POOLED),
]

SLOW_CALLS = {
    f"{name}, {place}": partial(make, name) for place, make, names in _PLACES for name in names
}
"""Each takes a `Ports`. Its context gives the call, and a function that waits until it is stuck."""
