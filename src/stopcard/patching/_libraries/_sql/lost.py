"""A transaction that a stop has spoiled must not seem to commit.

After a failed statement, PostgreSQL, `atomic` and a `Session` all roll back at the end in silence,
since the program has seen the error. It has not when an optional stage drops the stop. So each
driver and framework here raises an error of its own, with this message.
"""

LOST = (
    "this transaction was rolled back, since a stop had ended one of its statements. To go on "
    "after a stop, run that statement outside the transaction, or in a savepoint (unless it is a "
    "write on SQLite)"
)
