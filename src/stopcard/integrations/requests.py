"""A requests session whose requests stop on the current token.

One limit covers the pool, the connect, retries, redirects and the body:

    with Session() as session, DeadlineBudget(2):
        session.get(url)
"""

from typing import Any
from urllib.parse import urlsplit

try:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import HTTPResponse
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the requests extra: pip install 'stopcard[requests]'", name=error.name
    ) from error

from .._tokens.arguments import require_bool
from ..patching._install import Function, Patch, install
from ..patching._libraries.urllib3 import read_as_own_calls
from ._http_clients import install_patches, send_as_own_call, time_to_tell
from ._web.headers import HEADER, TimeLeft

__all__ = ["Session"]


class Session(requests.Session):
    """A `requests.Session` that stops as if under `patch_blocking`. `options` are `HTTPAdapter`'s.

    A stop raises `Interrupted` or `Cancelled`. A streamed body follows the token that is current
    when it is read. With `propagate=True`, each request to the first origin has the time left in
    `X-Request-Timeout`.
    """

    __attrs__ = [*requests.Session.__attrs__, "_propagate"]  # noqa: RUF012

    def __init__(self, *, propagate: bool = False, **options: Any) -> None:
        super().__init__()
        self._propagate = require_bool(propagate, "propagate")
        for prefix in ("https://", "http://"):
            self.mount(prefix, HTTPAdapter(**options))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Like `requests.Session.send`. Raises `Interrupted` or `Cancelled` on a stop."""
        if self._propagate and isinstance(request, requests.PreparedRequest):
            request = _with_time_left(request)
        response = send_as_own_call(super().send, request, **options)
        if isinstance(response.raw, HTTPResponse):
            read_as_own_calls(response.raw)
        return response

    def rebuild_auth(
        self, prepared_request: requests.PreparedRequest, response: requests.Response
    ) -> None:
        """Also keeps the time left from following a redirect to another origin."""
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        if self._propagate:
            vars(prepared_request)["_stopcard_origin"] = _first_origin(response.request)
            if isinstance(prepared_request.headers.get(HEADER), TimeLeft):
                del prepared_request.headers[HEADER]


def _with_time_left(request: requests.PreparedRequest) -> requests.PreparedRequest:
    value = time_to_tell(request.headers.get(HEADER))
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


def _refreshing_time_left(original: Function) -> Function:
    """urllib3's retries, and a wait for its pool, use time after the header has been written."""

    def request(connection: Any, *args: Any, **options: Any) -> Any:
        if (headers := options.get("headers")) and isinstance(headers.get(HEADER), TimeLeft):
            options["headers"] = headers = headers.copy()
            del headers[HEADER]
            if value := time_to_tell():
                headers[HEADER] = value
        return original(connection, *args, **options)

    return request


install_patches("urllib3", "pyopenssl")
install([Patch("urllib3.connection:HTTPConnection.request", _refreshing_time_left)])
