"""A time limit around each request of a Django site, under WSGI or ASGI."""

# mypy: disable-error-code="import-untyped"

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ._web.frameworks import meet_frameworks
from ._web.headers import Limits, headers_in, method_names
from ._web.request import TIMEOUT_BODY, TIMEOUT_HEADERS, RequestBoundary

__all__ = ["DeadlineMiddleware"]


class DeadlineMiddleware:
    """Limit the view, and the middleware listed after this one, to `STOPCARD_TIMEOUT` seconds.

        MIDDLEWARE = ["stopcard.integrations.django.DeadlineMiddleware", ...]
        STOPCARD_TIMEOUT = 5

    The setting may be a function of the request, which gives a duration or None for no limit. A
    request that it stops is logged, and answered with a 504. A response that is merely late is
    sent. A subclass can change `header_methods`, `disconnect_methods` and `on_timeout`.

    Raises `ImproperlyConfigured` unless the setting is a function, or positive and finite.
    """

    sync_capable = async_capable = True

    header_methods: Iterable[str] = ()
    """The methods for which a request's headers can shorten its limit."""

    disconnect_methods: Iterable[str] = ()
    """The methods for which, under ASGI, a client that hangs up stops a sync view."""

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        timeout = getattr(settings, "STOPCARD_TIMEOUT", None)
        try:
            self._limits = Limits(timeout, self.header_methods, "STOPCARD_TIMEOUT")  # type: ignore[arg-type]
            self._disconnect_methods = method_names(self.disconnect_methods, "disconnect_methods")
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(str(error)) from None
        meet_frameworks(in_tasks=True)
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request, self.get_response)
        if isinstance(request, ASGIRequest):
            # A sync middleware further in has put this one in a thread. Only from a task can it
            # interrupt an async view.
            return async_to_sync(self._call_async)(request, sync_to_async(self.get_response))
        boundary = self._boundary(request)
        with boundary as in_time:
            if in_time:
                try:
                    response = self.get_response(request)
                finally:
                    boundary.name_by(_route(request))
                if boundary.begin_response():
                    return response
        return self._answer(request, boundary)

    def on_timeout(self, request: HttpRequest) -> HttpResponseBase:
        """The response to a request that was stopped. It is made outside the limit."""
        return HttpResponse(TIMEOUT_BODY, status=504, headers=dict(TIMEOUT_HEADERS))

    async def _call_async(
        self, request: HttpRequest, get_response: Callable[[HttpRequest], Any]
    ) -> Any:
        boundary = self._boundary(request)
        with boundary as in_time:
            if in_time:
                try:
                    response = await get_response(request)
                except asyncio.CancelledError:
                    if request.method not in self._disconnect_methods:
                        # Django cancels on a hang-up. If that left the boundary now, it would stop
                        # a view's thread between two writes. This call has its turn after the view.
                        await sync_to_async(lambda: None)()
                    raise
                finally:
                    boundary.name_by(_route(request))
                if boundary.begin_response():
                    return response
        # In a thread, where a subclass may use the database.
        return await sync_to_async(self._answer)(request, boundary)

    def _boundary(self, request: HttpRequest) -> RequestBoundary:
        method = request.method or ""
        limit = self._limits.of(request, method, lambda request: headers_in(request.META))
        return RequestBoundary(method, request.path, limit)

    def _answer(self, request: HttpRequest, boundary: RequestBoundary) -> HttpResponseBase:
        boundary.log_stop()
        response = self.on_timeout(request)
        response._has_been_logged = True  # or Django would log it too
        return response


def _route(request: HttpRequest) -> str | None:
    if (match := request.resolver_match) is None:
        return None
    prefix = request.path.removesuffix(request.path_info)
    return f"{prefix}/{match.route.removeprefix('^').removesuffix('$')}"
