"""urllib3, which requests and boto3 are built on.

The patches of the standard library stop its calls. These keep its pool and a cut body right.
"""

import sys
from collections.abc import Generator
from typing import Any

from ..._blocks.current import check
from ..._tokens.token import Cancelled
from .._install import Function, Library, Patch
from .._stoppable import OwnCalls


def _get_conn(original: Function) -> Function:
    """After any error but `EmptyPoolError`, `urlopen` gives back a slot that was never taken."""

    def disguise_a_stop(pool: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(pool, *args, **options)
        except Cancelled as stop:
            raise _errors().EmptyPoolError(pool, "stopped waiting for a connection") from stop

    return disguise_a_stop


def _urlopen(original: Function) -> Function:
    def reveal_a_stop(*args: Any, **options: Any) -> Any:
        try:
            return original(*args, **options)
        except _errors().EmptyPoolError as error:
            if not isinstance(stop := error.__cause__, Cancelled):
                raise
        raise stop

    return reveal_a_stop


def read_as_own_calls(response: Any) -> None:
    """Have each later read of urllib3's `response` count as one of `OwnCalls`."""
    response._stopcard_own = True


def _read(original: Function) -> Function:
    return lambda response, *args, **options: _take(response, original, response, *args, **options)


def _read_chunked(original: Function) -> Function:
    def read_chunked(response: Any, *args: Any, **options: Any) -> Generator[bytes, None, None]:
        chunks = original(response, *args, **options)
        try:
            while (chunk := _take(response, next, chunks, None)) is not None:
                yield chunk
        finally:
            chunks.close()

    return read_chunked


def _stream(original: Function) -> Function:
    """`stream` takes a closed body for a finished one, without a read."""

    def stream(response: Any, *args: Any, **options: Any) -> Any:
        _require_whole(response)
        return original(response, *args, **options)

    return stream


def _take(response: Any, read: Function, /, *args: Any, **options: Any) -> Any:
    """Read from the body of `response`. After a stop, urllib3 would report the body's end."""
    _require_whole(response)
    try:
        if not hasattr(response, "_stopcard_own"):
            return read(*args, **options)
        with OwnCalls():
            return read(*args, **options)
    except Cancelled:
        response._stopcard_cut = True
        raise


def _require_whole(response: Any) -> None:
    if hasattr(response, "_stopcard_cut"):
        check()
        raise _errors().ProtocolError("the body was cut short by a stop")


def _errors() -> Any:
    return sys.modules["urllib3.exceptions"]


PATCHES = Library(
    "urllib3",
    oldest="1.26.13",
    otherwise="a stop may add a slot to its pool, and a body that was cut may read as whole",
).patches(
    Patch("urllib3.connectionpool:HTTPConnectionPool._get_conn", _get_conn),
    Patch("urllib3.connectionpool:HTTPConnectionPool.urlopen", _urlopen),
    Patch("urllib3.response:HTTPResponse.read", _read),
    Patch("urllib3.response:HTTPResponse.read1", _read, optional=True),
    Patch("urllib3.response:HTTPResponse.read_chunked", _read_chunked),
    Patch("urllib3.response:HTTPResponse.stream", _stream),
)
