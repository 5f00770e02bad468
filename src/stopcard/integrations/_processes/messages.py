"""A call and its outcome on their way between processes, and what to say if they cannot go."""

import pickle
import traceback
from collections.abc import Callable
from inspect import iscoroutine
from multiprocessing.reduction import ForkingPickler
from typing import Any


class ChildTraceback(Exception):
    """The cause of an error from another process: its traceback there, as text."""


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # of a `partial`
    return getattr(fn, "__qualname__", type(fn).__qualname__) + "()"


def pack_call(fn: Callable[..., object], args: tuple[Any, ...]) -> bytes:
    try:
        return bytes(ForkingPickler.dumps((fn, args)))
    except Exception as error:
        raise pickle.PicklingError(
            f"{name_of(fn)} or an argument cannot be pickled, as another process needs it to be "
            f"({error}). A function must be defined at the top level of a module"
        ) from error


def unpack_call(call: bytes) -> Any:
    try:
        return pickle.loads(call)
    except Exception as error:
        raise pickle.UnpicklingError(
            f"the new process cannot load the function or an argument ({error}). A function must "
            "be defined at the top level of a module that can be imported"
        ) from error


def pack_reply(work: Callable[[], object]) -> bytes:
    """Do `work`, and pickle its result or its error."""
    trace = None
    try:
        outcome = work()
        if iscoroutine(outcome):
            outcome.close()
            raise TypeError("fn is async: pass a plain function that calls asyncio.run()")
    except BaseException as error:
        outcome, trace = error, "\n" + traceback.format_exc().rstrip()
    try:
        # Twice, so that the traceback arrives even if the error cannot be loaded.
        return pickle.dumps((pickle.dumps(outcome), trace))
    except Exception as error:
        what = f"{'result' if trace is None else 'error'}, a {type(outcome).__qualname__},"
        failure = pickle.PicklingError(f"the function's {what} cannot be pickled ({error})")
        return pickle.dumps(
            (pickle.dumps(failure), trace or "\n" + traceback.format_exc().rstrip())
        )


def unpack_reply(reply: bytes, name: str) -> Any:
    """Return the result, or raise the error."""
    pickled, trace = pickle.loads(reply)
    try:
        outcome = pickle.loads(pickled)
    except Exception as error:
        problem = f"the {'result' if trace is None else 'error'} of {name} cannot be unpickled"
        cause = error if trace is None else ChildTraceback(trace)
        raise pickle.UnpicklingError(f"{problem} ({error})") from cause
    if trace is not None:
        raise outcome from ChildTraceback(trace)
    return outcome
