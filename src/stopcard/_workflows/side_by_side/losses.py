"""What a group neither returns nor raises, but nobody should miss."""

from collections.abc import Sequence

from ..._tokens import log
from ..._tokens.errors import errors_in
from .call import Call

_NAMED = 4


def log_losses(title: str, calls: Sequence[Call], told: Sequence[Call] = ()) -> None:
    """Log each call's error and commit, except for the calls whose outcome the caller is `told`."""
    for call in calls:
        if call in told:
            continue
        if (error := errors_in(call.error)) is not None:
            log.warning(
                "call %r of %s failed, and its error is not raised", call.name, title, error=error
            )
        if call.commit is not None:
            log.warning(
                "the result of call %r of %s is not used, but %s",
                call.name,
                title,
                str(call.commit),
            )


def name_some(calls: Sequence[Call]) -> str:
    """`'a', 'b' and 'c'`, cut short if there are many."""
    names = [repr(call.name) for call in calls[:_NAMED]]
    last = f"{len(calls) - _NAMED:,} more" if len(calls) > _NAMED else names.pop()
    return f"{', '.join(names)} and {last}" if names else last
