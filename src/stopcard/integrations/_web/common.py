"""The arguments and the answer that every middleware shares."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..._tokens.arguments import require_plain_callable
from ..._tokens.durations import Duration, least, positive_ns, to_ns
from .headers import GRAMMARS, read_timeout

Timeout = Duration | Callable[[Any], Duration | None]

READ_METHODS = ("GET", "HEAD")
TIMEOUT_BODY = b"Gateway Timeout"
TIMEOUT_HEADERS = (
    ("content-type", "text/plain; charset=utf-8"),
    ("content-length", str(len(TIMEOUT_BODY))),
)

_ENVIRON_KEYS = [(name, "HTTP_" + name.upper().replace("-", "_")) for name in GRAMMARS]


class Limits:
    """Decides each request's limit, from `timeout` and the client's headers."""

    def __init__(
        self, timeout: Timeout, header_methods: Iterable[str], name: str = "timeout"
    ) -> None:
        self._name = name
        self._header_methods = method_names(header_methods, "header_methods")
        self._choose = timeout if callable(timeout) else None
        if self._choose is None:
            self._fixed = positive_ns(timeout, name)
        else:
            require_plain_callable(timeout, name)

    def of(self, request: object, method: str, headers: list[tuple[str, str]]) -> int | None:
        """In nanoseconds, or None. `request` is what a `timeout` function is given."""
        limit: int | None
        if self._choose is None:
            limit = self._fixed
        elif (chosen := self._choose(request)) is None:
            limit = None
        else:
            limit = positive_ns(chosen, f"the result of {self._name}")
        if headers and method in self._header_methods:
            return least(limit, to_ns(read_timeout(headers), "a header"))
        return limit


def timeout_headers(environ: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, environ[key]) for name, key in _ENVIRON_KEYS if key in environ]


def method_names(methods: Iterable[str], name: str) -> frozenset[str]:
    if isinstance(methods, Iterable) and not isinstance(methods, str):
        names = list(methods)
        if all(isinstance(each, str) for each in names):
            return frozenset(each.upper() for each in names)
    raise TypeError(f"{name} must be a collection such as ['GET'], not {methods!r}")


def require_app(app: object, name: str) -> None:
    if not callable(app):
        raise TypeError(f"{name} must be an application, not {app!r}")
