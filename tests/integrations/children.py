"""Programs that tests run as child processes, so that they can send them signals."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and sends signals")

_PRELUDE = """\
import math, os, signal, sys, threading, time
from stopcard import *
if __name__ == "__main__":  # a shell ignores it for a test run in the background
    signal.signal(signal.SIGINT, signal.default_int_handler)
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def idle():  # in slices, since a signal that comes just before a blocking call does not end it
    while True:
        sleep(0.01)
"""


class Program:
    """A script in a session of its own, with `say` to print a line and `idle` to await a stop."""

    def __init__(self, path, *args):
        self.process = subprocess.Popen(
            [sys.executable, str(path), *args],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def line(self):
        return self.process.stdout.readline().decode().strip()

    def send(self, number):
        self.process.send_signal(number)

    def wait_until_blocked(self):
        """Until all its threads sleep at several looks, so that none merely waits for the GIL."""
        tasks, looks = Path(f"/proc/{self.process.pid}/task"), []

        def settled():
            looks.append(all(_state(each.name) == "S" for each in tasks.iterdir()))
            return looks[-5:] == [True] * 5

        until(settled)

    def ctrl_c(self):
        """As a terminal does: to the whole group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self):
        """The exit status and the remaining lines, once nobody holds the pipes any more."""
        output, errors = self.process.communicate(timeout=60)
        self.errors = errors.decode()
        return self.process.returncode, output.decode().splitlines()

    def close(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


@contextlib.contextmanager
def program(directory, source, *args):
    path = directory / "program.py"
    path.write_text(_PRELUDE + textwrap.dedent(source))
    with contextlib.closing(Program(path, *args)) as running:
        yield running


def _state(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def alive(pid):
    return _state(pid) not in "ZX"


def until(condition):
    """Wait for something that has no event."""
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.001)
