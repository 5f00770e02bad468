"""A child and its descendants, as a process group."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from subprocess import Popen
from typing import Any

assert sys.platform != "win32"


class Tree:
    """Starts the child. Raises `ValueError` if `options` deny it a group of its own."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        self.process = Popen(args, **_in_own_group(options))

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
