"""Whatever a view does with an `Interrupted`, the client gets one 504 and the log one error."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from functools import partial
from itertools import cycle
from traceback import walk_tb

import pytest

from stopcard import DeadlineExceeded, check, commit, shield, time_limit
from stopcard.integrations import asgi
from stopcard.integrations._web import frameworks, stopper
from stopcard.patching import patch_blocking
from stopcard.patching._install import Library
from stopcard.testing import ManualClock
from tests.integrations.servers import functions_in
from tests.integrations.stopped_views import LIMIT, SITES, post_asgi
from tests.programs import run_program


def frozen_call(clock):
    clock.advance(LIMIT)
    time.sleep(3600)


def passes(clock):
    frozen_call(clock)


def wraps(clock):
    try:
        frozen_call(clock)
    except Exception:
        raise ConnectionError("the cache is down")  # noqa: B904 (as boto3 does)


def answers_200(clock):
    with suppress(Exception):
        frozen_call(clock)
    return 200


def answers_503(clock):
    answers_200(clock)
    return 503


def calls_again(clock):
    answers_200(clock)
    time.sleep(3600)


def retries_for_ever(clock):
    while True:
        answers_200(clock)


def checks(clock):
    clock.advance(LIMIT)
    check()


VIEWS = [passes, wraps, answers_200, answers_503, calls_again, retries_for_ever, checks]


@pytest.fixture(scope="module")
def patched():
    with patch_blocking():
        yield


@pytest.fixture(params=SITES)
def serve(request, patched, clock, monkeypatch):
    pytest.importorskip(request.param.split(",")[0])
    monkeypatch.setattr(stopper, "MOMENT", 30)  # so that a loaded machine does not miss it
    return lambda work: SITES[request.param](partial(work, clock))


@pytest.mark.parametrize("work", VIEWS)
def test_the_answer_is_a_504_which_only_stopcard_logs(serve, reports, caplog, work):
    assert serve(work) == 504
    [report], [logged] = reports, caplog.records
    assert report.kind == "deadline-requested"
    assert (logged.name, logged.levelname) == ("stopcard", "ERROR")
    assert "view" in functions_in(logged)
    assert report.where[-1].name == ("checks" if work is checks else "frozen_call")
    assert work is checks or "in frozen_call" in caplog.text


@pytest.mark.parametrize("then", [wraps, answers_200])
def test_the_logged_traceback_keeps_no_local_of_the_view(serve, caplog, then):
    def has_a_query_set(clock):
        query_set = "whose repr would wait for the database"
        return then(clock) if query_set else None

    assert serve(has_a_query_set) == 504
    frames = [frame for frame, _ in walk_tb(caplog.records[0].exc_info[2])]
    assert [each.f_locals for each in frames if each.f_code is has_a_query_set.__code__] == [{}]


@pytest.mark.parametrize("child_task", [False, True])
def test_after_a_threads_interrupted_cleanup_can_await_and_the_next_await_stops(
    patched, clock, child_task
):
    app, cleaned_up = pytest.importorskip("fastapi").FastAPI(), []
    from fastapi.concurrency import run_in_threadpool

    @app.post("/")
    async def view():
        try:
            await run_in_threadpool(lambda: (clock.advance(LIMIT), overrun(), time.sleep(3600)))
        except Exception:
            await asyncio.sleep(0.06)
            cleaned_up.append(True)
        await asyncio.sleep(3600)

    def overrun():
        with shield(None):
            time.sleep(0.02)  # while the request's task hears of it

    if child_task:
        app.middleware("http")(lambda request, call_next: call_next(request))
    app.add_middleware(asgi.DeadlineMiddleware, timeout=LIMIT)
    assert (post_asgi(app), cleaned_up) == (504, [True])


def test_after_a_commit_the_apps_response_is_sent(serve, reports, caplog):
    def pays_and_notifies(clock):
        with commit(grace=1):
            pass
        answers_200(clock)
        return 201

    assert serve(pays_and_notifies) == 201
    assert (reports[0].kind, caplog.records) == ("success", [])


def test_after_a_commit_a_stop_that_ends_the_view_is_a_504_that_says_so(serve, caplog):
    def pays_and_notifies(clock):
        with commit("pay", grace=1):
            pass
        frozen_call(clock)

    assert serve(pays_and_notifies) == 504
    [logged] = caplog.messages
    assert "commit 'pay' had completed" in logged


def test_a_commit_that_failed_does_not_let_the_response_through(serve):
    def fails_to_pay(clock):
        with suppress(KeyError), commit(grace=1):
            raise KeyError
        return answers_200(clock)

    assert serve(fails_to_pay) == 504


def test_the_interrupted_of_an_inner_limit_is_the_views_own_affair(serve, caplog):
    def falls_back(clock):
        with suppress(DeadlineExceeded), time_limit(1):
            clock.advance(1)
            time.sleep(3600)
        return 200

    assert (serve(falls_back), caplog.records) == (200, [])


def test_another_error_after_an_interrupted_is_logged_beside_the_504(serve, caplog):
    def has_a_bug(clock):
        answers_200(clock)
        raise KeyError("bug")

    assert serve(has_a_bug) == 504
    assert "KeyError: 'bug'" in caplog.text


@pytest.mark.parametrize("library", frameworks.LIBRARIES, ids=lambda library: library.name)
def test_the_installed_frameworks_fit(library, caplog):
    pytest.importorskip(library.name)
    frameworks._check.__wrapped__(library)
    assert caplog.records == []


@pytest.mark.parametrize(
    "changes", [{"oldest": "999"}, {"oldest": "1", "needs": ["starlette.gone:name"]}], ids=repr
)
def test_a_framework_that_does_not_fit_gets_one_warning(monkeypatch, caplog, changes):
    pytest.importorskip("fastapi")
    misfit = Library("starlette", otherwise="it is not known", **changes)
    monkeypatch.setattr(frameworks, "_READ_BY_STOPPER", [misfit])
    assert [SITES["fastapi, child task"](lambda: 200) for _ in range(2)] == [200, 200]
    [warning] = caplog.messages
    assert warning.startswith("starlette ") and warning.endswith("so it is not known")


def print_sentrys_events():
    """Sentry patches the frameworks for good, so this runs in a process of its own."""
    import sentry_sdk
    from sentry_sdk.integrations.django import DjangoIntegration
    from sentry_sdk.integrations.fastapi import FastApiIntegration
    from sentry_sdk.integrations.flask import FlaskIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration
    from sentry_sdk.integrations.starlette import StarletteIntegration

    events = []

    class Transport(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    def functions(event):
        frames = event["exception"]["values"][-1]["stacktrace"]["frames"]
        return [frame["function"] for frame in frames]

    logging.getLogger().addHandler(logging.NullHandler())
    usual = [DjangoIntegration(), FastApiIntegration(), FlaskIntegration(), StarletteIntegration()]
    found = []
    for integrations in usual, [*usual, LoggingIntegration(event_level=logging.ERROR)]:
        options = {"integrations": integrations, "auto_enabling_integrations": False}
        sentry_sdk.init("http://key@127.0.0.1/1", transport=Transport, **options)
        with ManualClock().install() as clock, patch_blocking():
            for name, work in zip(SITES, cycle([checks, wraps, answers_200])):
                status = SITES[name](partial(work, clock))
                found.append([name, status, ["view" in functions(each) for each in events]])
                events.clear()
    print(json.dumps(found))


def test_each_504_is_one_event_in_sentry_whose_stack_shows_the_view():
    for name in "sentry_sdk", "blinker", "django", "flask", "fastapi":
        pytest.importorskip(name)
    printed = run_program(f"import {__name__} as test; test.print_sentrys_events()", "-W", "ignore")
    assert json.loads(printed) == [[name, 504, [True]] for name in SITES] * 2
