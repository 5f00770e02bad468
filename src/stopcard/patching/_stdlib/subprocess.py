"""`subprocess.Popen`, and through it `run` and its kin."""

import _thread
import os
import subprocess
from contextlib import suppress
from typing import Any

from ..._blocks.current import current_token
from ..._blocks.scope import shield
from ..._blocks.wrapped import stop_behind
from ..._tokens.durations import SECOND
from ..._tokens.system import monotonic_ns, waits
from ..._tokens.token import Cancelled
from .._install import Function, Patch
from .._stoppable import is_in_force, stoppable
from .lookups import look_up
from .pipes import close_unsent, read_ahead, stoppable_stream, take_unread
from .readiness import wait_in_slices


def _checking_first(original: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if calls := stoppable():
            calls.check()  # rather than start a child, only to kill it half-way
        return original(*args, **kwargs)

    return run


def _init(original: Function) -> Function:
    def __init__(process: Any, /, *args: Any, **kwargs: Any) -> None:  # noqa: N807
        original(process, *args, **kwargs)
        if is_in_force():  # outside a block too, since a child may be read in a later one
            for name in ("stdin", "stdout", "stderr"):
                setattr(process, name, stoppable_stream(getattr(process, name)))

    return __init__


def _communicate(original: Function) -> Function:
    """With one output, it would read all of that, and drop it if its wait were then stopped."""

    def communicate(process: Any, input: Any = None, timeout: Any = None) -> Any:
        outputs = [each for each in (process.stdout, process.stderr) if each]
        is_simple = timeout is None and not process.stdin and not process._communication_started
        if is_simple and len(outputs) == 1 and stoppable() and read_ahead(*outputs):
            process.wait()
        return original(process, input, timeout)

    return communicate


def _save_input(original: Function) -> Function:
    """`communicate` calls this just before it reads the descriptors, past their streams."""

    def save_input(process: Any, input: Any) -> None:
        original(process, input)
        for stream, chunks in process._fileobj2output.items():
            if unread := take_unread(stream):
                chunks.append(unread)

    return save_input


def _stdin_write(original: Function) -> Function:
    """Windows cannot poll a pipe, so the write is left to a thread, as a lookup is."""

    def write(process: Any, input: Any) -> Any:
        if not input or (calls := stoppable()) is None:
            return original(process, input)
        return look_up(calls, lambda: original(process, input))

    return write


def _wait(original: Function) -> Function:
    """Beneath `wait`, which gives the child a moment to end after Ctrl-C."""

    def wait(process: Any, timeout: Any) -> Any:
        def has_ended(seconds: float) -> bool:
            # With a timeout, the original looks once in a while. A young child needs closer looks.
            with suppress(subprocess.TimeoutExpired), shield(None):
                original(process, min(seconds, (monotonic_ns() - began) / SECOND / 8))
            return process.returncode is not None

        began = monotonic_ns()
        if not waits(timeout) or (calls := stoppable()) is None or has_ended(0):
            return original(process, timeout)
        if not wait_in_slices(calls, has_ended, timeout):
            raise subprocess.TimeoutExpired(process.args, timeout)
        return process.returncode

    return wait


def killing_on_a_stop(original: Function) -> Function:
    def __exit__(process: Any, kind: Any, error: Any, traceback: Any) -> Any:  # noqa: N807
        if not is_in_force():
            return original(process, kind, error, traceback)
        if _is_a_stop(error):
            return _kill_and_reap(process)
        try:
            return original(process, kind, error, traceback)
        except Cancelled:
            _kill_and_reap(process)
            raise

    return __exit__


def _is_a_stop(error: BaseException | None) -> bool:
    if error is None or isinstance(error, KeyboardInterrupt):
        return False
    if isinstance(error, Cancelled):
        return True
    if isinstance(error, Exception):
        return stop_behind(error, current_token()) is not None
    return current_token().requested  # as in an interrupted task


def _kill_and_reap(process: Any) -> None:
    process.kill()
    close_pipes(process.stdin, process.stdout, process.stderr)
    with shield(None):
        process.wait()


def close_pipes(stdin: Any, *outputs: Any) -> None:
    """Close the pipes of a child that was stopped, without waiting for whoever else holds them."""

    def close() -> None:
        for output in filter(None, outputs):
            output.close()
        if stdin is not None:
            close_unsent(stdin)

    if os.name == "nt":  # where a pipe cannot close while a thread is blocked in it
        _thread.start_new_thread(close, ())
    else:
        close()


PATCHES = [
    Patch("subprocess:run", _checking_first),
    Patch("subprocess:call", _checking_first),
    Patch("subprocess:Popen.__init__", _init),
    Patch("subprocess:Popen.communicate", _communicate),
    Patch("subprocess:Popen._wait", _wait),
    Patch("subprocess:Popen.__exit__", killing_on_a_stop),
    Patch("subprocess:Popen._stdin_write", _stdin_write)
    if os.name == "nt"
    else Patch("subprocess:Popen._save_input", _save_input),
]
