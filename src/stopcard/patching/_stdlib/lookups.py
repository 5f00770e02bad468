"""The resolver's functions in `socket`."""

from functools import partial
from typing import Any

from .._install import Function, Patch
from .._stoppable import stoppable
from .abandoned import is_name, look_up


def _by_name(original: Function) -> Function:
    by_anything = _by_anything(original)

    def lookup(*args: Any, **kwargs: Any) -> Any:
        host = args[0] if args else kwargs.get("host")
        return (by_anything if is_name(host) else original)(*args, **kwargs)

    return lookup


def _by_anything(original: Function) -> Function:
    def lookup(*args: Any, **kwargs: Any) -> Any:
        if (calls := stoppable()) is None:
            return original(*args, **kwargs)
        return look_up(calls, partial(original, *args, **kwargs))

    return lookup


PATCHES = [
    Patch("socket:getaddrinfo", _by_name),
    Patch("socket:gethostbyname", _by_name),
    Patch("socket:gethostbyname_ex", _by_anything),
    Patch("socket:gethostbyaddr", _by_anything),
    Patch("socket:getnameinfo", _by_anything),
]
