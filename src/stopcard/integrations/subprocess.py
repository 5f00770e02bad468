"""`subprocess.run`, for a child that stops together with everything that it has started."""

import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from subprocess import PIPE, CompletedProcess, TimeoutExpired
from typing import Any

from stopcard import Cancelled, current_token, shield

from ._processes.ctrl_c import ctrl_c_deferred
from ._processes.grace import grace_seconds

if sys.platform == "win32":
    from ._processes.pipes import ThreadedPipes as Pipes
    from ._processes.windows import Tree
else:
    from ._processes.pipes import PolledPipes as Pipes
    from ._processes.posix import Tree

__all__ = ["run"]

_Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_KILL_PATIENCE = 1.0  # a kill does not end a process that is stuck in the kernel
_LAST_WORDS = 0.05  # for reading what is left in the pipes, which a daemon may hold open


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
    if timeout is not None and not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    token = current_token()
    tree: Tree | None = None
    pipes = Pipes()
    try:
        token.check()
        with ctrl_c_deferred():
            tree = Tree(args, options)
            process = tree.process
            pipes.attach(process, input)
        for _ in pipes.pump(math.inf if timeout is None else timeout):
            if not pipes.busy and process.poll() is not None:
                break
            token.check()
        else:
            raise TimeoutExpired(process.args, timeout or 0)
    except BaseException as error:
        if tree is not None:
            _end(tree, pipes, seconds)
        if isinstance(error, Cancelled | TimeoutExpired):
            _attach_output(error, tree, pipes)
        raise
    finally:
        pipes.close()
        if tree is not None:
            tree.close()
    output, errors = pipes.result(process.stdout), pipes.result(process.stderr)
    completed = CompletedProcess(process.args, process.returncode, output, errors)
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


def _end(tree: Tree, pipes: Pipes, grace: float) -> None:
    def ends_within(seconds: float) -> bool:
        # The pipes are still read, or a child with last words would block on them.
        return any(not tree.lives() for _ in pipes.pump(seconds))

    gone = False
    with shield(None):  # from `patch_blocking`, which would cut a long grace short
        try:
            tree.ask_to_end()
            gone = ends_within(grace)
        finally:  # another Ctrl-C cuts the grace short
            if not gone:
                tree.kill()
                ends_within(_KILL_PATIENCE)
        for _ in pipes.pump(_LAST_WORDS):
            if not pipes.busy:
                break


def _attach_output(error: Any, tree: Tree | None, pipes: Pipes) -> None:
    """As bytes even in text mode, like the standard one: they may end within a character."""
    error.stdout = tree and (pipes.received(tree.process.stdout) or None)
    error.stderr = tree and (pipes.received(tree.process.stderr) or None)
