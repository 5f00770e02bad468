"""Commands, and which timeout an invocation gets."""

import configparser
import math
import os
from datetime import timedelta

import pytest

from stopcard import NEVER, CancellationSource, Command, DeadlineBudget, Invoker
from stopcard.testing import ManualClock
from tests.tasks import either, everywhere, requested, tick


def time_left(token):
    return token.remaining


@everywhere
@pytest.mark.parametrize(
    ("invocation", "configured", "constructor", "seconds", "origin"),
    [
        (7, 5, 3, 7, "invocation"),
        (1, 5, 3, 1, "invocation"),
        (None, 5, 3, 5, "configured"),
        (None, 1, 3, 1, "configured"),
        (None, None, 3, 3, "constructor"),
        (None, None, None, 2, "default"),
    ],
)
async def test_first_timeout_that_is_set_wins(invocation, configured, constructor, seconds, origin):
    clock = ManualClock(auto_advance=True)
    invoker = Invoker({"job": configured, "other": 99}, clock=clock)
    command = either.command("job", lambda _: either.sleep(math.inf), constructor)
    timeout = invoker.timeout_for(command, invocation)
    assert (timeout.seconds, timeout.origin) == (seconds, origin)
    assert type(timeout.seconds) is float
    report = await either.invoke(invoker, command, timeout=invocation)
    assert (report.name, report.kind, report.elapsed) == ("job", "deadline-requested", seconds)


@everywhere
async def test_deadline_token_or_an_infinite_timeout_replaces_every_other_timeout(clock):
    invoker, command = Invoker({"job": 5}), either.command("job", time_left, 3)
    for options, left in [
        ({"deadline": CancellationSource(timeout=9).token}, 9),
        ({"deadline": NEVER}, None),
        ({"timeout": math.inf}, None),
    ]:
        assert (await either.invoke(invoker, command, **options)).unwrap() == left
    assert invoker.timeout_for(command, math.inf).seconds == math.inf


@everywhere
@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"timeout": -1}, {"timeout": -math.inf}, {"deadline": requested()}],
    ids=str,
)
async def test_invocation_that_is_already_due_does_not_run(options):
    report = await either.invoke(Invoker(), either.command("job", pytest.fail), **options)
    assert report.kind == "deadline-requested"


@everywhere
async def test_caller_adds_a_way_to_stop_and_never_removes_a_timeout(clock):
    invoker, caller = Invoker(default=4), CancellationSource(timeout=60)
    kept = await either.invoke(invoker, either.command("a", time_left), caller=caller.token)
    stops = either.command("b", lambda _: caller.cancel())
    stopped = await either.invoke(invoker, stops, caller=caller.token)
    assert (kept.value, stopped.kind) == (4, "caller-requested")


@everywhere
async def test_command_never_has_more_than_the_budget_around_it(auto_clock, reports):
    command = either.command("job", lambda _: either.sleep(60), 5)
    await either.run(DeadlineBudget(1), lambda _: either.invoke(Invoker(), command))
    assert [(r.kind, r.elapsed) for r in reports] == [
        ("linked-requested", 1),
        ("deadline-requested", 1),
    ]


async def test_timeout_interrupts_an_async_command_unless_told_not_to(clock):
    async def operation(token):
        clock.advance(2)
        await tick(10)
        passed.append(True)

    for interrupt, expected in (True, []), (False, [True]):
        passed = []
        report = await Invoker().invoke_async(Command("job", operation), interrupt=interrupt)
        assert (report.kind, passed) == ("deadline-requested", expected)


@pytest.mark.parametrize("bad", [0, -1, math.inf, math.nan, timedelta(0)], ids=str)
@pytest.mark.parametrize("level", ["configured", "constructor"])
def test_timeout_that_is_not_positive_and_finite_falls_through_with_one_warning(
    clock, caplog, bad, level
):
    invoker = Invoker({"job": bad} if level == "configured" else None)
    command = Command("job", time_left, 3 if level == "configured" else bad)
    values = [invoker.invoke(command).value for _ in range(3)]
    assert values == [3 if level == "configured" else 2] * 3
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("stopcard", "WARNING")
    assert "'job'" in record.getMessage() and level in record.getMessage()


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("3", 3),
        ("3000ms", 3),
        (" 1.5 S", 1.5),
        ("250 MS\n", 0.25),
        (".5s", 0.5),
        ("2m", 120),
        ("1h 30min", 5400),
        (timedelta(minutes=1), 60),
    ],
)
def test_configured_timeout_may_be_text(value, seconds, caplog):
    assert Invoker({"job": value}).timeout_for(Command("job", print)) == (seconds, "configured")
    assert not caplog.records


@pytest.mark.parametrize(
    "value",
    [
        "",
        "soon",
        "ms",
        "3 parsecs",
        "3s!",
        "1,5",
        "-3s",
        "0ms",
        "inf",
        "nan",
        "1e999s",
        "1__0s",
        True,
        [3],
        b"3",
    ],
    ids=repr,
)
def test_configured_value_that_is_no_duration_falls_through(value, caplog):
    assert Invoker({"job": value}).timeout_for(Command("job", print)).origin == "default"
    assert len(caplog.records) == 1


def test_mapping_is_read_at_each_call(caplog):
    timeouts, command = {}, Command("job", print)
    invoker = Invoker(timeouts)
    seen = [invoker.timeout_for(command).seconds]
    for value in (5, "bad", "bad", "worse", "7"):
        timeouts["job"] = value
        seen.append(invoker.timeout_for(command).seconds)
    assert seen == [2, 5, 2, 2, 2, 7]
    assert len(caplog.records) == 2


def test_environment_and_config_file_serve_as_the_mapping(monkeypatch):
    monkeypatch.setenv("s3.read", "3000ms")
    parser = configparser.ConfigParser()
    parser.read_string("[timeouts]\ns3.read = 3 s\n")
    for timeouts in os.environ, parser["timeouts"]:
        assert Invoker(timeouts).timeout_for(Command("s3.read", print)).seconds == 3
        assert Invoker(timeouts).timeout_for(Command("s3.write", print)).origin == "default"


def test_subclass_of_command_can_be_invoked():
    class Ping(Command):
        def __init__(self):
            super().__init__("ping", lambda _: "pong", 3)

    assert Invoker().invoke(Ping()).value == "pong"
    assert "'ping'" in repr(Ping())


def test_every_bad_command_is_warned_about_however_many_there_are(caplog):
    invoker = Invoker()
    for number in range(1100):
        assert invoker.timeout_for(Command(f"job-{number}", print, 0)).origin == "default"
    assert len(caplog.records) == 1100
