"""The pytest plugin, in a project of its own."""

import subprocess
import sys

USERS_TESTS = """
from stopcard import DeadlineBudget, SystemClock

def test_fixture_is_the_default_clock(manual_clock):
    budget = DeadlineBudget(2)
    manual_clock.advance(1.5)
    assert budget.remaining == 0.5

def test_each_test_gets_a_new_one(manual_clock):
    assert manual_clock.elapsed == 0 and not manual_clock.auto_advance

def test_other_tests_keep_the_system_clock():
    assert isinstance(DeadlineBudget(2).token.clock, SystemClock)
"""


def test_installing_stopcard_provides_the_manual_clock_fixture(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout + result.stderr
