import time

import anyio
import pytest
import tenacity
from tenacity import retry_if_not_exception_type, retry_if_result, stop_after_attempt, wait_fixed

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    check,
    scope,
    sleep,
    stage,
)
from stopcard.integrations.tenacity import retrying, retrying_async
from stopcard.patching import patch_blocking

ANYTHING = retry_if_not_exception_type(KeyError)


class Flaky:
    def __init__(self, failures=10**9):
        self.calls, self.failures = 0, failures

    def __call__(self):
        self.calls += 1
        if self.calls <= self.failures:
            raise ConnectionError(self.calls)
        return "done"


def test_the_objects_are_tenacitys_own():
    assert type(retrying()) is tenacity.Retrying
    assert type(retrying_async()) is tenacity.AsyncRetrying


def test_backoff_sleeps_on_the_tokens_clock(auto_clock):
    assert retrying(wait=wait_fixed(3600))(Flaky(2)) == "done"
    assert auto_clock.elapsed == 7200


@pytest.mark.parametrize(("total", "calls"), [(3, 1), (3.001, 2), (10, 4)])
def test_last_error_is_raised_at_once_when_the_backoff_cannot_fit(auto_clock, total, calls):
    with pytest.raises(ConnectionError) as caught, DeadlineBudget(total):
        retrying(wait=wait_fixed(3))(Flaky())
    assert (caught.value.args, auto_clock.elapsed) == ((calls,), 3 * (calls - 1))


async def test_async_loop_raises_the_last_error_when_the_backoff_cannot_fit(auto_clock):
    call = Flaky()
    with pytest.raises(ConnectionError), DeadlineBudget(10):
        async for attempt in retrying_async(wait=wait_fixed(3)):
            with attempt:
                call()
    assert (call.calls, auto_clock.elapsed) == (4, 9)


def test_users_own_stop_ends_as_in_tenacity():
    with pytest.raises(tenacity.RetryError), DeadlineBudget(3600):
        retrying(stop=stop_after_attempt(2))(Flaky())


def test_unwanted_result_that_runs_out_of_time_is_a_retry_error(auto_clock):
    with pytest.raises(tenacity.RetryError), DeadlineBudget(1):
        retrying(wait=wait_fixed(3), retry=retry_if_result(bool))(lambda: "busy")


def test_error_callback_answers_when_the_backoff_cannot_fit(auto_clock):
    loop = retrying(wait=wait_fixed(3), retry_error_callback=lambda state: "fallback")
    with DeadlineBudget(1):
        assert loop(Flaky()) == "fallback"


@pytest.mark.parametrize("wrapped", [False, True])
def test_interrupted_call_is_not_retried_and_leaves_as_an_ordinary_error(clock, wrapped):
    def call():
        calls.append(clock.advance(5))
        try:
            time.sleep(60)
        except Exception as error:
            if wrapped:
                raise ConnectionError from error
            raise

    calls, caught = [], []
    loop = retrying(stop=stop_after_attempt(1), retry_error_callback=lambda state: "fallback")
    with patch_blocking(), pytest.raises(DeadlineExceeded), DeadlineBudget(5):
        try:
            loop(call)
        except Exception as error:
            caught.append(type(error))
    assert (len(calls), caught) == (1, [ConnectionError if wrapped else Interrupted])


@pytest.mark.parametrize("kind", [Cancelled, Interrupted])
@pytest.mark.parametrize("grouped", [False, True])
def test_stop_of_any_token_is_never_retried(grouped, kind):
    other = CancellationSource()
    other.cancel()
    stop = kind(other.token)
    error = BaseExceptionGroup("tasks", [stop, ValueError()]) if grouped else stop
    with pytest.raises(type(error)):
        for attempt in retrying(retry=ANYTHING, stop=stop_after_attempt(2)):
            with attempt:
                raise error
    assert attempt.retry_state.attempt_number == 1


async def test_frameworks_cancellation_is_never_retried():
    with anyio.move_on_after(0) as theirs:
        async for attempt in retrying_async(retry=ANYTHING, stop=stop_after_attempt(2)):
            with attempt:
                await anyio.sleep_forever()
    assert (theirs.cancelled_caught, attempt.retry_state.attempt_number) == (True, 1)


def test_no_attempt_starts_after_a_stop():
    source, call = CancellationSource(), Flaky()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        retrying()(call)
    assert call.calls == 0


def test_failure_after_a_stop_raises_the_stop_with_that_cause():
    source = CancellationSource()

    def call():
        source.cancel()
        raise ConnectionError

    with pytest.raises(Cancelled) as caught, scope(source.token):
        retrying(retry_error_callback=lambda state: "fallback")(call)
    assert isinstance(caught.value.__cause__, ConnectionError)


async def test_stop_ends_an_async_backoff(clock):
    async def cancel():
        await clock.wait_for_sleepers_async()
        source.cancel()

    source, call = CancellationSource(), Flaky()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        with pytest.raises(Cancelled), scope(source.token):
            await retrying_async(wait=wait_fixed(3600))(call)
    assert call.calls == 1


def test_attempts_own_limit_is_retried_until_the_budget_ends(auto_clock):
    with pytest.raises(DeadlineExceeded), DeadlineBudget(2.5):
        for attempt in retrying():
            with attempt, stage("attempt", limit=1):
                sleep(60)
    assert (attempt.retry_state.attempt_number, auto_clock.elapsed) == (3, 2.5)


def test_decorated_function_follows_the_token_of_each_call(auto_clock):
    @retrying(wait=wait_fixed(3)).wraps
    def call(flaky):
        check()
        return flaky()

    with pytest.raises(ConnectionError), DeadlineBudget(1):
        call(Flaky(1))
    assert call(Flaky(1)) == "done"


async def test_async_hooks_are_awaited():
    seen = []

    def hook(name, result):
        async def run(state):
            seen.append(name)
            return result(state)

        return run

    loop = retrying_async(
        before=hook("before", lambda state: None),
        retry=hook("retry", lambda state: state.outcome.failed),
        stop=hook("stop", lambda state: False),
    )
    call = Flaky(1)
    async for attempt in loop:
        with attempt:
            call()
    assert seen == ["before", "retry", "stop", "before", "retry"]


OTHER_OPTIONS = [
    {"stop": stop_after_attempt(100)},
    {"retry": ANYTHING},
    {"before": lambda state: None},
]


@pytest.mark.parametrize("options", OTHER_OPTIONS, ids=lambda options: next(iter(options)))
def test_retry_with_keeps_every_rule(auto_clock, options):
    source, flaky = CancellationSource(), Flaky()

    @retrying(wait=wait_fixed(10), retry=ANYTHING).wraps
    def call(function):
        return function()

    def ctrl_c():
        raise KeyboardInterrupt

    other = call.retry_with(**options).retry_with(**options)
    with pytest.raises(ConnectionError), DeadlineBudget(25):
        other(flaky)
    with pytest.raises(KeyboardInterrupt), DeadlineBudget(25):
        other(ctrl_c)
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        other(flaky)
    assert (flaky.calls, auto_clock.elapsed) == (3, 20)


async def test_async_retry_with_and_assignment_keep_the_rules(auto_clock):
    @retrying_async(wait=wait_fixed(10)).wraps
    async def call():
        raise ConnectionError

    with pytest.raises(ConnectionError), DeadlineBudget(5):
        await call.retry_with(stop=stop_after_attempt(100))()
    call.retry.stop = stop_after_attempt(100)
    with pytest.raises(ConnectionError), DeadlineBudget(5):
        await call()
    assert auto_clock.elapsed == 0
