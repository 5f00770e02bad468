"""Keeps the pools of urllib3 and httpcore right when a `Cancelled` passes through them.

Each function wraps the library's method of the same name. The client classes apply them to their
own pools, and `patch_blocking` to the library's classes; both together do no harm.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stopcard import Cancelled, check, shield

Method = Callable[..., Any]


def get_conn(method: Method) -> Method:
    """After any error but `EmptyPoolError`, `urlopen` gives back a slot that was never taken."""

    def disguise_a_stop(pool: Any, *args: Any, **options: Any) -> Any:
        try:
            return method(pool, *args, **options)
        except Cancelled as stop:
            from urllib3.exceptions import EmptyPoolError

            raise EmptyPoolError(pool, "stopped while waiting for a connection") from stop

    return disguise_a_stop


def urlopen(method: Method) -> Method:
    """Raises the stop that `get_conn` disguised."""

    def reveal_a_stop(pool: Any, *args: Any, **options: Any) -> Any:
        try:
            return method(pool, *args, **options)
        except Exception as error:
            from urllib3.exceptions import EmptyPoolError

            stop = error.__cause__
            if not (isinstance(error, EmptyPoolError) and isinstance(stop, Cancelled)):
                raise
        raise stop

    return reveal_a_stop


def error_catcher(method: Method) -> Method:
    """It is around each read of a body. After a stop, the next would report the body's end."""

    @contextmanager
    def remember_a_stop(response: Any) -> Iterator[None]:
        _require_whole(response)
        try:
            with method(response):
                yield
        except Cancelled:
            response._stopcard_cut = True
            raise

    return remember_a_stop


def stream(method: Method) -> Method:
    """It does not read a closed body at all."""

    def refuse_a_cut_body(response: Any, *args: Any, **options: Any) -> Any:
        _require_whole(response)
        return method(response, *args, **options)

    return refuse_a_cut_body


def _require_whole(response: Any) -> None:
    if getattr(response, "_stopcard_cut", False):
        from urllib3.exceptions import ProtocolError

        check()
        raise ProtocolError("the body was cut short by a stop")


def assign_requests_to_connections(method: Method) -> Method:
    """A request that gives up just as it is handed a new connection, or while one is being set up,
    leaves it busy for ever. That is the usual case when one stop ends several requests.
    """

    def take_back_lost_slots(pool: Any) -> Any:
        lost = take_unused(pool, lambda each: not (each.is_idle() and each.is_available()))
        return lost + method(pool)

    return take_back_lost_slots


def take_unused(pool: Any, unwanted: Callable[[Any], bool]) -> list[Any]:
    """Remove the unwanted connections that no request has. Return those that are still to close."""
    used = {request.connection for request in pool._requests}
    taken = [each for each in pool._connections if each not in used and unwanted(each)]
    for each in taken:
        pool._connections.remove(each)
    return [each for each in taken if not each.is_closed()]


def has_expired(method: Method) -> Method:
    """httpcore 1.0 sees that a connection is idle, and then takes a readable socket for a hang-up.
    By then it may hold the answer to another thread's request, which would fail.
    """
    return lambda connection: method(connection) and connection.is_idle()


def aclose(method: Method) -> Method:
    """For any of httpcore's async closes: its own shield lets asyncio's cancel through."""

    async def shielded(*args: Any, **options: Any) -> None:
        with shield(None):
            await method(*args, **options)

    return shielded
