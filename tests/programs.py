"""Runs a test's code as a program of its own, for what concerns the whole process."""

import subprocess
import sys
import textwrap


def run_program(code, *options):
    """Return what it printed. It must succeed, and write nothing to stderr."""
    command = [sys.executable, "-W", "error", *options, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
