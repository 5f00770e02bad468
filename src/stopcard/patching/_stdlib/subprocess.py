"""`subprocess.Popen`, and through it `run` and its kin."""

import _thread
import io
import os
import subprocess
from contextlib import suppress
from typing import Any

from ..._blocks.current import current_token
from ..._blocks.shield import shield
from ..._tokens.system import Countdown, waits
from ..._tokens.token import NEVER, Cancelled
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from .lookups import look_up
from .readiness import wait_until_ready

_SLICE = 0.01
_LONGEST = 24 * 86400  # the most that `poll` takes


def _checking_first(original: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        if calls := stoppable():
            calls.check()  # rather than start a child, only to kill it half-way
        return original(*args, **kwargs)

    return run


def _wait(original: Function) -> Function:
    """Beneath `wait`, which gives the child a moment to end after Ctrl-C."""

    def wait(process: Any, timeout: Any) -> Any:
        if not waits(timeout) or (calls := stoppable()) is None:
            return original(process, timeout)
        with suppress(subprocess.TimeoutExpired):
            return original(process, 0)
        countdown = Countdown(timeout)
        _wait_for_exit(calls, process.pid, timeout)
        while True:
            with suppress(subprocess.TimeoutExpired):
                return calls.run(_let_it_end, None, original, (process, countdown.at_most(_SLICE)))
            if countdown.left() == 0:
                raise subprocess.TimeoutExpired(process.args, timeout)

    return wait


def _let_it_end(_: None) -> None:
    """The abort of a call that lasts one slice."""


def _wait_for_exit(calls: Calls, pid: int, timeout: float | None) -> None:
    """Spare the slices, on a system that has descriptors for processes."""
    try:
        descriptor = os.pidfd_open(pid)
    except (AttributeError, OSError):
        return
    try:
        wait_until_ready(calls, descriptor, timeout)
    finally:
        os.close(descriptor)


def _communicate(original: Function) -> Function:
    def communicate(process: Any, input: Any = None, timeout: Any = None) -> Any:
        raw = _only_output(process)
        ahead = None if raw is None else vars(raw).get("readall")
        if not isinstance(ahead, _ReadAhead):
            if timeout is not None or stoppable() is None or _only_waits(process, input):
                return original(process, input, timeout)
            if raw is None:
                return _through_selectors(original, process, input)
            ahead = raw.readall = _ReadAhead(raw.fileno())
        countdown = Countdown(timeout)
        if not ahead.read_to_end(countdown):
            raise subprocess.TimeoutExpired(process.args, timeout)
        process.wait(countdown.left())
        return original(process, input)

    return communicate


def _only_waits(process: Any, input: object) -> bool:
    """Whether `communicate` has nothing to do but to wait."""
    return not (input or process.stdout or process.stderr)


def _through_selectors(communicate: Function, process: Any, input: Any) -> Any:
    """With one pipe and no timeout, `communicate` would block in the pipe, out of reach."""
    while True:
        with suppress(subprocess.TimeoutExpired):
            return communicate(process, input, _LONGEST)
        input = None


def _only_output(process: Any) -> Any:
    """The file under the buffer of the only pipe, if `communicate` would just read that."""
    pipes = [pipe for pipe in (process.stdout, process.stderr) if pipe]
    if len(pipes) != 1 or process.stdin or process._communication_started or os.name == "nt":
        return None
    raw = getattr(getattr(pipes[0], "buffer", pipes[0]), "raw", None)
    return raw if type(raw) is io.FileIO and not raw.closed else None


class _ReadAhead:
    """Stands in for a pipe's `readall`, with what was read while a stop could end the wait.

    Selectors would bypass the pipe's buffer, and lose what a `readline` has left in it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._chunks: list[bytes] = []

    def read_to_end(self, countdown: Countdown) -> bool:
        """Return False if the countdown runs out first."""
        calls = stoppable() or Calls(NEVER)
        while wait_until_ready(calls, self._descriptor, countdown.left()):
            if not (chunk := os.read(self._descriptor, 65536)):
                return True
            self._chunks.append(chunk)
            if countdown.left() == 0:
                break
        return False

    def __call__(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        with io.FileIO(self._descriptor, closefd=False) as rest:
            return b"".join([*chunks, rest.readall()])


def _stdin_write(original: Function) -> Function:
    """Windows cannot poll a pipe, so the write is left to a thread, as a lookup is."""

    def write(process: Any, input: Any) -> Any:
        if not input or (calls := stoppable()) is None:
            return original(process, input)
        return look_up(calls, lambda: original(process, input))

    return write


def killing_on_a_stop(original: Function) -> Function:
    def __exit__(process: Any, kind: Any, error: Any, traceback: Any) -> Any:  # noqa: N807
        def close() -> None:
            with shield(None), suppress(OSError):  # from input that was never flushed
                original(process, kind, error, traceback)

        def kill_and_reap() -> None:
            process.kill()
            if os.name == "nt":
                # A pipe cannot close while a thread is in it, for as long as a grandchild has it.
                _thread.start_new_thread(close, ())
                with shield(None):
                    process.wait()
            else:
                close()

        if _is_a_stop(error):
            return kill_and_reap()
        try:
            return original(process, kind, error, traceback)
        except Cancelled:
            kill_and_reap()
            raise

    return __exit__


def _is_a_stop(error: BaseException | None) -> bool:
    if error is None or isinstance(error, Exception | KeyboardInterrupt):
        return False
    return isinstance(error, Cancelled) or current_token().requested  # as in an interrupted task


PATCHES = [
    Patch("subprocess:run", _checking_first),
    Patch("subprocess:call", _checking_first),
    Patch("subprocess:Popen._wait", _wait),
    Patch("subprocess:Popen.communicate", _communicate),
    Patch("subprocess:Popen.__exit__", killing_on_a_stop),
]
if os.name == "nt":
    PATCHES.append(Patch("subprocess:Popen._stdin_write", _stdin_write))
