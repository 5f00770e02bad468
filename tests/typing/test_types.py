"""Types carry through for users."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_strict_mypy_accepts_the_uses_and_rejects_the_misuses(tmp_path):
    pytest.importorskip("mypy")
    uses = Path(__file__).with_name("uses.py")
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", str(uses)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
