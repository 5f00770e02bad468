"""`subprocess.run`, for a child that stops together with everything that it has started."""

import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from subprocess import PIPE, CompletedProcess, TimeoutExpired
from typing import Any

from stopcard import CancellationSource, Cancelled, SystemClock, current_token, scope, shield

from .._tokens.durations import SECOND, optional_ns
from .._tokens.system import Bell, Countdown
from ..patching._catalog import install_for_own_calls
from ..patching._stdlib.subprocess import close_pipes
from ..patching._stoppable import OwnCalls, expect_own_calls
from ._processes.stopping import ctrl_c_deferred, grace_seconds

__all__ = ["run"]

_Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Outputs = Sequence[Any]  # `stdout` and `stderr`, each bytes, text or None
_AsText = Callable[[io.BytesIO], io.TextIOWrapper]

_SLICE = 0.005  # between two looks at a group that is ending
_KILL_PATIENCE = 1.0  # a kill does not end a process that is stuck in the kernel
_LAST_WORDS = 0.05  # for reading what is left in the pipes, which a daemon may hold open

expect_own_calls()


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
    """Like `subprocess.run`, with the child in a process group of its own, or a job on Windows.

    A stop, Ctrl-C or `timeout` sends the group SIGTERM, or Ctrl-Break, and kills it after `grace`
    (None: never). Once it has gone, this raises `Cancelled`, `KeyboardInterrupt` or
    `TimeoutExpired`. The first and the last have `.stdout` and `.stderr`: the bytes captured so
    far, or None. Raises `ValueError` if `options` deny the child its group.
    """
    seconds = grace_seconds(grace)
    _ask_for_pipes(options, has_input=input is not None, capture_output=capture_output)
    as_text = _take_text_options(options)
    data = _encoded(input, as_text) if input else None
    optional_ns(timeout, "timeout")  # so that a bad one starts no child
    install_for_own_calls(*_patches_for_communicate())
    tree = None
    try:
        current_token().check()
        with ctrl_c_deferred(), OwnCalls():
            tree = Tree(args, options)
        outputs = _communicate(process := tree.process, data, timeout)
    except BaseException as error:
        outputs = (None, None) if tree is None else _end(tree, seconds)
        if isinstance(error, Cancelled | TimeoutExpired):
            error.stdout, error.stderr = (each or None for each in outputs)  # type: ignore[union-attr]
        raise
    finally:
        if tree is not None:
            tree.close()
    if as_text:
        outputs = [None if each is None else as_text(io.BytesIO(each)).read() for each in outputs]
    completed = CompletedProcess(process.args, process.returncode, *outputs)
    if check:
        completed.check_returncode()
    return completed


def _ask_for_pipes(options: dict[str, Any], *, has_input: bool, capture_output: bool) -> None:
    if has_input:
        if options.get("stdin") is not None:
            raise ValueError("stdin and input may not both be used")
        options["stdin"] = PIPE
    if capture_output:
        if options.get("stdout") is not None or options.get("stderr") is not None:
            raise ValueError("stdout and stderr may not be used with capture_output")
        options["stdout"] = options["stderr"] = PIPE


def _take_text_options(options: dict[str, Any]) -> _AsText | None:
    """The pipes stay binary, since the output before a stop may end within a character."""
    names = "encoding", "errors", "text", "universal_newlines", "bufsize"
    encoding, errors, text, newlines, _ = (options.pop(name, None) for name in names)
    if not (encoding or errors or text or newlines):
        return None
    as_text = partial(io.TextIOWrapper, encoding=io.text_encoding(encoding), errors=errors)
    as_text(io.BytesIO())  # which refuses an unknown encoding
    return as_text


def _encoded(input: Any, as_text: _AsText | None) -> bytes:
    if isinstance(input, str) != bool(as_text):
        wanted = "str in text mode" if as_text else "bytes, unless text=True"
        raise TypeError(f"input must be {wanted}, not {type(input).__name__}")
    if as_text is None:
        return input if isinstance(input, bytes) else bytes(memoryview(input))
    with as_text(encoded := io.BytesIO()) as text:
        print(input, end="", file=text, flush=True)
        return encoded.getvalue()


def _patches_for_communicate() -> list[str]:
    if subprocess.Popen.__module__.startswith("gevent"):
        return ["_libraries.gevent"]
    waits = "_stdlib.threads" if sys.platform == "win32" else "_stdlib.selectors"
    return ["_stdlib.subprocess", waits]


def _communicate(process: Any, data: bytes | None, timeout: float | None) -> _Outputs:
    """Under a source, so that a deadline raises plain `Cancelled`, as stopcard's waits do."""
    token, source = current_token(), CancellationSource(timeout=timeout, clock=SystemClock())
    vars(process)["_sigint_wait_secs"] = 0  # Ctrl-C has not reached the child, so it will not end
    with suppress(Cancelled), shield(None), scope(source.token), OwnCalls():
        with token.register(source.cancel):
            return list(process.communicate(data))
    token.check()
    raise TimeoutExpired(process.args, timeout or 0)


def _end(tree: "Tree", grace: float) -> _Outputs:
    """End the group, and return the child's output and errors so far."""
    process = tree.process
    stdin, process.stdin = process.stdin, None  # the child gets no more, nor a false end of input

    def read(seconds: float) -> _Outputs:
        try:
            return process.communicate(timeout=seconds)
        except TimeoutExpired as expired:
            return expired.stdout, expired.stderr

    def ends_within(seconds: float) -> bool:
        for pause in Countdown(seconds).slices(_SLICE):
            this_slice = Countdown(pause)
            read(pause)  # or a child with last words would block on its pipes
            if not tree.lives():
                return True
            Bell().wait(round(this_slice.at_most(pause) * SECOND))
        return False

    gone = False
    with shield(None):  # from `patch_blocking`, which would cut a long grace short
        try:
            tree.ask_to_end()
            gone = ends_within(grace)
        finally:  # another Ctrl-C cuts the grace short
            if not gone:
                tree.kill()
                ends_within(_KILL_PATIENCE)
            outputs = read(_LAST_WORDS)
            close_pipes(stdin, process.stdout, process.stderr)
    return outputs


class _ProcessGroup:
    """Starts a child in a process group of its own. Raises `ValueError` if `options` deny that."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        self.process = subprocess.Popen(args, **_in_own_group(options))

    def ask_to_end(self) -> None:
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)  # a suspended process would not act on it

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def lives(self) -> bool:
        if self.process.poll() is None:
            return True
        if not self._signal(0):
            return False
        if sys.platform != "linux":
            return True
        # Dead orphans stay in the group until init reaps them, which in a container may be never.
        for entry in os.listdir("/proc"):
            with suppress(OSError):
                if entry.isdigit() and os.getpgid(int(entry)) == self.process.pid:
                    with open(f"/proc/{entry}/stat", "rb") as stat:
                        if not stat.read().rpartition(b") ")[2].startswith(b"Z"):
                            return True
        return False

    def close(self) -> None:
        """A group holds nothing that needs releasing."""

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def _in_own_group(options: dict[str, Any]) -> dict[str, Any]:
    """In a session, since a mere background group would be suspended for reading the terminal."""
    group, session = options.get("process_group"), options.get("start_new_session")
    if group == 0 or (group is None and session):
        return options
    if group is None and (prepare := options.get("preexec_fn")) is not None:
        return {**options, "preexec_fn": partial(_prepare_then_lead, prepare)}
    if group is not None or "start_new_session" in options:
        raise ValueError(
            "the child needs a process group of its own: leave out start_new_session and "
            "process_group, or pass process_group=0"
        )
    return {**options, "start_new_session": True}


def _prepare_then_lead(prepare: Callable[[], object]) -> None:
    prepare()  # which may call `setsid` or `setpgrp`, and both fail in the leader of a session
    if os.getpgrp() != os.getpid():
        os.setsid()


if sys.platform == "win32":
    from ._processes.windows import Tree
else:
    Tree = _ProcessGroup
