"""`subprocess.run`, for a child that stops together with everything that it has started."""

from __future__ import annotations

import math
import os
import selectors
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from subprocess import PIPE, CompletedProcess, Popen, TimeoutExpired
from time import monotonic
from typing import IO, Any

from stopcard import current_token

from ._ctrl_c import ctrl_c_deferred
from ._grace import grace_seconds

__all__ = ["run"]

_Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_SLICE = 0.01  # the longest wait between two looks at the token and the child
_KILL_PATIENCE = 1.0  # SIGKILL does not end a process that is stuck in the kernel


def run(
    args: _Argument | Sequence[_Argument],
    *,
    grace: float | timedelta | None = 1,
    input: str | bytes | None = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    **options: Any,
) -> CompletedProcess[Any]:
    """Like `subprocess.run`, with the child in a session and a process group of its own.

    A stop, Ctrl-C or `timeout` sends SIGTERM to that group, and SIGKILL after `grace` (None:
    never). Once the group has gone, it raises `Cancelled`, `KeyboardInterrupt` or `TimeoutExpired`.
    Raises `ValueError` if `options` deny the child its group, and `NotImplementedError` on Windows.
    """
    if sys.platform == "win32":
        raise NotImplementedError("stopcard's subprocess.run needs POSIX process groups")
    seconds = grace_seconds(grace)
    _complete(options, input is not None, capture_output)
    if timeout is not None and not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    token = current_token()
    token.check()
    process: Popen[Any] | None = None
    pipes = _Pipes()
    try:
        with ctrl_c_deferred():
            process = Popen(args, **options)
            pipes.attach(process, input)
        for _ in pipes.pump(math.inf if timeout is None else timeout):
            if not pipes.busy and process.poll() is not None:
                break
            token.check()
        else:
            raise TimeoutExpired(process.args, timeout or 0)
    except BaseException as error:
        if process is None:
            raise
        _end_group(process, pipes, seconds)
        if isinstance(error, TimeoutExpired):  # bytes even in text mode, as in the standard one
            error.output = pipes.received(process.stdout) or None
            error.stderr = pipes.received(process.stderr) or None
        raise
    finally:
        pipes.close()
    output, errors = pipes.result(process.stdout), pipes.result(process.stderr)
    completed = CompletedProcess(process.args, process.returncode, output, errors)
    if check:
        completed.check_returncode()
    return completed


def _complete(options: dict[str, Any], has_input: bool, capture_output: bool) -> None:
    """Turn `run`'s options into `Popen`'s."""
    if has_input:
        if options.get("stdin") is not None:
            raise ValueError("stdin and input may not both be used")
        options["stdin"] = PIPE
    if capture_output:
        if options.get("stdout") is not None or options.get("stderr") is not None:
            raise ValueError("stdout and stderr may not be used with capture_output")
        options["stdout"] = options["stderr"] = PIPE
    group = options.get("process_group")
    # A session, since a mere background group would be suspended for reading the terminal.
    if group != 0 and (group is not None or not options.setdefault("start_new_session", True)):
        raise ValueError(
            "the child needs a process group of its own: leave out start_new_session and "
            "process_group, or pass process_group=0"
        )


def _end_group(process: Popen[Any], pipes: _Pipes, grace: float) -> None:
    def ends_within(seconds: float) -> bool:
        # The pipes are still read, or a child with last words would block on them.
        return any(not _group_lives(process) for _ in pipes.pump(seconds))

    gone = False
    try:
        _signal_group(process, signal.SIGTERM)
        _signal_group(process, signal.SIGCONT)  # a suspended process would not act on it
        gone = ends_within(grace)
    finally:  # another Ctrl-C cuts the grace short
        if not gone:
            _signal_group(process, signal.SIGKILL)
            ends_within(_KILL_PATIENCE)


def _signal_group(process: Popen[Any], number: int) -> bool:
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _group_lives(process: Popen[Any]) -> bool:
    if process.poll() is None:
        return True
    if not _signal_group(process, 0):
        return False
    if sys.platform != "linux":
        return True
    # Dead orphans stay in the group until init reaps them, which in a container may be never.
    for entry in os.listdir("/proc"):
        with suppress(OSError):
            if entry.isdigit() and os.getpgid(int(entry)) == process.pid:
                with open(f"/proc/{entry}/stat", "rb") as stat:
                    if not stat.read().rpartition(b") ")[2].startswith(b"Z"):
                        return True
    return False


class _Pipes:
    """`Popen.communicate` in steps: it cannot be woken, and drops input when resumed."""

    def __init__(self) -> None:
        self._selector = selectors.PollSelector()
        self._streams: list[IO[Any]] = []
        self._chunks: dict[object, list[bytes]] = {}
        self._unsent = memoryview(b"")

    def attach(self, process: Popen[Any], input: Any) -> None:
        self._streams = [each for each in (process.stdin, process.stdout, process.stderr) if each]
        for stream in self._streams:
            if stream is not process.stdin:
                self._chunks[stream] = []
                self._selector.register(stream, selectors.EVENT_READ, stream)
        if (stdin := process.stdin) is not None:
            if input is not None:
                codec = _codec(stdin)
                if isinstance(input, str) != bool(codec):
                    wanted = "str in text mode" if codec else "bytes, unless text=True"
                    raise TypeError(f"input must be {wanted}, not {type(input).__name__}")
                self._unsent = memoryview(input.encode(*codec) if codec else input).cast("B")
            os.set_blocking(stdin.fileno(), False)
            self._selector.register(stdin, selectors.EVENT_WRITE, stdin)

    @property
    def busy(self) -> bool:
        return bool(self._selector.get_map())

    def pump(self, seconds: float) -> Iterator[None]:
        """Move data for `seconds`, and yield at least once in each slice."""
        end, pause = monotonic() + seconds, 0.0
        while True:
            ready = self._selector.select(max(0, min(pause, end - monotonic())))
            for key, _ in ready:
                if not self._move(key.data):
                    self._selector.unregister(key.data)
                    key.data.close()
            # An exit tends to come right after the start, a signal or the end of the output.
            pause = 0 if ready else min(pause + 0.001, _SLICE)
            yield
            if monotonic() >= end:
                return

    def _move(self, stream: IO[Any]) -> bool:
        """Read or write once. Return whether there is more to come."""
        if stream in self._chunks:
            self._chunks[stream].append(chunk := os.read(stream.fileno(), 65536))
            return bool(chunk)
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(stream.fileno(), self._unsent) :]
        except BrokenPipeError:
            return False
        return bool(self._unsent)

    def received(self, stream: IO[Any] | None) -> bytes:
        return b"".join(self._chunks.get(stream, ()))

    def result(self, stream: IO[Any] | None) -> str | bytes | None:
        if stream is None:
            return None
        if codec := _codec(stream):
            return self.received(stream).decode(*codec).replace("\r\n", "\n").replace("\r", "\n")
        return self.received(stream)

    def close(self) -> None:
        self._selector.close()
        for stream in self._streams:
            stream.close()


def _codec(stream: Any) -> tuple[str, str] | None:
    return (stream.encoding, stream.errors) if hasattr(stream, "encoding") else None
