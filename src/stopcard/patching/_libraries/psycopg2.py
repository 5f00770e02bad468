"""psycopg2's connect, which nothing can interrupt. Its statements are in `dbapi`."""

from typing import Any

from .._install import Library, Patch
from .._stdlib.lookups import look_up
from .._stoppable import stoppable


def _connect(original: Any) -> Any:
    def connect(*args: Any, **options: Any) -> Any:
        if (calls := stoppable()) is None:
            return original(*args, **options)
        made, abandoned = [], False

        def make() -> Any:
            made.append(connection := original(*args, **options))
            if abandoned:
                connection.close()
            return connection

        try:
            return look_up(calls, make)  # like a name lookup, it is left to finish
        except BaseException:
            abandoned = True
            for connection in made:
                connection.close()
            raise

    return connect


PATCHES = Library("psycopg2", oldest="2.9.5", otherwise="its connect will not be stopped").patches(
    Patch("psycopg2:_connect", _connect, aliases=False)
)
