"""What the ASGI and the WSGI middleware share."""

import math
from datetime import timedelta
from numbers import Real
from urllib.parse import quote

TIMEOUT_BODY = b"Gateway Timeout"
TIMEOUT_HEADERS = (
    ("content-type", "text/plain; charset=utf-8"),
    ("content-length", str(len(TIMEOUT_BODY))),
)


def limit_in_seconds(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real | float):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}")
    if not 1e-9 <= float(seconds) < math.inf:
        raise ValueError(f"timeout must be positive and finite, not {timeout!r}")
    return float(seconds)


def require_app(app: object, name: str) -> None:
    if not callable(app):
        raise TypeError(f"{name} must be an application, not {app!r}")


def request_name(method: str, path: str) -> str:
    """The name of a request's report. It goes into logs, so it has no control characters."""
    name = f"{method} {path}"
    return name if name.isprintable() else quote(name, " /", errors="backslashreplace")
