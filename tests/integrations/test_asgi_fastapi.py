"""The middleware in a FastAPI app under uvicorn."""

import asyncio
import gc
import logging
import queue
import threading
import time
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

import httpx
import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, Response, WebSocket
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.applications import Starlette
from starlette.routing import Mount

from stopcard import (
    CancellationSource,
    DeadlineBudget,
    check,
    commit,
    current_token,
    scope,
    shield,
    sleep,
    sleep_async,
    stage,
)
from stopcard.integrations._web import stopper
from stopcard.integrations.asgi import DeadlineMiddleware
from tests.integrations.servers import (
    HEADER_CASES,
    answer,
    eventually,
    fetch,
    request,
    under_uvicorn,
)

TIMED_OUT = (504, b"Gateway Timeout")
READS = {"header_methods": ["GET"], "disconnect_methods": ["GET"]}
BODY = bytes(range(256)) * 4096


async def pass_on(request, call_next):
    return await call_next(request)


async def answer_errors(request, call_next):
    try:
        return await call_next(request)
    except Exception as error:
        return Response(repr(error), 500)


class Site:
    """One app for each order of middleware. The tests share it, since uvicorn stops slowly."""

    def __init__(self, arrangement):
        self.events = events = queue.SimpleQueue()
        self.go_on = threading.Event()
        self.clock = None
        self.app = app = FastAPI()

        if arrangement in ("outside", "around the app"):
            app.middleware("http")(pass_on)
            app.middleware("http")(pass_on)
        if arrangement == "around the app":
            self.app = DeadlineMiddleware(app, 5, **READS)
        else:
            app.add_middleware(DeadlineMiddleware, timeout=5, **READS)
        if arrangement == "inside":
            app.middleware("http")(pass_on)

        def sync_resource():
            try:
                yield
            finally:
                events.put("sync resource closed")

        async def async_resource():
            try:
                yield
            finally:
                await asyncio.sleep(0.001)
                events.put("async resource closed")

        @contextmanager
        def noted():
            events.put("started")
            try:
                yield
            finally:
                events.put("ended")

        resources = [Depends(sync_resource), Depends(async_resource)]

        @app.get("/await", dependencies=resources)
        async def plain_await():
            with noted():
                await asyncio.sleep(3600)

        @app.get("/wait", dependencies=resources)
        async def stopcard_wait():
            with noted():
                await sleep_async(3600)

        @app.get("/def", dependencies=resources)
        def in_thread():
            with noted():
                sleep(3600)

        @app.get("/check")
        async def busy():
            self.clock.advance(5)
            check()

        @app.get("/remaining")
        def remaining():
            return current_token().remaining

        @app.api_route("/echo", methods=["GET", "POST"])
        async def echo(request: Request):
            await asyncio.sleep(0.03)  # while the middleware reads ahead
            return Response(await request.body())

        @app.get("/ignore")
        async def ignore_the_body():
            await asyncio.sleep(0.03)

        @app.post("/write")
        async def write(request: Request):
            await request.body()
            events.put("started")
            events.put((await request.receive())["type"])
            await asyncio.sleep(0.03)
            check()
            events.put("written")

        async def outlast(note):
            self.clock.advance(60)
            await asyncio.sleep(0.02)
            check()
            events.put(note)

        @app.get("/stream")
        async def stream():
            async def chunks():
                yield b"a"
                await asyncio.to_thread(self.go_on.wait, 30)
                await outlast("streamed")
                yield b"b"

            return StreamingResponse(chunks())

        @app.get("/background")
        async def background(tasks: BackgroundTasks):
            tasks.add_task(self.go_on.wait, 30)
            tasks.add_task(outlast, "async task done")
            tasks.add_task(lambda: (check(), events.put("sync task done")))

        @app.post("/late")
        async def late(tasks: BackgroundTasks):
            tasks.add_task(outlast, "task done")
            self.clock.advance(6)
            return "late"

        @app.get("/late-stream")
        async def late_stream():
            self.clock.advance(6)  # the interrupt comes before the stream's own task starts
            return StreamingResponse(iter([b"a", b"b"]))

        @app.post("/pay")
        async def pay():
            with DeadlineBudget(60) as budget, budget.commit(grace=None):
                await outlast("paid")

        @app.post("/pay-in-a-thread")
        def pay_in_a_thread():
            with DeadlineBudget(60) as budget, budget.commit(grace=None):
                self.clock.advance(60)
                events.put("paid")

        async def own_budget():
            with DeadlineBudget(60) as budget:
                yield budget

        @app.post("/pay-in-a-dependencys-budget", dependencies=[Depends(own_budget)])
        async def pay_in_a_dependencys_budget():
            with commit(grace=None):
                await outlast("paid")

        def overrun():
            self.clock.advance(6)
            time.sleep(0.03)  # while the request's task hears of it

        @app.get("/late-def", dependencies=resources)
        def late_in_a_thread() -> list[int]:
            overrun()
            return [1]

        @app.get("/late-error", dependencies=resources)
        def late_error():
            overrun()
            raise KeyError("late")

        @app.get("/late-async-error")
        async def late_async_error():
            self.clock.advance(6)
            raise KeyError("late")

        @app.get("/late-dependency", dependencies=[Depends(overrun)])
        async def late_dependency():
            await asyncio.sleep(3600)

        @app.get("/threads")
        async def series_of_threads():
            while True:
                await run_in_threadpool(noted()(overrun))

        async def hung_cleanup():
            try:
                yield
            except KeyError:
                await asyncio.sleep(3600)

        @app.get("/error-after-a-late-dependency", dependencies=[Depends(overrun)])
        @app.get("/error-with-hung-cleanup", dependencies=[Depends(hung_cleanup)])
        def slow_error():
            events.put("started")
            overrun()
            raise KeyError("late")

        @app.get("/shield")
        async def shielded():
            with shield(None):
                await outlast("shielded")
            await asyncio.sleep(3600)

        @app.get("/cleanup")
        async def cleanup(place: str):
            with stage("query", limit=60) if place == "stage" else nullcontext():
                try:
                    if place == "thread":
                        await run_in_threadpool(lambda: (overrun(), check()))
                    self.clock.advance(5)
                    await asyncio.sleep(3600)
                finally:
                    await asyncio.sleep(0.04)  # as a driver does, to cancel its query
                    events.put("cleaned up")

    def next(self, count=1):
        return [self.events.get(timeout=30) for _ in range(count)]


@pytest.fixture(scope="module", params=["alone", "inside", "outside", "around the app"])
def running(request):
    """`inside` and `outside` say where the middleware is, as seen from a BaseHTTPMiddleware."""
    site = Site(request.param)
    loop = "auto" if request.param in ("alone", "around the app") else "asyncio"
    with under_uvicorn(site.app, loop=loop) as site.port:
        yield site


@pytest.fixture
def site(running, clock, caplog):
    running.clock = clock
    running.go_on.clear()
    yield running
    assert fetch(running.port, "/remaining")[0] == 200
    assert running.events.empty()
    logged = [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert [each for each in logged if not each.getMessage().startswith("504 for ")] == []


@pytest.fixture
def long_moment(monkeypatch):
    """So that a loaded machine does not miss it."""
    monkeypatch.setattr(stopper, "MOMENT", 30)


def kinds(reports, path):
    return eventually(lambda: [each.kind for each in reports if (each.name or "").endswith(path)])


UNWOUND = ["ended", "async resource closed", "sync resource closed"]


def assert_unwound(site, caplog):
    """An older FastAPI leaves a cancelled request's sync dependency to the garbage collector."""
    assert site.next(2) == UNWOUND[:2]
    while True:
        with suppress(queue.Empty):
            assert site.events.get(timeout=0.05) == UNWOUND[2]
            return
        for record in caplog.records:
            record.exc_info = None  # which holds the dependency's frame
        fetch(site.port, "/remaining")  # an idle thread of anyio's holds its last job
        gc.collect()


@pytest.mark.parametrize("path", ["/await", "/wait", "/def"])
def test_expiry_ends_the_handler_and_its_dependencies_and_answers_504(
    site, clock, reports, caplog, path
):
    with request(site.port, path) as connection:
        assert site.next() == ["started"]
        clock.advance(5)
        assert answer(connection) == TIMED_OUT
    assert_unwound(site, caplog)
    assert kinds(reports, path) == ["deadline-requested"]
    assert {"plain_await", "stopcard_wait", "in_thread"} & {each.name for each in reports[0].where}


@pytest.mark.parametrize("path", ["/await", "/wait", "/def"])
def test_hanging_up_ends_the_handler_and_its_dependencies(site, reports, caplog, path):
    with request(site.port, path):
        assert site.next() == ["started"]
    assert_unwound(site, caplog)
    assert kinds(reports, path) == ["caller-requested"]


def test_a_check_that_finds_the_expiry_first_answers_504(site, reports):
    assert fetch(site.port, "/check") == TIMED_OUT
    assert kinds(reports, "/check") == ["deadline-requested"]


def test_hanging_up_does_not_cut_a_write_in_half(site):
    with request(site.port, "/write", method="POST", body=b"order"):
        assert site.next() == ["started"]
    assert site.next(2) == ["http.disconnect", "written"]


def test_headers_only_ever_shorten_the_limit(site):
    for headers, seconds in HEADER_CASES:
        assert fetch(site.port, "/remaining", headers) == (200, b"%r" % float(seconds))


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_the_request_body_arrives_whole_and_the_connection_can_be_used_again(site, method):
    with request(site.port, "/echo", method=method, body=BODY) as connection:
        assert answer(connection) == (200, BODY)
        connection.request(method, "/echo", b"again")
        assert answer(connection) == (200, b"again")


@pytest.mark.parametrize(("path", "status"), [("/ignore", b"200"), ("/echo", b"100")])
def test_100_continue_is_sent_only_for_an_app_that_reads(site, path, status):
    pytest.importorskip("starlette", "0.39", "its own middleware reads")
    with request(site.port, path, [("Expect", "100-continue"), ("Content-Length", 1)]) as client:
        with client.sock.makefile("rb") as stream:
            assert stream.readline().split()[1] == status
            if status == b"100":
                client.send(b"x")
                assert [stream.readline(), stream.readline()] == [b"\r\n", b"HTTP/1.1 200 OK\r\n"]


def test_a_stream_outlasts_the_limit(site, reports):
    with request(site.port, "/stream") as connection, connection.getresponse() as response:
        assert response.read(1) == b"a"
        site.go_on.set()
        assert response.read() == b"b"
    assert site.next() == ["streamed"]
    assert kinds(reports, "/stream") == ["success"]


def test_background_tasks_outlast_the_limit_and_the_connection(site, reports):
    assert fetch(site.port, "/background") == (200, b"null")
    site.go_on.set()
    assert site.next(2) == ["async task done", "sync task done"]
    assert kinds(reports, "/background") == ["success"]


def test_a_late_response_is_sent_and_its_background_task_runs(site, reports, long_moment):
    assert fetch(site.port, "/late", method="POST") == (200, b'"late"')
    assert site.next() == ["task done"]
    assert kinds(reports, "/late") == ["deadline-requested"]


def test_a_late_response_from_a_thread_is_sent(site, reports, long_moment):
    assert fetch(site.port, "/late-def") == (200, b"[1]")
    assert site.next(2) == UNWOUND[1:]
    assert kinds(reports, "/late-def") == ["deadline-requested"]


@pytest.mark.parametrize(
    ("path", "events"), [("/late-error", UNWOUND[1:]), ("/late-async-error", [])]
)
def test_a_late_error_reaches_the_server(site, caplog, long_moment, path, events):
    assert fetch(site.port, path)[0] == 500
    assert site.next(len(events)) == events
    [logged] = eventually(lambda: [each for each in caplog.records if each.exc_info])
    assert repr(logged.exc_info[1]) == "KeyError('late')"
    caplog.clear()


@pytest.mark.parametrize("path", ["/error-after-a-late-dependency", "/error-with-hung-cleanup"])
def test_a_late_error_is_logged_even_if_the_answer_is_a_504(site, caplog, path):
    assert fetch(site.port, path)[0] in (500, 504)
    eventually(lambda: caplog.text)
    assert len(caplog.records) == 1
    ran = site.next(site.events.qsize())  # on a loaded machine, the stop may come first
    assert ("KeyError: 'late'" in caplog.text) == bool(ran)
    caplog.clear()


def test_a_handler_that_goes_on_after_its_late_thread_is_stopped(site):
    assert fetch(site.port, "/late-dependency") == TIMED_OUT


def test_a_series_of_threads_is_stopped_between_two_of_them(site):
    assert fetch(site.port, "/threads") == TIMED_OUT
    events = site.next(site.events.qsize())
    assert events.count("started") == events.count("ended")


def test_a_shield_holds_off_the_stop_until_it_is_left(site):
    assert fetch(site.port, "/shield") == TIMED_OUT
    assert site.events.get_nowait() == "shielded"


@pytest.mark.parametrize("place", ["task", "thread", "stage"])
def test_a_handler_is_stopped_only_once_so_its_cleanup_can_await(site, place):
    assert fetch(site.port, f"/cleanup?place={place}") == TIMED_OUT
    assert site.events.get_nowait() == "cleaned up"


def test_a_stream_that_starts_as_the_limit_strikes_is_never_cut_short(site, reports):
    assert fetch(site.port, "/late-stream") in (TIMED_OUT, (200, b"ab"))
    assert kinds(reports, "/late-stream") == ["deadline-requested"]


@pytest.mark.parametrize("path", ["/pay", "/pay-in-a-thread", "/pay-in-a-dependencys-budget"])
def test_a_commit_that_outlasts_the_limit_gets_its_response(site, reports, path):
    assert fetch(site.port, path, method="POST") == (200, b"null")
    assert site.next() == ["paid"]
    assert kinds(reports, path) == ["success"]


def test_a_response_object_serves_as_on_timeout_and_lifespan_has_no_limit(auto_clock):
    tokens = []

    @asynccontextmanager
    async def lifespan(app):
        await sleep_async(60)
        yield
        tokens.append(repr(current_token()))

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(DeadlineMiddleware, timeout=5, on_timeout=JSONResponse("busy", 503))
    app.get("/")(lambda: sleep(60))
    with under_uvicorn(app, lifespan="on") as port:
        assert fetch(port, "/") == (503, b'"busy"')
    assert tokens == ["NEVER"]


@pytest.mark.parametrize("base_http_middleware", [False, True])
async def test_fastapi_answers_504_on_each_event_loop(auto_clock, base_http_middleware):
    app = FastAPI()
    if base_http_middleware:
        app.middleware("http")(pass_on)
    app.add_middleware(DeadlineMiddleware, timeout=5)
    app.get("/")(lambda: sleep(60))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        assert (await client.get("http://app/")).status_code == 504


async def get(app, path):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        return await client.get(f"http://app{path}")


@pytest.mark.only("asyncio")
@pytest.mark.parametrize("path", ["/await", "/def"])
async def test_a_middleware_inside_does_not_take_the_stop_for_an_error(clock, path):
    app = FastAPI()
    app.middleware("http")(answer_errors)
    app.middleware("http")(answer_errors)
    app.add_middleware(DeadlineMiddleware, timeout=5)
    app.get("/def")(lambda: (clock.advance(5), time.sleep(0.05), check()))

    @app.get("/await")
    async def wait():
        clock.advance(5)
        await asyncio.sleep(3600)

    assert (await get(app, path)).text == "Gateway Timeout"


@pytest.mark.only("asyncio")
@pytest.mark.parametrize("seconds", [0, 60], ids=["in time", "stopped"])
async def test_a_report_is_named_by_the_routes_template(auto_clock, reports, seconds):
    app, mounted, router = FastAPI(), FastAPI(), APIRouter()
    app.add_middleware(DeadlineMiddleware, timeout=5)
    for owner in app, mounted, router:
        owner.get("/items/{item:int}")(lambda: sleep(seconds))
    app.include_router(router, prefix="/shops/{shop}")
    app.mount("/old", mounted)
    for path in "/items/1", "/shops/2/items/3", "/old/items/4", "/unknown":
        await get(app, path)
    assert [report.name for report in reports] == [
        "GET /items/{item}",
        "GET /shops/{shop}/items/{item}",
        "GET /old/items/{item}",
        "GET /unknown",
    ]


async def test_a_mount_of_starlettes_is_one_template(reports):
    pytest.importorskip("starlette", "1.0", "it does not tell its route")
    app = Starlette(routes=[Mount("/files", Response("a file"))])
    await get(DeadlineMiddleware(app, 5), "/files/a/b")
    assert [report.name for report in reports] == ["GET /files/{path}"]


async def test_a_websocket_has_no_limit(auto_clock):
    app = FastAPI()
    app.add_middleware(DeadlineMiddleware, timeout=5)
    sent = []

    @app.websocket("/")
    async def chat(websocket: WebSocket):
        await websocket.accept()
        await sleep_async(60)
        await websocket.send_text(repr(current_token()))

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message)

    await app({"type": "websocket", "path": "/", "headers": [], "query_string": b""}, receive, send)
    assert sent[-1]["text"] == "NEVER"


@pytest.mark.parametrize("first", ["/times-out", "/keeps-a-token", "/fails-in-a-budget"])
def test_a_request_follows_no_block_of_the_last_one_on_its_connection(clock, first):
    app, button = FastAPI(), CancellationSource()
    app.add_middleware(DeadlineMiddleware, timeout=5)

    async def read(request):
        await asyncio.sleep(0.03)  # so that uvicorn pauses, and resumes in this context
        await request.body()

    @app.post("/times-out")
    async def times_out(request: Request):
        await read(request)
        clock.advance(5)
        check()

    @app.post("/keeps-a-token")
    async def keeps_a_token(request: Request):
        with scope(button.token):
            await read(request)

    @app.post("/fails-in-a-budget")
    async def fails_in_a_budget(request: Request):
        with suppress(KeyError), DeadlineBudget(1):
            await read(request)
            raise KeyError

    app.get("/")(lambda: current_token().remaining)
    with under_uvicorn(app, loop="asyncio") as port:
        with request(port, first, method="POST", body=BODY[:70_000]) as connection:
            assert answer(connection)[0] == (504 if first == "/times-out" else 200)
            button.cancel()
            for _ in range(2):
                connection.request("GET", "/")
                assert answer(connection) == (200, b"5.0")
