"""The PostgreSQL server that STOPCARD_TEST_POSTGRES names, and a proxy that can freeze it."""

import os
import socket
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress

import pytest

from stopcard import CancellationSource, Cancelled, scope
from tests.integrations.children import until

SLEEP = "SELECT pg_sleep(3600)"


def dsn():
    """The server's address. It skips the test if there is none."""
    return os.environ.get("STOPCARD_TEST_POSTGRES") or pytest.skip("no STOPCARD_TEST_POSTGRES")


def needs_psycopgs_own_cancel():
    """Before 3.2 it keeps the GIL, which the proxy needs in order to pass it on."""
    pytest.importorskip("psycopg", minversion="3.2")


class Server:
    """Connect with `options`: through the proxy, to a schema of this test's own."""

    def __init__(self, cleanup):
        address, psycopg = dsn(), pytest.importorskip("psycopg")
        self.name = f"test_{uuid.uuid4().hex}"
        self.monitor = cleanup.enter_context(psycopg.connect(address, autocommit=True))
        self.monitor.execute(f"CREATE SCHEMA {self.name}; SET search_path = {self.name}")
        cleanup.callback(self._drop)
        info = self.monitor.info
        self.proxy = Proxy(info.host, info.port, cleanup)
        self.options = {
            **psycopg.conninfo.conninfo_to_dict(address),
            "dbname": info.dbname,
            "host": "127.0.0.1",
            "port": self.proxy.port,
            "application_name": self.name,
            "options": f"-c search_path={self.name} -c synchronous_commit=off",
        }

    def count(self, condition="true"):
        """How many of this test's connections are in this state."""
        query = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = %s AND {condition}"
        return self.monitor.execute(query, [self.name]).fetchone()[0]

    def sleeping(self):
        return self.count("wait_event = 'PgSleep'")

    def disconnect_all(self):
        ours = "FROM pg_stat_activity WHERE application_name = %s"
        self.monitor.execute(f"SELECT pg_terminate_backend(pid) {ours}", [self.name])

    def _drop(self):
        self.disconnect_all()
        self.monitor.execute(f"DROP SCHEMA {self.name} CASCADE")


@contextmanager
def own_server():
    with ExitStack() as cleanup:
        yield Server(cleanup)


class Proxy:
    """While frozen it accepts connections and passes nothing on, like a suspended server."""

    def __init__(self, host, port, cleanup):
        self._target = (host, port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.accepted = self.finished = 0
        self.holding = False  # something has arrived since it froze
        self.drops = 0  # new connections to hang up on, like a cancel that comes too early
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()
        cleanup.callback(self._close)

    def freeze(self):
        self.holding = False
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def _close(self):
        self.thaw()
        with self._listener, suppress(OSError):  # on Windows, it is closing that ends an `accept`
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self.accepted += 1
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        host, port = self._target
        local = host.startswith("/")
        with client, socket.socket(socket.AF_UNIX if local else socket.AF_INET) as server:
            if self.drops:
                self.drops -= 1
                return
            server.connect(f"{host}/.s.PGSQL.{port}" if local else (host, port))
            for each in [client] if local else [client, server]:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_on, args=[server, client], daemon=True)
            replies.start()
            self._pass_on(client, server)
            replies.join()
        self.finished += 1

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self.holding |= not self._flowing.is_set()
                self._flowing.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


@contextmanager
def stopped_when(condition):
    """Expect a stop, which comes once `condition()` holds."""
    source = CancellationSource()
    canceller = threading.Thread(target=lambda: (until(condition), source.cancel()), daemon=True)
    canceller.start()
    with pytest.raises(Cancelled) as stop, scope(source.token):
        yield stop
    canceller.join()
    assert stop.value.came_through(source.token)
