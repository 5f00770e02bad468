"""Django under each server interface: with the entry in MIDDLEWARE, and wrapped as a whole."""

import asyncio
import gc
import logging
import queue
import sys
import threading
import time
from contextlib import ExitStack, nullcontext

import pytest

from stopcard import check, current_token, shield, sleep
from stopcard.integrations import asgi, wsgi
from stopcard.integrations._web import stopper
from stopcard.patching import patch_blocking
from tests.integrations.servers import (
    answer,
    fetch,
    request,
    under_uvicorn,
    under_werkzeug,
)

django = pytest.importorskip("django")

from django.conf import settings  # noqa: E402
from django.core.asgi import get_asgi_application  # noqa: E402
from django.core.exceptions import ImproperlyConfigured  # noqa: E402
from django.core.signals import request_finished  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.db import connections  # noqa: E402
from django.http import HttpResponse  # noqa: E402
from django.test import RequestFactory, override_settings  # noqa: E402
from django.urls import path  # noqa: E402

from stopcard.integrations.django import DeadlineMiddleware  # noqa: E402

OURS = f"{__name__}.TrustingReads"
TIMED_OUT = (504, b"Gateway Timeout")
FORMS = "MIDDLEWARE", "wrapped"
ALONE = [(interface, form, "alone") for interface in ("wsgi", "asgi") for form in FORMS]
WITH_SYNC_MIDDLEWARE = [("asgi", form, "sync middleware") for form in FORMS]
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT tick() UNION ALL SELECT x FROM n) SELECT count(*) FROM n"


class TrustingReads(DeadlineMiddleware):
    header_methods = disconnect_methods = ("GET",)


def sync_only(get_response):
    def middleware(request):
        if "overrun" in request.GET:
            settings.ROOT_URLCONF.late(request, 0)
        return get_response(request)

    return middleware


class Site:
    def __init__(self, interface, form, behind):
        self.interface, self.form, self.behind = interface, form, behind
        self.events, self.go_on = queue.SimpleQueue(), threading.Event()
        views = "plain awaits checks shielded query late fails write remaining"
        self.urlpatterns = [path(f"{name}/<int:id>", getattr(self, name)) for name in views.split()]

    def plain(self, request, id):
        self.database = connections["default"]
        self.database.ensure_connection()
        self.events.put("started")
        try:
            sleep(3600)
        finally:
            self.events.put("ended")

    async def awaits(self, request, id):
        self.events.put("started")
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(0.04)  # which a second cancellation would cut short
            self.events.put("ended")

    async def checks(self, request, id):
        self.clock.advance(5)
        check()

    async def shielded(self, request, id):
        with shield(None):
            self.clock.advance(5)
            await asyncio.sleep(0.04)
            self.events.put("shielded")
        await asyncio.sleep(3600)

    def query(self, request, id):
        database = connections["default"]
        database.ensure_connection()
        database.connection.create_function("tick", 0, lambda: self.clock.advance(5))
        database.cursor().execute(ENDLESS)

    def late(self, request, id):
        self.clock.advance(6)
        time.sleep(0.03)  # while the request's task hears of it
        return HttpResponse("late")

    def fails(self, request, id):
        self.late(request, id)
        raise KeyError("late")

    def write(self, request, id):
        self.events.put("started")
        self.go_on.wait(30)
        check()
        self.events.put("written")
        return HttpResponse()

    def remaining(self, request, id):
        return HttpResponse(repr(current_token().remaining))

    def finished(self, **_):
        self.events.put("finished")

    def next(self, count=1):
        return [self.events.get(timeout=30) for _ in range(count)]


def configured(**values):
    if not settings.configured:
        settings.configure(SECRET_KEY="for the mail of a logged error")
    return override_settings(ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None, **values)


@pytest.fixture(scope="module", params=ALONE + WITH_SYNC_MIDDLEWARE, ids="-".join)
def running(request, tmp_path_factory):
    site = Site(*request.param)
    wrapped = site.form == "wrapped"
    middleware = [OURS] * (not wrapped) + [f"{__name__}.sync_only"] * (site.behind != "alone")
    middleware.append("django.middleware.common.CommonMiddleware")
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": tmp_path_factory.mktemp("db") / "db",
    }
    with ExitStack() as stack:
        stack.enter_context(
            configured(MIDDLEWARE=middleware, ROOT_URLCONF=site, STOPCARD_TIMEOUT=5)
        )
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(
            connections, "settings", connections.configure_settings({"default": database})
        )
        make, module, server = {
            "wsgi": (get_wsgi_application, wsgi, under_werkzeug),
            "asgi": (get_asgi_application, asgi, lambda app: under_uvicorn(app, lifespan="off")),
        }[site.interface]
        options = {"disconnect_methods": ["GET"]} if module is asgi else {}
        options["header_methods"] = ["GET"]
        app = module.DeadlineMiddleware(make(), 5, **options) if wrapped else make()
        request_finished.connect(site.finished)
        stack.callback(request_finished.disconnect, site.finished)
        site.port = stack.enter_context(server(app))
        yield site


@pytest.fixture
def site(running, clock, caplog):
    """Each request must end with one `request_finished`, which the test takes from the events."""
    running.clock = clock
    running.go_on.clear()
    yield running
    assert fetch(running.port, "/remaining/0")[0] == 200
    assert running.next() == ["finished"] and running.events.empty()
    if django.VERSION < (6,):
        gc.collect()
    records = caplog.get_records("call") + caplog.records
    logged = [each for each in records if each.levelno >= logging.WARNING]
    if sys.version_info[:2] == (3, 14):  # whose `shield` logs any cancellation through asgiref
        logged = [each for each in logged if "CancelledError exception in shielded" not in each.msg]
    assert [each for each in logged if each.name not in ("stopcard", "django.request")] == []


@pytest.fixture
def asgi_site(site):
    if site.interface == "wsgi":
        pytest.skip("a WSGI server does not tell of a hang-up")
    if django.VERSION < (5,):
        pytest.skip("Django does not act on a hang-up")
    return site


def needs_a_cancellation_passed_on(site):
    if site.behind != "alone":
        pytest.importorskip("asgiref", "3.8")


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "stopcard"]


@pytest.mark.parametrize("patched", [False, True])
def test_a_stopped_view_gets_a_504_and_gives_its_connection_back(
    site, clock, reports, caplog, patched
):
    with patch_blocking() if patched else nullcontext(), request(site.port, "/plain/1") as client:
        assert site.next() == ["started"]
        clock.advance(5)
        assert answer(client) == TIMED_OUT
        assert site.next(2) == ["ended", "finished"]
    assert site.database.connection is None
    [report] = reports
    assert report.name == ("GET /plain/1" if site.form == "wrapped" else "GET /plain/<int:id>")
    assert caplog.messages == [f"504 for {report.timeline()}"]


def test_a_stopped_query_is_logged_once_with_its_place(site, caplog):
    with patch_blocking():
        assert fetch(site.port, "/query/1") == TIMED_OUT
    assert site.next() == ["finished"]
    [logged] = caplog.records
    assert logged.exc_info is not None and " in query" in logged.getMessage()


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_async_view_is_interrupted_once(site, clock, reports, method):
    patched = site.interface == "wsgi" or method == "POST"  # a thread awaits it under WSGI
    if not patched:
        needs_a_cancellation_passed_on(site)
    with patch_blocking() if patched else nullcontext():
        with request(site.port, "/awaits/1", method=method) as client:
            assert site.next() == ["started"]
            clock.advance(5)
            assert answer(client) == TIMED_OUT
            assert site.next(2) == ["ended", "finished"]
    assert "awaits" in [frame.name for frame in reports[0].where]


def test_an_async_view_that_ends_just_before_the_interrupt_leaves_no_task_behind(site, reports):
    assert fetch(site.port, "/checks/1") == TIMED_OUT
    assert site.next() == ["finished"]
    assert reports[0].where[-1].name == "checks"


@pytest.mark.parametrize("running", WITH_SYNC_MIDDLEWARE, indirect=True, ids="-".join)
def test_an_async_view_that_a_late_sync_middleware_begins_is_interrupted(site):
    needs_a_cancellation_passed_on(site)
    assert fetch(site.port, "/awaits/1?overrun") == TIMED_OUT
    assert site.next(3) == ["started", "ended", "finished"]


def test_a_shield_in_an_async_view_holds_off_the_stop_until_it_is_left(site):
    with patch_blocking():
        assert fetch(site.port, "/shielded/1") == TIMED_OUT
    assert site.next(2) == ["shielded", "finished"]


def test_a_late_response_is_sent_and_a_late_error_is_logged(site, caplog, monkeypatch):
    monkeypatch.setattr(stopper, "MOMENT", 30)  # so that a loaded machine does not miss it
    assert fetch(site.port, "/late/1") == (200, b"late")
    assert fetch(site.port, "/fails/1")[0] == 500
    assert site.next(2) == ["finished"] * 2
    assert [repr(each.exc_info[1]) for each in caplog.records if each.exc_info] == [
        "KeyError('late')"
    ]
    assert warnings_of(caplog) == []


@pytest.mark.parametrize(("method", "limit"), [("GET", b"2.0"), ("POST", b"5.0")])
def test_a_header_shortens_the_limit_of_a_read(site, method, limit):
    assert fetch(site.port, "/remaining/1", [("grpc-timeout", "2S")], method) == (200, limit)
    assert site.next() == ["finished"]


@pytest.mark.parametrize(
    ("method", "view"), [("GET", "plain"), ("GET", "awaits"), ("POST", "awaits")]
)
def test_a_hang_up_ends_the_view(asgi_site, clock, method, view):
    with request(asgi_site.port, f"/{view}/1", method=method):
        assert asgi_site.next() == ["started"]
    if (view, asgi_site.form, asgi_site.behind) == ("plain", "MIDDLEWARE", "sync middleware"):
        clock.advance(5)  # Django's cancellation is stuck behind the view's thread
    assert asgi_site.next(2) == ["ended", "finished"]


def test_a_hang_up_stops_no_thread_unless_its_method_is_listed(site):
    with request(site.port, "/write/1", method="POST"):
        assert site.next() == ["started"]
    time.sleep(0.05)  # for Django to act on it
    site.go_on.set()
    assert site.next(2) == ["written", "finished"]


@pytest.mark.only("asyncio")
async def test_a_thread_behind_a_bridge_to_wsgi_keeps_its_connections():
    """It may be serving another request by the time this one ends."""
    site = Site("wsgi", "wrapped", "alone")

    async def bridge(scope, receive, send):  # which, like Starlette's, never closes the response
        environ = RequestFactory().get("/remaining/1").environ
        await asyncio.to_thread(get_wsgi_application(), environ, lambda *_: None)

    request_finished.connect(site.finished)
    with configured(MIDDLEWARE=[], ROOT_URLCONF=site):
        scope = {"type": "http", "method": "POST", "path": "/", "headers": []}
        await asgi.DeadlineMiddleware(bridge, 5)(scope, None, None)
    assert request_finished.disconnect(site.finished) and site.events.empty()


@pytest.mark.parametrize("value", ["missing", "5", 0])
def test_a_missing_or_bad_setting_is_refused_by_name(value):
    with configured(STOPCARD_TIMEOUT=value):
        if value == "missing":
            del settings.STOPCARD_TIMEOUT
        with pytest.raises(ImproperlyConfigured, match=r"^STOPCARD_TIMEOUT must"):
            DeadlineMiddleware(print)


def test_a_function_chooses_the_limit_and_a_subclass_the_answer(auto_clock):
    class Apologetic(DeadlineMiddleware):
        def on_timeout(self, request):
            return HttpResponse(f"sorry after {auto_clock.elapsed:g} s", status=503)

    with configured(STOPCARD_TIMEOUT=lambda request: None if request.path == "/export" else 2):
        middleware = Apologetic(lambda request: sleep(60) or HttpResponse("done"))
        assert middleware(RequestFactory().get("/")).content == b"sorry after 2 s"
        assert middleware(RequestFactory().get("/export")).content == b"done"


def test_by_default_a_header_shortens_nothing(clock):
    with configured(STOPCARD_TIMEOUT=5):
        middleware = DeadlineMiddleware(lambda _: HttpResponse(repr(current_token().remaining)))
        assert middleware(RequestFactory().get("/", HTTP_GRPC_TIMEOUT="2S")).content == b"5.0"
