"""A requests session whose requests stop on the current token.

One limit covers the pool, the connect, retries, redirects and the body:

    with Session() as session, DeadlineBudget(2):
        session.get(url)
"""

import weakref
from typing import Any
from urllib.parse import urlsplit

try:
    import requests
    from requests.adapters import BaseAdapter, HTTPAdapter

    from ._clients.urllib3 import adopt
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the requests extra: pip install 'stopcard[requests]'", name=error.name
    ) from error

from stopcard import CancellationToken, as_cancellation

from .._tokens.arguments import require_bool
from ._clients.extending import parts_of
from ._web.headers import HEADER, TimeLeft, time_left

__all__ = ["Session"]


class Session(requests.Session):
    """A `requests.Session` that raises `Cancelled` on a stop. `options` are `HTTPAdapter`'s.

    A stop ends a wait for the pool, a connect, a handshake, a write, a read or a retry's backoff,
    and closes that connection. The same goes for any `HTTPAdapter` that is mounted later. A
    streamed body follows the token that is current when it is read. With `propagate=True`, each
    request to the first origin has the time left in `X-Request-Timeout`.
    """

    __attrs__ = [*requests.Session.__attrs__, "_propagate"]  # noqa: RUF012

    def __init__(self, *, propagate: bool = False, **options: Any) -> None:
        super().__init__()
        self._propagate = require_bool(propagate, "propagate")
        for prefix in ("https://", "http://"):
            self.mount(prefix, HTTPAdapter(**options))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Like `requests.Session.send`. Raises `Cancelled` on a stop."""
        with as_cancellation(requests.ConnectionError, requests.Timeout) as token:
            if isinstance(request, requests.PreparedRequest):  # or else the base class refuses it
                if not _adopt(self.get_adapter(request.url or "")):
                    options["timeout"] = _capped(options.get("timeout"), token)
                if self._propagate:
                    request = _with_time_left(request)
            return super().send(request, **options)

    def rebuild_auth(
        self, prepared_request: requests.PreparedRequest, response: requests.Response
    ) -> None:
        """Also keeps the time left from following a redirect to another origin."""
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        if self._propagate:
            vars(prepared_request)["_stopcard_origin"] = _first_origin(response.request)
            if isinstance(prepared_request.headers.get(HEADER), TimeLeft):
                del prepared_request.headers[HEADER]


def _adopt(adapter: BaseAdapter) -> bool:
    """Change the pools of `adapter`, and of any that it holds. Return whether urllib3 has them."""
    adapters = (
        [adapter] if type(adapter) is HTTPAdapter else [adapter, *parts_of(adapter, BaseAdapter)]
    )
    on_urllib3 = [each for each in adapters if isinstance(each, HTTPAdapter)]
    for each in on_urllib3:
        _adopt_pools(each)
    return bool(on_urllib3)


def _adopt_pools(adapter: HTTPAdapter) -> None:
    if "get_connection_with_tls_context" not in vars(adapter):
        kind = type(adapter)
        ref = weakref.ref(adapter)  # with a cycle, a dropped session would keep its sockets open

        def get_pool(*args: Any, **options: Any) -> object:
            pool = kind.get_connection_with_tls_context(ref(), *args, **options)  # type: ignore[arg-type]
            adopt(pool)
            return pool

        vars(adapter)["get_connection_with_tls_context"] = get_pool  # pickling leaves this out


def _capped(timeout: Any, token: CancellationToken) -> Any:
    if isinstance(timeout, tuple):
        return tuple(_capped(each, token) for each in timeout)
    if token.remaining is None or not isinstance(timeout, int | float | None):
        return timeout
    return token.as_timeout(timeout)


def _with_time_left(request: requests.PreparedRequest) -> requests.PreparedRequest:
    value = time_left(request.headers.get(HEADER))
    if value and _first_origin(request) == _origin(request):
        request = request.copy()
        request.headers[HEADER] = value
    return request


def _origin(request: requests.PreparedRequest) -> object:
    url = urlsplit(request.url or "")
    default = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return url.scheme, url.netloc.rpartition("@")[2].lower().removesuffix(default)


def _first_origin(request: requests.PreparedRequest) -> object:
    return vars(request).get("_stopcard_origin") or _origin(request)
