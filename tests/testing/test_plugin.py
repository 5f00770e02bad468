"""The pytest plugin, in a project of its own, and beside other plugins."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

MANUAL = """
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

PLAIN = """
import time, pytest
from hypothesis import HealthCheck, given, settings, strategies

REAL = time.sleep

def test_an_hour(virtual_time):
    time.sleep(3600)
    assert virtual_time.elapsed == 3600

@pytest.mark.timeout(60, method="thread", func_only=True)
def test_the_watchdog_keeps_real_time(virtual_time):
    time.sleep(3600)

@settings(deadline=60_000, max_examples=10, suppress_health_check=list(HealthCheck))
@given(strategies.integers(100, 10_000))
def test_hypothesis_keeps_real_time(virtual_time, delay):
    start = time.monotonic()
    time.sleep(delay)
    assert time.monotonic() - start == delay

@pytest.mark.xfail(strict=True, raises=KeyError)
def test_a_failure(virtual_time):
    raise KeyError

def test_afterwards():
    assert time.sleep is REAL and type(REAL) is type(len)
"""

TASKS = """
import asyncio, pytest

@pytest.fixture
def anyio_backend():
    return "asyncio"

@{fixture}
async def beats():
    async def beat():
        while True:
            await asyncio.sleep(7)
            seen.append(None)
    seen, task = [], asyncio.create_task(beat())
    yield seen
    task.cancel()

@pytest.mark.{mark}
async def test_clock_first(virtual_time, beats):
    await asyncio.to_thread(int)
    await asyncio.sleep(3600)
    assert (virtual_time.elapsed, len(beats)) == (3600, 514)

@pytest.mark.{mark}
async def test_loop_first(beats, virtual_time):
    await asyncio.sleep(3600)
    assert virtual_time.elapsed == 3600

@pytest.mark.{mark}
async def test_afterwards(beats):
    await asyncio.sleep(0.01)
"""

HUNG = """
import threading, pytest

@pytest.mark.timeout(0.3)
def test_hung(virtual_time):
    while True:
        threading.Event().wait(1)
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *plugins, options=()):
        (tmp_path / "pytest.ini").touch()
        (tmp_path / "test_user.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", "-W", "error", *options]
        command += [f"-p{name}" for name in ("stopcard", *plugins)]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return result.stdout + result.stderr

    return run


def test_both_fixtures_need_no_set_up_and_the_runners_keep_real_time(run_pytest):
    plugins = ["timeout", "hypothesispytest"]
    options = ["--timeout=60", "--session-timeout=100", "--durations=0", "--durations-min=0"]
    if find_spec("xdist"):
        plugins.append("xdist")
        options.append("-n1")
    output = run_pytest(MANUAL + PLAIN, *plugins, options=options)
    assert "7 passed, 1 xfailed in" in output, output
    durations = re.findall(r"^(\S+)s (?:setup|call|teardown) ", output, re.MULTILINE)
    assert len(durations) == 24 and all(0 <= float(each) < 60 for each in durations), output


def test_virtual_time_with_anyios_plugin(run_pytest):
    output = run_pytest(TASKS.format(fixture="pytest.fixture", mark="anyio"), "anyio")
    assert "3 passed in" in output, output


@pytest.mark.parametrize("scope", ["function", "module"])
def test_virtual_time_with_pytest_asyncio(run_pytest, scope):
    pytest.importorskip("pytest_asyncio")
    source = TASKS.format(fixture="pytest_asyncio.fixture", mark="asyncio")
    options = [f"-oasyncio_default_{kind}_loop_scope={scope}" for kind in ("fixture", "test")]
    output = run_pytest(f"import pytest_asyncio\n{source}", "asyncio", options=options)
    assert "3 passed in" in output, output


def test_pytest_timeout_ends_a_test_that_never_does(run_pytest):
    assert "Timeout" in run_pytest(HUNG, "timeout")
