"""What Windows has in place of signals and process groups: console events and job objects."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from ctypes import c_int64, c_size_t, wintypes
from ctypes.wintypes import BOOL, DWORD, HANDLE
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, cast

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_ntdll = ctypes.WinDLL("ntdll")

_CREATE_SUSPENDED = 0x4
_BREAKAWAY_OK, _SILENT_BREAKAWAY_OK, _KILL_ON_CLOSE = 0x800, 0x1000, 0x2000
_BASIC_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # values of JOBOBJECTINFOCLASS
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


def _send_break(leader: int) -> bool:
    """Send Ctrl-Break to the group of the process `leader`. Return whether it could be sent."""
    pids = (DWORD * 4096)()
    count = _kernel32.GetConsoleProcessList(pids, len(pids))
    # For a group that is not on this console, the call may signal everybody who is. And it is not
    # `os.kill`, which in some versions raises `SystemError` when it fails.
    return leader in pids[:count] and bool(
        _kernel32.GenerateConsoleCtrlEvent(signal.CTRL_BREAK_EVENT, leader)
    )


class Tree:
    """Starts a child in a job object, which holds its descendants too."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        flags = options.get("creationflags", 0) | subprocess.CREATE_NEW_PROCESS_GROUP
        self._job = JobObject()
        try:
            # Suspended, so that it starts nothing before it is in the job.
            options = {**options, "creationflags": flags | _CREATE_SUSPENDED}
            self.process = subprocess.Popen(args, **options)
            self._admit(resume=not flags & _CREATE_SUSPENDED)
        except BaseException:
            self.close()
            raise

    def _admit(self, *, resume: bool) -> None:
        handle = int(vars(self.process)["_handle"])
        try:
            self._job.add(handle)
            if resume and (status := _ntdll.NtResumeProcess(HANDLE(handle))):
                raise ctypes.WinError(_ntdll.RtlNtStatusToDosError(status))
        except BaseException:
            with self.process:
                self.process.kill()
            raise

    def ask_to_end(self) -> None:
        """Ctrl-Break is the only way to ask, and it reaches only a child on this console."""
        if self.process.poll() is not None or not _send_break(self.process.pid):
            self.kill()

    def kill(self) -> None:
        self._job.kill()

    def lives(self) -> bool:
        return self.process.poll() is None or not self._job.is_empty()

    def close(self) -> None:
        """What a child that finished has left running lives on."""
        self._job.close()


class HandedOver:
    """A pipe's end, as an argument that goes straight into a new process's hands.

    `multiprocessing` would keep a copy for the process to fetch, and for ever if that died first.
    """

    def __init__(self, end: Any) -> None:
        self._end = end

    def __reduce__(self) -> tuple[object, ...]:
        end, starting = self._end, cast(Any, get_spawning_popen())
        return type(end), (starting.duplicate_for_child(end.fileno()), end.readable, end.writable)


class JobObject:
    """A set of processes, and with `descendants` those that they start, unless one asks to leave.

    With `ends_with_us`, Windows kills them all if this process ends before `close`.
    """

    def __init__(self, *, descendants: bool = True, ends_with_us: bool = False) -> None:
        self._handle = _create_job(None, None)
        self._flags = _BREAKAWAY_OK if descendants else _SILENT_BREAKAWAY_OK
        self._set_flags(self._flags | (_KILL_ON_CLOSE if ends_with_us else 0))

    def add(self, process_handle: int) -> None:
        _assign_to_job(self._handle, process_handle)

    def kill(self) -> None:
        _terminate_job(self._handle, 1)

    def is_empty(self) -> bool:
        counts = _Accounting()
        size = ctypes.sizeof(counts)
        _query_job(self._handle, _BASIC_ACCOUNTING, ctypes.byref(counts), size, None)
        return not counts.active

    def close(self) -> None:
        """Let go of its processes, which live on."""
        self._set_flags(self._flags)
        _close_handle(self._handle)

    def _set_flags(self, flags: int) -> None:
        limits = _ExtendedLimits(_BasicLimits(flags=flags))
        _set_job(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))


class _BasicLimits(ctypes.Structure):  # JOBOBJECT_BASIC_LIMIT_INFORMATION
    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("priorities", DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    _fields_ = (("basic", _BasicLimits), ("io", c_int64 * 6), ("memory", c_size_t * 4))


class _Accounting(ctypes.Structure):  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
    _fields_ = (
        ("times", c_int64 * 4),
        ("page_faults", DWORD),
        ("total", DWORD),
        ("active", DWORD),
        ("terminated", DWORD),
    )


def _function(name: str, *arguments: Any, result: Any = BOOL) -> Any:
    """A function of kernel32 that fails with zero, and then raises `OSError`."""

    def check(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(_kernel32, name)
    function.argtypes, function.restype, function.errcheck = arguments, result, check
    return function


_POINTER = wintypes.LPVOID
_create_job = _function("CreateJobObjectW", _POINTER, wintypes.LPCWSTR, result=HANDLE)
_set_job = _function("SetInformationJobObject", HANDLE, ctypes.c_int, _POINTER, DWORD)
_query_job = _function("QueryInformationJobObject", HANDLE, ctypes.c_int, _POINTER, DWORD, _POINTER)
_assign_to_job = _function("AssignProcessToJobObject", HANDLE, HANDLE)
_terminate_job = _function("TerminateJobObject", HANDLE, wintypes.UINT)
_close_handle = _function("CloseHandle", HANDLE)
