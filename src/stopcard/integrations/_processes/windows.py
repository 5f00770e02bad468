"""A child and its descendants, as a job object."""

import ctypes
import subprocess
import sys
from ctypes.wintypes import HANDLE
from typing import Any

from . import console as _console
from . import job_object

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_ntdll = ctypes.WinDLL("ntdll")


class Tree:
    """Starts the child."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        flags = options.get("creationflags", 0) | subprocess.CREATE_NEW_PROCESS_GROUP
        self._job = job_object.JobObject()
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
        if self.process.poll() is not None or not _console.send_break(self.process.pid):
            self.kill()

    def kill(self) -> None:
        self._job.kill()

    def lives(self) -> bool:
        return self.process.poll() is None or not self._job.is_empty()

    def close(self) -> None:
        """What a child that finished has left running lives on."""
        self._job.close()
