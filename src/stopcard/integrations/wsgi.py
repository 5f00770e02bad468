"""A time limit around each request of a WSGI application."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .._tokens.arguments import require_callable
from ._web.frameworks import meet_frameworks
from ._web.headers import Limits, Timeout, headers_in
from ._web.request import TIMEOUT_BODY, TIMEOUT_HEADERS, RequestBoundary, serving

__all__ = ["DeadlineMiddleware"]


class DeadlineMiddleware:
    """Limit each request to `timeout` seconds, until the app calls `start_response`.

        app.wsgi_app = DeadlineMiddleware(app.wsgi_app, timeout=5)

    `timeout` may be a function of the environ, which gives a duration or None for no limit. A
    request that it stops is logged, and answered with a 504 or by the WSGI app `on_timeout`. A
    response that is merely late is sent. For `header_methods`, a header can shorten the limit.

    Raises `ValueError` unless `timeout` is positive and finite, and `TypeError` for an argument of
    the wrong type.
    """

    def __init__(
        self,
        app: WSGIApplication,
        timeout: Timeout,
        *,
        on_timeout: WSGIApplication | None = None,
        header_methods: Iterable[str] = (),
    ) -> None:
        self.app = app
        self._limits = Limits(timeout, header_methods, "timeout")
        self._on_timeout = _gateway_timeout if on_timeout is None else on_timeout
        require_callable(app, "app")
        require_callable(self._on_timeout, "on_timeout")
        meet_frameworks(in_tasks=False)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Serve one request. The app's own errors pass unchanged."""
        method = environ["REQUEST_METHOD"]
        path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        request = RequestBoundary(method, path, self._limits.of(environ, method, headers_in))
        started = False
        body: Iterable[bytes] | None = None

        def start(*args: Any, **kwargs: Any) -> Callable[[bytes], object]:
            nonlocal started
            if not request.begin_response():
                return lambda data: request.check()
            started = True
            return start_response(*args, **kwargs)

        undo = serving.set(request)
        try:
            with request as in_time:
                if in_time:
                    result = self.app(environ, start)
                    body = result if started else _Begun(result)
            if body is not None and (started or request.stop is None):
                sent, body = body, None
                request.owe(None)  # the framework cleans up when the server closes the body
                return sent
        finally:
            try:
                _close(body)
            finally:
                serving.reset(undo)
                if request.debt is not None:
                    request.debt()
        if started and request.stop is not None:
            request.stop.unwrap()  # so that the server does not pass half a response off as whole
        request.log_stop()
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
