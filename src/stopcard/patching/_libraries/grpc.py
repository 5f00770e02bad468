"""grpcio's threaded stubs: a call tells its server the time left, and a stop cancels it."""

from contextlib import ExitStack, suppress
from contextvars import copy_context
from copy import copy
from types import SimpleNamespace
from typing import Any

from ..._blocks.block import OUTSIDE, current_block, make_current
from ..._tokens.lowlevel import descends_from
from ..._tokens.token import CancellationToken, Cancelled
from ..._waits.guard import Take
from .._install import Function, Library, Patch
from .._stoppable import stoppable_throughout

_CANCELLED = 1  # gRPC's status code
_LONGEST = 1e8  # seconds: gRPC takes a deadline that is centuries away for one that has passed


def _carry_the_time_left(original: Function) -> Function:
    def deadline(timeout: float | None) -> Any:
        if (calls := stoppable_throughout()) is not None:
            with suppress(Cancelled):  # `calls.check` raises the right kind of stop
                if (left := _without_idle_limits(calls.token).as_timeout() or _LONGEST) < _LONGEST:
                    timeout = left if timeout is None else min(timeout, left)
            calls.check()
        return original(timeout)

    return deadline


def _without_idle_limits(token: CancellationToken) -> CancellationToken:
    """An idle limit is for one item, and would cut a healthy stream short."""
    for block in current_block().chain():
        if block.owner is Take and descends_from(token, block.token):
            token = block.outer.token
    return token


def _cancel_a_blocking_call(original: Function) -> Function:
    """The call waits in C, and only the channel that starts it gets to see it."""

    def blocking(method: Any, *args: Any, **kwargs: Any) -> Any:
        if (calls := stoppable_throughout()) is None:
            return original(method, *args, **kwargs)

        def start(*args: Any) -> Any:
            call = method._channel.segregated_call(*args)
            until_done.enter_context(calls.token.register(lambda: call.cancel(_CANCELLED, "")))
            return call

        watched = copy(method)
        watched._channel = SimpleNamespace(segregated_call=start)
        with ExitStack() as until_done:
            state, call = original(watched, *args, **kwargs)
        if state.code.name != "OK":
            calls.check()
        return state, call

    return blocking


def _cancel_a_stopped_wait(original: Function) -> Function:
    """The wait is on a `Condition`, so a stop ends it, but would leave the call running."""

    def wait(call: Any, *args: Any, **kwargs: Any) -> Any:
        calls = stoppable_throughout()
        try:
            return original(call, *args, **kwargs)
        except Cancelled:
            call.cancel()
            raise
        except Exception as error:
            if calls is not None and error is call:  # the deadline that it carried may come first
                calls.check()
            raise

    return wait


def _follow_no_block(original: Function) -> Function:
    """gRPC's threads copy their maker's context, although one serves all the calls of a channel."""

    def make_thread(*args: Any, **kwargs: Any) -> None:
        (context := copy_context()).run(make_current, OUTSIDE)
        context.run(original, *args, **kwargs)

    return make_thread


PATCHES = Library(
    "grpcio",
    oldest="1.49.1",
    otherwise="its calls will not carry the time left, or be cancelled",
    needs=["grpc._channel:_UnaryUnaryMultiCallable._channel", "grpc._channel:_RPCState.code"],
).patches(
    Patch("grpc._channel:_deadline", _carry_the_time_left, aliases=False),
    Patch("grpc._channel:_UnaryUnaryMultiCallable._blocking", _cancel_a_blocking_call),
    Patch("grpc._channel:_StreamUnaryMultiCallable._blocking", _cancel_a_blocking_call),
    Patch("grpc._channel:_Rendezvous.__next__", _cancel_a_stopped_wait),
    Patch("grpc._channel:_MultiThreadedRendezvous.result", _cancel_a_stopped_wait),
    Patch("grpc._cython.cygrpc:ForkManagedThread.__init__", _follow_no_block),
)
