"""Ctrl-C and Ctrl-Break on Windows, where they are events of a console and not signals."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD
from typing import NoReturn

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32")
_SIGNAL_OF: dict[int, int] = {
    signal.CTRL_C_EVENT: signal.SIGINT,
    signal.CTRL_BREAK_EVENT: signal.SIGBREAK,
}
_STATUS_CONTROL_C_EXIT = ctypes.c_int(0xC000013A).value


class Listener:
    """Calls `hear(signal)` on a new thread, whatever the main one is doing.

    Python's own handler gets the signal only if that returns False. Each `start` needs a `stop`.
    """

    def __init__(self, hear: Callable[[int], bool]) -> None:
        self._routine = ctypes.WINFUNCTYPE(BOOL, DWORD)(
            lambda event: event in _SIGNAL_OF and hear(_SIGNAL_OF[event])
        )

    def start(self) -> None:
        _kernel32.SetConsoleCtrlHandler(self._routine, True)

    def stop(self) -> None:
        _kernel32.SetConsoleCtrlHandler(self._routine, False)


def end_process() -> NoReturn:
    """As Windows does after an event that nobody has handled."""
    os._exit(_STATUS_CONTROL_C_EXIT)


def send_break(leader: int) -> bool:
    """Send Ctrl-Break to the group of the process `leader`. Return whether it could be sent."""
    pids = (DWORD * 4096)()
    count = _kernel32.GetConsoleProcessList(pids, len(pids))
    # For a group that is not on this console, the call may signal everybody who is. And it is not
    # `os.kill`, which in some versions raises `SystemError` when it fails.
    return leader in pids[:count] and bool(
        _kernel32.GenerateConsoleCtrlEvent(signal.CTRL_BREAK_EVENT, leader)
    )
