"""Windows' job objects: sets of processes that can be ended together."""

import ctypes
import sys
from ctypes import c_int64, c_size_t, wintypes
from ctypes.wintypes import DWORD, HANDLE
from typing import Any

assert sys.platform == "win32"

_BREAKAWAY_OK, _SILENT_BREAKAWAY_OK, _KILL_ON_CLOSE = 0x800, 0x1000, 0x2000
_BASIC_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # values of JOBOBJECTINFOCLASS


class JobObject:
    """With `descendants`, what its processes start is in it too, unless that asks to leave.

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
        limits = _ExtendedLimits(_Limits(flags=flags))
        _set_job(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))


class _Limits(ctypes.Structure):  # JOBOBJECT_BASIC_LIMIT_INFORMATION
    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("priorities", DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    _fields_ = (("basic", _Limits), ("io", c_int64 * 6), ("memory", c_size_t * 4))


class _Accounting(ctypes.Structure):  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
    _fields_ = (
        ("times", c_int64 * 4),
        ("page_faults", DWORD),
        ("total", DWORD),
        ("active", DWORD),
        ("terminated", DWORD),
    )


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, *arguments: Any, result: Any = wintypes.BOOL) -> Any:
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
