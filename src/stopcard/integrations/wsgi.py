"""A time limit around each request of a WSGI application."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import chain, islice
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from stopcard import DeadlineBudget

from ._headers import GRAMMARS, read_timeout
from ._servers.common import (
    TIMEOUT_BODY,
    TIMEOUT_HEADERS,
    limit_in_seconds,
    request_name,
    require_app,
)

__all__ = ["DeadlineMiddleware"]

_HEADER_KEYS = [(name, "HTTP_" + name.upper().replace("-", "_")) for name in GRAMMARS]


class DeadlineMiddleware:
    """Run each request under a boundary, until the app calls `start_response`.

        app.wsgi_app = DeadlineMiddleware(app.wsgi_app, timeout=5)

    A request's headers can shorten `timeout`. A request that it stops is answered with a 504, or
    by the WSGI app `on_timeout`. A response that is merely late is still sent.

    Raises `ValueError` unless `timeout` is positive and finite, and `TypeError` for an argument of
    the wrong type.
    """

    def __init__(
        self,
        app: WSGIApplication,
        timeout: float | timedelta,
        *,
        on_timeout: WSGIApplication | None = None,
    ) -> None:
        self.app = app
        self._timeout = limit_in_seconds(timeout)
        self._on_timeout = _gateway_timeout if on_timeout is None else on_timeout
        require_app(app, "app")
        require_app(self._on_timeout, "on_timeout")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Serve one request. The app's own errors pass unchanged."""
        asked = read_timeout([(name, environ[key]) for name, key in _HEADER_KEYS if key in environ])
        path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        name = request_name(environ["REQUEST_METHOD"], path)
        budget = DeadlineBudget(min(asked, self._timeout), name=name)
        started = False
        body: Iterable[bytes] | None = None

        def start(*args: Any, **kwargs: Any) -> Callable[[bytes], object]:
            nonlocal started
            started = True
            budget.release()
            return start_response(*args, **kwargs)

        def run(_: object) -> None:
            nonlocal body  # not returned, since the report of a late result has no value
            result = self.app(environ, start)
            body = result if started else _Begun(result)

        try:
            report = budget.run(run)
        except BaseException:
            _close(body)
            raise
        if body is not None:
            return body
        if started:
            report.unwrap()  # so that the server does not pass half a response off as whole
        return self._on_timeout(environ, start_response)


class _Begun:
    """The body of an app that starts its response only when it is iterated, as a generator does."""

    def __init__(self, body: Iterable[bytes]) -> None:
        self._body = body
        try:
            rest = iter(body)
            self._chunks = chain(list(islice(rest, 1)), rest)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        _close(self._body)


def _close(body: object) -> None:
    if hasattr(body, "close"):
        body.close()


def _gateway_timeout(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    start_response("504 Gateway Timeout", list(TIMEOUT_HEADERS))
    return [] if environ["REQUEST_METHOD"] == "HEAD" else [TIMEOUT_BODY]
