"""No callback runs while SQLite waits for a lock, so its busy timeout must keep the deadline."""

import math
import sqlite3
from contextlib import suppress

_STEP = 5  # ms to which a cap is rounded up, so that a run of statements seldom changes it


class LockWaits:
    """The busy timeout of one connection, which `cap` lowers and `restore` puts back."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._usual: int | None = None  # read by the first `cap`
        self._current = 0

    def cap(self, seconds: float) -> None:
        """Let a wait take `seconds` at most. After the first call, it is safe in a callback."""
        if self._usual is None:
            self._usual = self._current = self._read()
        wanted = self._usual
        if seconds * 1000 < wanted:
            wanted = min(wanted, math.ceil(seconds * 1000 / _STEP) * _STEP)
        if wanted != self._current:
            self._current = wanted
            _compile_only(self._connection, f"PRAGMA busy_timeout = {wanted}")

    def restore(self) -> None:
        lowered = self._usual is not None and self._current != self._usual
        if lowered and self._read() == self._current:  # else the user has set it since
            self.cap(math.inf)

    def load_schema(self) -> None:
        """Read it now if it is free. A first statement would wait for it before any callback."""
        self.cap(0)
        _compile_only(self._connection, "SELECT 1 FROM sqlite_master")

    def _read(self) -> int:
        """In ms. Zero, which needs no cap, if an authorizer refuses or the connection is closed."""
        with suppress(sqlite3.DatabaseError):
            cursor = sqlite3.Cursor(self._connection)  # without the connection's row factory
            for (milliseconds,) in cursor.execute("PRAGMA busy_timeout").fetchall():
                return int(milliseconds)
        return 0


def _compile_only(connection: sqlite3.Connection, sql: str) -> None:
    """Unlike `execute`, this neither runs the statement nor caches it. Errors are ignored.

    `PRAGMA busy_timeout` acts when it is compiled.
    """
    with suppress(sqlite3.DatabaseError):
        connection(sql)
