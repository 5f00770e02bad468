"""Makes a urllib3 connection pool stop on the current token.

Every use of the private parts of urllib3 (2.2 to 2.x) is in this file.
test_http_clients_internals.py lists them.
"""

import copy
import http.client
import io
import socket
import sys
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any

import urllib3.util.connection
from urllib3 import HTTPConnectionPool, HTTPResponse, Retry, exceptions
from urllib3.connection import HTTPConnection

from stopcard import NEVER, Cancelled, check, current_token, sleep

from .._headers import HEADER
from .common import TimeLeft, extend, subclass, time_left
from .sockets import aborting, aborting_handshake, connect

_SLICE = 0.01


def adopt(pool: object) -> None:
    """Change `pool`, and each connection that it hands out from now on."""
    if isinstance(pool, HTTPConnectionPool):
        extend(pool, _Pool)


class _Pool(HTTPConnectionPool):
    def urlopen(self, *args: Any, **options: Any) -> Any:
        check()
        retries = options.get("retries")
        if isinstance(retries, Retry) and retries.total != 0 and not isinstance(retries, _Retry):
            kind: type = type(retries)
            options["retries"] = retries = copy.copy(retries)
            # Behind the user's class, whose own methods then still run.
            bases = (_Retry,) if kind is Retry else (kind, _Retry)
            retries.__class__ = subclass(kind.__name__, *bases)
        try:
            return super().urlopen(*args, **options)
        except exceptions.EmptyPoolError:
            check()
            raise

    def _get_conn(self, timeout: float | None = None) -> Any:
        connection = self._wait_for_slot() if timeout is None else super()._get_conn(timeout)
        if isinstance(connection, HTTPConnection):
            extend(connection, _Connection)
        return connection

    def _wait_for_slot(self) -> Any:
        token = current_token()
        while not token.requested:  # a `Queue` cannot be woken without giving it a slot
            with suppress(exceptions.EmptyPoolError):
                return super()._get_conn(None if token is NEVER else _SLICE)
        # After any other error, `urlopen` would give back a slot that was never taken.
        raise exceptions.EmptyPoolError(self, "stopped while waiting for a connection")


class _Retry(Retry):
    def sleep_for_retry(self, response: Any) -> bool:
        if delay := self.get_retry_after(response):
            sleep(delay)
        return bool(delay)

    def _sleep_backoff(self) -> None:
        sleep(self.get_backoff_time())


class _Reader(io.RawIOBase):
    """The socket under a response's buffer, so that only reads that reach it pay for an abort."""

    def __init__(self, inner: io.RawIOBase) -> None:
        self._inner = inner
        self.stopped = False

    def readinto(self, buffer: Any) -> int | None:
        try:
            with aborting(self._inner.fileno):
                return self._inner.readinto(buffer)
        except Cancelled:
            self.stopped = True
            raise

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._inner.fileno()

    def close(self) -> None:
        super().close()
        self._inner.close()


class _Response(HTTPResponse):
    """Refuses to be read after a stop. urllib3 would then report the end of the body."""

    reader: _Reader

    def stream(self, *args: Any, **options: Any) -> Generator[bytes, None, None]:
        self._require_whole()
        for chunk in super().stream(*args, **options):
            yield chunk
            if current_token().requested:  # the buffer may hold many more, for a slow consumer
                self.reader.stopped = True
                self.close()
                self.release_conn()
                check()

    def _raw_read(self, *args: Any, **options: Any) -> Any:
        self._require_whole()
        return super()._raw_read(*args, **options)

    def _require_whole(self) -> None:
        if self.reader.stopped:
            check()
            raise exceptions.ProtocolError("the body was cut short by a stop")


class _Connection(HTTPConnection):
    _setup: ExitStack
    _reader: _Reader

    def connect(self) -> None:
        with ExitStack() as self._setup:
            super().connect()

    def _new_conn(self) -> socket.socket:
        if getattr(super()._new_conn, "__func__", None) is HTTPConnection._new_conn:
            sock = self._open_socket()
        else:  # SOCKS, or the user's, which may vet or reroute addresses
            timeout: Any = self.timeout
            self.timeout = current_token().as_timeout(timeout)
            try:
                sock = super()._new_conn()
            finally:
                self.timeout = timeout
            sock.settimeout(timeout)
        self.sock = sock  # for `close`, should the next line raise
        self._setup.enter_context(aborting_handshake(sock))
        return sock

    def _open_socket(self) -> socket.socket:
        """`HTTPConnection._new_conn`, with the same errors."""
        host = self._dns_host.strip("[]")
        family = urllib3.util.connection.allowed_gai_family()
        timeout: Any = self.timeout
        try:
            sock = connect(
                (host, self.port), timeout, self.source_address, self.socket_options, family
            )
        except UnicodeError:
            raise exceptions.LocationParseError(f"'{host}', label empty or too long") from None
        except socket.gaierror as error:
            raise exceptions.NameResolutionError(self.host, self, error) from error
        except TimeoutError as error:
            problem = f"Connection to {self.host} timed out. (connect timeout={timeout})"
            raise exceptions.ConnectTimeoutError(self, problem) from error
        except OSError as error:
            problem = f"Failed to establish a new connection: {error}"
            raise exceptions.NewConnectionError(self, problem) from error
        sys.audit("http.client.connect", self, self.host, self.port)
        return sock

    def putheader(self, header: str, *values: str) -> None:  # type: ignore[override]
        # A retry, or a wait for the pool, has used some of the time since it was written.
        if header != HEADER or not isinstance(values[0], TimeLeft):
            super().putheader(header, *values)
        elif value := time_left():
            super().putheader(header, value)

    def send(self, data: Any) -> None:
        if self.sock is None and self.auto_open:
            self.connect()
        with aborting(lambda: self.sock.fileno()):
            super().send(data)

    def response_class(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        response: http.client.HTTPResponse = super().response_class(*args, **options)
        self._reader = _Reader(response.fp.detach())
        response.fp = io.BufferedReader(self._reader)
        return response

    def getresponse(self) -> HTTPResponse:  # type: ignore[override]
        response: Any = super().getresponse()
        response.reader = self._reader
        extend(response, _Response)
        return response  # type: ignore[no-any-return]
