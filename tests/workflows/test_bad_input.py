"""A bad argument to anything above the core gets an error that names it."""

import inspect
import math
from concurrent.futures import Future
from datetime import datetime, timedelta

import pytest

from stopcard import (
    NEVER,
    CancellationSource,
    Command,
    DeadlineBudget,
    Invoker,
    StopReport,
    as_cancellation,
    current_token,
    guard,
    observe,
    observe_async,
    on_report,
    result_of,
    result_of_async,
    scope,
    shield,
    sleep,
    sleep_async,
    stage,
)
from stopcard.testing import ManualClock, sweep, sweep_async
from tests.tasks import drive


def plain(_=None):
    return 7


async def asynchronous(_=None):
    return 7


JOB, ASYNC_JOB = Command("job", plain), Command("job", asynchronous)

# For each kind of argument: its name, and a call that passes `x` for it.
DURATIONS = [
    ("grace", shield),
    ("grace", lambda x: DeadlineBudget(1).commit(grace=x)),
    ("delay", sleep),
    ("delay", sleep_async),
    ("delay", lambda x: ManualClock().advance(x)),
    ("idle", lambda x: guard([], idle=x)),
    ("total", DeadlineBudget),
    ("when", DeadlineBudget.until),
    ("limit", lambda x: stage("step", limit=x)),
    ("reserve", lambda x: DeadlineBudget(1).stage("step", reserve=x)),
    ("default", lambda x: Invoker(default=x)),
    ("timeout", lambda x: Invoker().invoke(JOB, timeout=x)),
    ("timeout", lambda x: Invoker().invoke_async(ASYNC_JOB, timeout=x)),
    ("timeout", lambda x: Invoker().timeout_for(JOB, x)),
    ("elapsed", lambda x: StopReport("success", elapsed=x)),
]
TOKENS = [
    ("token", scope),
    ("token", lambda x: sleep(0, x)),
    ("token", lambda x: sleep_async(0, x)),
    ("token", lambda x: result_of(Future(), x)),
    ("token", lambda x: result_of_async(Future(), x)),
    ("token", lambda x: result_of_async(asynchronous(), x)),
    ("token", lambda x: guard([], x)),
    ("token", lambda x: as_cancellation(token=x)),
    ("caller", lambda x: observe(plain, caller=x)),
    ("caller", lambda x: observe_async(asynchronous, caller=x)),
    ("caller", lambda x: DeadlineBudget(1, caller=x)),
    ("caller", lambda x: DeadlineBudget.until(0, caller=x)),
    ("caller", lambda x: Invoker().invoke(JOB, caller=x)),
    ("deadline", lambda x: observe(plain, deadline=x)),
    ("deadline", lambda x: Invoker().invoke(JOB, deadline=x)),
]
SYNC_FUNCTIONS = [
    ("operation", observe),
    ("workflow", lambda x: DeadlineBudget(60).run(x)),
    ("operation", lambda x: Invoker().invoke(Command("job", x))),
    ("operation", lambda x: list(sweep(x))),
    ("listener", on_report),
    ("abort", lambda x: as_cancellation(abort=x)),
]
ASYNC_FUNCTIONS = [
    ("operation", observe_async),
    ("workflow", lambda x: DeadlineBudget(60).run_async(x)),
    ("operation", lambda x: Invoker().invoke_async(Command("job", x))),
    ("operation", lambda x: anext(sweep_async(x))),
]
NAMES = [
    ("name", stage),
    ("name", lambda x: observe(plain, name=x)),
    ("name", lambda x: DeadlineBudget(1, name=x)),
    ("name", lambda x: DeadlineBudget(1).commit(x, grace=1)),
    ("name", lambda x: Command(x, plain)),
]
FLAGS = [
    ("optional", lambda x: stage("step", optional=x)),
    ("interrupt", lambda x: DeadlineBudget(1, interrupt=x)),
    ("interrupt", lambda x: observe_async(asynchronous, interrupt=x)),
    ("interrupt", lambda x: Invoker().invoke_async(ASYNC_JOB, interrupt=x)),
    ("auto_advance", ManualClock),
]
CLOCKS = [("clock", lambda x: DeadlineBudget(1, clock=x)), ("clock", lambda x: Invoker(clock=x))]
NOT_POSITIVE_AND_FINITE = [0, -1, timedelta(0), math.inf, -math.inf]


def cases(arguments, values, error, wanted=""):
    return [
        pytest.param(name, call, value, error, wanted, id=f"{name}{index}-{type(value).__name__}")
        for index, (name, call) in enumerate(arguments)
        for value in values
    ]


def only(*names):
    return [argument for argument in DURATIONS if argument[0] in names]


@pytest.mark.parametrize(
    ("name", "call", "value", "error", "wanted"),
    [
        *cases(DURATIONS, [math.nan], ValueError, "NaN"),
        *cases(DURATIONS, [True, False, "1"], TypeError, "seconds"),
        *cases(only("total", "default", "delay", "reserve", "when"), [None], TypeError, "seconds"),
        *cases(
            only("total", "default"), NOT_POSITIVE_AND_FINITE, ValueError, "positive and finite"
        ),
        *cases(only("reserve"), [-1, math.inf], ValueError),
        *cases(only("when"), [math.inf, datetime(2030, 1, 1)], ValueError),
        *cases(only("when"), [timedelta(1)], TypeError),
        *cases([DURATIONS[1]], [0, -1], ValueError, "positive"),
        *cases([DURATIONS[4]], [-1, math.inf], ValueError),
        *cases(
            [("timeout", lambda x: Command("job", plain, x))], [True, "1"], TypeError, "seconds"
        ),
        *cases(TOKENS, [CancellationSource()], TypeError, r"\.token"),
        *cases(TOKENS, [5, False, DeadlineBudget(1)], TypeError, "[tT]oken"),
        *cases(SYNC_FUNCTIONS + ASYNC_FUNCTIONS, [5], TypeError, "callable"),
        *cases(SYNC_FUNCTIONS, [asynchronous], TypeError, "async"),
        *cases(ASYNC_FUNCTIONS, [plain], TypeError, "async"),
        *cases(NAMES, [5], TypeError, "string"),
        *cases(FLAGS, ["no"], TypeError, "True or False"),
        *cases(CLOCKS, [5, ManualClock], TypeError, "Clock"),
        *cases([("future", result_of)], [5], TypeError, "Future"),
        *cases([("awaitable", result_of_async)], [5, asynchronous], TypeError, "coroutine"),
        *cases([("iterable", guard)], [5, plain], TypeError),
        *cases([("errors", as_cancellation)], [KeyError(), int, NEVER], TypeError, "class"),
        *cases([("timeouts", Invoker)], [5, [("job", 1)]], TypeError, "mapping"),
        *cases([("command", Invoker().invoke)], [plain], TypeError, "Command"),
        *cases([("command", lambda x: Invoker().invoke(x, deadline=NEVER))], ["job"], TypeError),
        *cases(
            [("timeout", lambda x: Invoker().invoke(JOB, timeout=x, deadline=NEVER))],
            [0, 1],
            TypeError,
            "deadline",
        ),
        *cases([("count", ManualClock().wait_for_sleepers)], [True, "1", 0.5], TypeError),
        *cases([("kind", StopReport)], ["fine", None], ValueError, "success"),
        *cases([("value", lambda x: StopReport("caller-requested", x))], [0], ValueError, "None"),
    ],
)
def test_error_names_the_argument_and_says_what_is_wanted(name, call, value, error, wanted):
    with pytest.raises(error, match=rf"\b{name}\b") as raised:
        if inspect.iscoroutine(result := call(value)):
            drive(result)
    assert raised.match(wanted)
    assert current_token() is NEVER


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (observe, "without calling"),
        (observe_async, "without calling"),
        (result_of, "result_of_async"),
    ],
)
def test_coroutine_in_the_wrong_place_is_closed_with_a_hint(call, hint):
    coroutine = asynchronous()
    with pytest.raises(TypeError, match=hint):
        drive(call(coroutine))
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


def _generator(token):
    yield 1


async def _async_generator(token):
    yield 1


@pytest.mark.parametrize("operation", [_generator, _async_generator])
async def test_a_generator_function_is_not_reported_as_a_success(operation):
    with pytest.raises(TypeError, match=r"operation is an? .*generator.*guard"):
        observe(operation)
    with pytest.raises(TypeError, match=r"operation is an? .*generator.*guard"):
        await observe_async(operation)


def test_a_generator_is_a_value_like_any_other():
    assert list(observe(lambda token: _generator(token)).unwrap()) == [1]


def test_a_commit_without_its_with_is_logged(caplog):
    with DeadlineBudget(5) as budget:
        budget.commit("charge", grace=1)
    assert caplog.messages == ["commit 'charge' did nothing: write `with budget.commit(...):`"]
