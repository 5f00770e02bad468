"""Makes a urllib3 connection pool stop on the current token.

test_http_clients_internals.py lists the private parts of urllib3 (2.2 to 2.x) that this uses.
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

from stopcard import NEVER, as_cancellation, check, current_token, sleep

from ...patching._libraries import _repairs as repairs
from .._web.headers import HEADER, TimeLeft, time_left
from .extending import extend, is_own, parts_of, subclass
from .sockets import aborting, aborting_handshake, connect

_SLICE = 0.01


def adopt(pool: object) -> None:
    """Change `pool`, and each connection that it hands out from now on."""
    if isinstance(pool, HTTPConnectionPool):
        extend(pool, _Pool)


class _Pool(HTTPConnectionPool):
    @repairs.urlopen
    def urlopen(self, *args: Any, **options: Any) -> Any:
        check()
        retries = options.get("retries")
        if isinstance(retries, Retry) and retries.total != 0 and not isinstance(retries, _Retry):
            kind: type = type(retries)
            options["retries"] = retries = copy.copy(retries)
            # Behind the user's class, whose own methods then still run.
            bases = (_Retry,) if kind is Retry else (kind, _Retry)
            retries.__class__ = subclass(kind.__name__, *bases)
        return super().urlopen(*args, **options)

    @repairs.get_conn
    def _get_conn(self, timeout: float | None = None) -> Any:
        connection = self._wait_for_slot(timeout)
        if isinstance(connection, HTTPConnection):
            # A stand-in, such as vcrpy's, passes assignments on to the connection that it holds.
            is_stand_in = type(connection).__setattr__ is not object.__setattr__
            for each in parts_of(connection, HTTPConnection) if is_stand_in else [connection]:
                extend(each, _Connection)
        return connection

    def _wait_for_slot(self, timeout: float | None) -> Any:
        if timeout is not None:
            with as_cancellation(exceptions.EmptyPoolError):
                return super()._get_conn(timeout)
        token = current_token()
        while True:  # a `Queue` cannot be woken without giving it a slot
            token.check()
            with suppress(exceptions.EmptyPoolError):
                return super()._get_conn(None if token is NEVER else _SLICE)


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

    def readinto(self, buffer: Any) -> int | None:
        with aborting(self._inner.fileno):
            return self._inner.readinto(buffer)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._inner.fileno()

    def close(self) -> None:
        super().close()
        self._inner.close()


class _Response(HTTPResponse):
    @repairs.error_catcher
    def _error_catcher(self) -> Any:
        return super()._error_catcher()

    @repairs.stream
    def stream(self, *args: Any, **options: Any) -> Generator[bytes, None, None]:
        for chunk in super().stream(*args, **options):
            yield chunk
            if current_token().requested:  # the buffer may hold many more, for a slow consumer
                with self._error_catcher():
                    check()


class _Connection(HTTPConnection):
    _setup: ExitStack

    def connect(self) -> None:
        with ExitStack() as self._setup:
            super().connect()

    def _new_conn(self) -> socket.socket:
        if (
            current_token() is not NEVER
            and is_own(getattr(super()._new_conn, "__func__", None), "urllib3.connection")
            and is_own(urllib3.util.connection.create_connection, "urllib3.util.connection")
        ):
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
        response.fp = io.BufferedReader(_Reader(response.fp.detach()))
        return response

    def getresponse(self) -> HTTPResponse:  # type: ignore[override]
        response = super().getresponse()
        extend(response, _Response)
        return response
