"""pymemcache, which tidies up after a call only in `except Exception`.

A deadline needs no patch, since `Interrupted` is an `Exception`. A cancel would leave a client with
its broken socket, and would cost a pool one slot for good. A closed client connects again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._tokens.token import Cancelled
from .._install import Function, Library, Patch
from .._stdlib.sockets import closing_on_a_stop


def _free_the_slot_after_a_stop(original: Function) -> Function:
    @contextmanager
    def get_and_release(pool: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(pool, *args, **kwargs) as client:
            try:
                yield client
            except Cancelled:
                pool.destroy(client)
                raise

    return get_and_release


PATCHES = Library(
    "pymemcache", oldest="3.5.0", otherwise="a cancel will break a client, or shrink its pool"
).patches(
    Patch("pymemcache.client.base:Client._fetch_cmd", closing_on_a_stop),
    Patch("pymemcache.client.base:Client._store_cmd", closing_on_a_stop),
    Patch("pymemcache.client.base:Client._misc_cmd", closing_on_a_stop),
    Patch("pymemcache.pool:ObjectPool.get_and_release", _free_the_slot_after_a_stop),
)
