"""One interface to the connections of psycopg and psycopg2, neither of which is imported here."""

import sys
from typing import Any

from .postgres_cancel import Send, for_psycopg, for_psycopg2

# Values of libpq's `PQtransactionStatus`, which another thread may read during a statement.
IDLE, RUNNING, IN_TRANSACTION, FAILED, CLOSED = range(5)
BETWEEN_STATEMENTS = (IDLE, IN_TRANSACTION, FAILED)


class Psycopg:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def status(self) -> int:
        return int(self.connection.pgconn.transaction_status)

    def can_set_savepoint(self) -> bool:
        return self.status() == IN_TRANSACTION and not self.connection.pgconn.pipeline_status

    def prepare_cancel(self) -> Send:
        return for_psycopg(self.connection.pgconn)

    def close(self) -> None:
        self.connection.pgconn.finish()  # its own `close` may be async, or give it to a pool


class Psycopg2:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def status(self) -> int:
        return CLOSED if self.connection.closed else int(self.connection.get_transaction_status())

    def can_set_savepoint(self) -> bool:
        return self.status() == IN_TRANSACTION

    def prepare_cancel(self) -> Send:
        return for_psycopg2(self.connection)

    def close(self) -> None:
        self.connection.close()


Driver = Psycopg | Psycopg2


def driver_for(connection: object) -> Driver | None:
    """None unless it is a blocking connection of one of the two."""
    if isinstance(connection, getattr(sys.modules.get("psycopg"), "Connection", ())):
        return Psycopg(connection)
    if isinstance(connection, getattr(sys.modules.get("psycopg2._psycopg"), "connection", ())):
        return Psycopg2(connection)
    return None
