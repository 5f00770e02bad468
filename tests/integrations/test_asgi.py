"""The middleware on each event loop, with the test in the server's place."""

import asyncio
import math
import subprocess
import sys
from contextlib import suppress

import anyio
import pytest
import trio

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    check,
    commit,
    current_token,
    scope,
    time_limit,
)
from stopcard.integrations.asgi import DeadlineMiddleware
from tests.integrations.servers import functions_in

pytestmark = pytest.mark.usefixtures("clock")

DISCONNECT = {"type": "http.disconnect"}
START = {"type": "http.response.start", "status": 200}


def chunk(body=b"", more=False):
    return {"type": "http.request", "body": body, "more_body": more}


class Connection:
    """Hands out `incoming` in order, and then waits for more. Each call suspends."""

    def __init__(self, *incoming, method="GET", headers=()):
        self.scope = {"type": "http", "method": method, "path": "/", "headers": list(headers)}
        self.incoming = list(incoming)
        self.reads = self.readers = 0
        self.sent = []

    async def receive(self):
        self.reads += 1
        self.readers += 1
        try:
            assert self.readers == 1
            await until(lambda: self.incoming)
        finally:
            self.readers -= 1
        if isinstance(message := self.incoming.pop(0), Exception):
            raise message
        return message

    async def send(self, message):
        await turns(3)
        self.sent.append(message)

    async def serve(self, app, timeout=5, **options):
        options = {"disconnect_methods": ["GET", "HEAD"], **options}
        await DeadlineMiddleware(app, timeout, **options)(self.scope, self.receive, self.send)
        return self.sent[0]["status"], b"".join(each["body"] for each in self.sent[1:])


async def turns(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def until(condition):
    with anyio.fail_after(30):
        await turns(1)
        while not condition():
            await anyio.sleep(0.001)


async def outwait_the_reader():
    await turns(10)


async def respond(send, body=b"ok"):
    await send(START)
    await send({"type": "http.response.body", "body": body})


async def hang(scope, receive, send):
    await anyio.sleep_forever()


def kinds(reports):
    return [report.kind for report in reports]


@pytest.fixture
def too_slow(clock):
    async def app(scope, receive, send):
        clock.advance(5)
        await anyio.sleep_forever()

    return app


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_expiry_interrupts_the_app_and_answers_504(too_slow, reports, method):
    assert await Connection(method=method).serve(too_slow) == (504, b"Gateway Timeout")
    assert [(each.kind, each.name) for each in reports] == [("deadline-requested", f"{method} /")]


async def test_on_timeout_answers_outside_the_limit_and_finds_the_unread_body(clock):
    async def app(scope, receive, send):
        await until(lambda: not connection.incoming)
        clock.advance(5)
        check()

    async def echo(scope, receive, send):
        assert current_token() is NEVER
        await respond(send, (await receive())["body"])

    connection = Connection(chunk(b"body"))
    assert await connection.serve(app, on_timeout=echo) == (200, b"body")


async def tell_the_limit(scope, receive, send):
    await respond(send, b"%r" % current_token().remaining)


@pytest.mark.parametrize(
    ("method", "options", "limit"),
    [
        ("GET", {}, b"5.0"),
        ("POST", {"header_methods": ["GET"]}, b"5.0"),
        ("POST", {"header_methods": ["post"]}, b"2.0"),
        ("GET", {"timeout": lambda scope: None, "header_methods": ["GET"]}, b"2.0"),
        ("PUT", {"timeout": lambda scope: None}, b"None"),
        ("PUT", {"timeout": lambda scope: len(scope["method"])}, b"3.0"),
    ],
)
async def test_the_limit_comes_from_timeout_and_if_allowed_from_a_header(method, options, limit):
    connection = Connection(method=method, headers=[(b"X-Request-TIMEOUT", b"2S")])
    assert await connection.serve(tell_the_limit, **options) == (200, limit)


async def test_headers_that_can_be_iterated_only_once_still_reach_the_app():
    async def app(scope, receive, send):
        await respond(send, dict(scope["headers"])[b"grpc-timeout"])

    connection = Connection()
    connection.scope["headers"] = iter([(b"grpc-timeout", b"1S")])
    assert await connection.serve(app, header_methods=["GET"]) == (200, b"1S")


async def test_a_504_logs_one_error_with_its_timeline_and_the_stop(too_slow, reports, caplog):
    await Connection().serve(too_slow)
    await Connection(DISCONNECT).serve(hang)
    await Connection().serve(tell_the_limit)
    [logged] = caplog.records
    assert (logged.name, logged.levelname, logged.exc_info[0]) == ("stopcard", "ERROR", Cancelled)
    assert "app" in functions_in(logged)
    assert logged.getMessage() == f"504 for {reports[0].timeline()}"


async def test_an_error_whose_cleanup_is_stopped_is_logged_with_the_504(too_slow, caplog):
    async def app(scope, receive, send):
        try:
            raise KeyError("first")
        finally:
            await too_slow(scope, receive, send)

    assert await Connection().serve(app) == (504, b"Gateway Timeout")
    assert "KeyError: 'first'" in caplog.text


@pytest.mark.only("asyncio")
async def test_a_task_that_outlives_the_app_cannot_send_a_second_response(too_slow):
    strays = []

    async def stray(send):
        await until(lambda: connection.sent)
        await respond(send)

    async def app(scope, receive, send):
        strays.append(asyncio.create_task(stray(send)))
        await too_slow(scope, receive, send)

    connection = Connection()
    await connection.serve(app)
    await strays[0]
    assert [each.get("status") for each in connection.sent] == [504, None]


@pytest.mark.parametrize("then", ["returns", "hangs"])
async def test_an_app_that_listens_hears_of_a_hang_up(reports, then):
    heard = []

    async def app(scope, receive, send):
        await receive()
        connection.incoming.append(DISCONNECT)
        heard.append(await receive())
        if then == "hangs":
            await anyio.sleep_forever()

    connection = Connection(chunk())
    assert await connection.serve(app) == (499, b"")
    assert (heard, kinds(reports)) == ([DISCONNECT], ["caller-requested"])


async def test_a_hang_up_does_not_stop_a_commit_or_what_follows_it(reports):
    async def app(scope, receive, send):
        with commit(grace=60):
            connection.incoming.append(DISCONNECT)
            await until(lambda: not connection.incoming)
            await turns(5)
        await turns(5)
        check()
        await respond(send)

    connection = Connection()
    assert await connection.serve(app) == (200, b"ok")
    assert kinds(reports) == ["success"]


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_call_within_a_request_follows_it_until_it_has_answered(in_a_child):
    limits = []

    async def call():
        limits.append((await Connection().serve(tell_the_limit, timeout=60))[1])

    async def app(scope, receive, send):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call) if in_a_child else await call()
        await respond(send)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call) if in_a_child else await call()
        with time_limit(7):
            await call()

    with time_limit(30):  # around the server
        await Connection().serve(app)
    assert limits == [b"5.0", b"30.0", b"7.0"]


@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_a_disconnect_stops_a_read_request(reports, method):
    assert await Connection(chunk(), DISCONNECT, method=method).serve(hang) == (499, b"")
    assert [(each.kind, each.reason) for each in reports] == [
        ("caller-requested", "client disconnected")
    ]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_by_default_a_disconnect_stops_nothing(reports, method):
    async def app(scope, receive, send):
        await outwait_the_reader()
        check()
        await respond(send)

    connection = Connection(DISCONNECT, method=method)
    await DeadlineMiddleware(app, 5)(connection.scope, connection.receive, connection.send)
    await Connection(DISCONNECT, method=method).serve(hang, disconnect_methods=[method.lower()])
    assert kinds(reports) == ["success", "caller-requested"]


@pytest.mark.parametrize("left", [0, -3])
async def test_a_request_that_expired_in_a_queue_is_refused(reports, left):
    assert await Connection().serve(tell_the_limit, lambda scope: left) == (504, b"Gateway Timeout")
    assert kinds(reports) == ["deadline-requested"]


async def test_a_disconnect_in_the_middle_of_the_body_is_a_stop_and_not_an_error(reports):
    async def app(scope, receive, send):
        while (await receive())["type"] == "http.request":
            pass
        raise ConnectionError

    await Connection(chunk(b"half", more=True), DISCONNECT).serve(app)
    assert kinds(reports) == ["caller-requested"]


async def test_a_disconnect_and_an_expiry_together_are_both_reported(clock, reports):
    async def app(scope, receive, send):
        try:
            await anyio.sleep_forever()
        finally:
            clock.advance(5)

    assert await Connection(DISCONNECT).serve(app) == (499, b"")
    assert kinds(reports) == ["both-requested"]


async def test_a_server_that_refuses_to_send_to_a_client_that_left_causes_no_error(
    too_slow, reports
):
    async def send(message):
        raise ConnectionResetError

    for app, connection in (hang, Connection(DISCONNECT)), (too_slow, Connection(method="PUT")):
        limited = DeadlineMiddleware(app, 5, disconnect_methods=["GET"])
        await limited(connection.scope, connection.receive, send)
    assert kinds(reports) == ["caller-requested", "deadline-requested"]


@pytest.mark.parametrize(("size", "most_reads"), [(16384, 4), (0, 256)])
async def test_reading_ahead_is_bounded_and_loses_nothing(size, most_reads):
    messages = [chunk(bytes([index % 256]) * size, more=index < 299) for index in range(300)]

    async def app(scope, receive, send):
        await until(lambda: connection.reads >= most_reads)
        await turns(50)
        assert connection.reads == most_reads
        assert [await receive() for _ in messages] == messages
        connection.incoming.append(DISCONNECT)
        await anyio.sleep_forever()

    connection = Connection(*messages)
    assert await connection.serve(app) == (499, b"")


async def test_a_read_that_the_app_gives_up_loses_nothing():
    async def app(scope, receive, send):
        with anyio.move_on_after(0.001):
            await receive()
        connection.incoming.append(chunk(b"body"))
        await respond(send, (await receive())["body"])

    connection = Connection()
    assert await connection.serve(app) == (200, b"body")


async def test_with_expect_nothing_is_read_until_the_app_reads():
    async def app(scope, receive, send):
        await outwait_the_reader()
        assert connection.reads == 0
        await receive()
        await anyio.sleep_forever()

    connection = Connection(chunk(b"body"), DISCONNECT, headers=[(b"expect", b"100-continue")])
    assert await connection.serve(app) == (499, b"")


async def test_an_error_from_the_servers_receive_reaches_the_app_in_its_turn():
    async def app(scope, receive, send):
        await until(lambda: not connection.incoming)
        assert await receive() == chunk(b"a", more=True)
        await receive()

    connection = Connection(chunk(b"a", more=True), OverflowError("too large"))
    with pytest.raises(OverflowError, match="too large"):
        await connection.serve(app)


@pytest.mark.parametrize("fails", [False, True])
async def test_no_reader_outlives_the_request(framework, fails):
    def tasks():
        if framework == "trio":
            return trio.lowlevel.current_statistics().tasks_living
        return len(asyncio.all_tasks())

    async def app(scope, receive, send):
        await until(lambda: connection.readers)
        if fails:
            raise KeyError
        await respond(send)

    before, connection = tasks(), Connection()
    with suppress(KeyError):
        await connection.serve(app)
    await turns(5)
    assert (tasks(), connection.readers) == (before, 0)


async def test_after_the_start_neither_time_nor_a_disconnect_stops_anything(clock, reports):
    async def app(scope, receive, send):
        token = current_token()
        await send(START)
        clock.advance(60)
        connection.incoming.append(DISCONNECT)
        assert [await receive(), await receive()] == [DISCONNECT, DISCONNECT]
        await send({"type": "http.response.body", "body": b"streamed"})
        token.check()

    connection = Connection()
    assert await connection.serve(app) == (200, b"streamed")
    assert [(each.kind, each.elapsed) for each in reports] == [("success", 0)]


async def test_a_late_response_is_sent_and_the_work_after_it_is_left_alone(clock, reports):
    async def app(scope, receive, send):
        clock.advance(6)
        await send(START)
        await turns(5)
        check()
        await send({"type": "http.response.body", "body": b"ok"})

    assert await Connection().serve(app) == (200, b"ok")
    assert kinds(reports) == ["deadline-requested"]


async def test_a_start_that_an_earlier_interrupt_prevents_becomes_a_504(clock):
    async def app(scope, receive, send):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(respond, send)
            await anyio.sleep_forever()

    async def respond(send):
        clock.advance(5)
        try:
            await anyio.sleep_forever()
        finally:
            await send(START)

    assert await Connection().serve(app) == (504, b"Gateway Timeout")


async def test_a_commit_that_outlasts_the_limit_gets_its_response(clock):
    async def app(scope, receive, send):
        with DeadlineBudget(60) as budget, budget.commit(grace=60):
            clock.advance(6)
            await turns(5)
        await respond(send, b"paid")

    assert await Connection(method="POST").serve(app) == (200, b"paid")


async def test_a_stop_in_the_middle_of_a_late_response_is_an_error_for_the_server(clock):
    async def app(scope, receive, send):
        token = current_token()
        clock.advance(6)
        await send(START)
        token.check()

    connection = Connection()
    with pytest.raises(DeadlineExceeded, match="GET /"):
        await connection.serve(app)
    assert connection.sent == [START]


@pytest.mark.parametrize(
    "error", [KeyError(), ExceptionGroup("", [RuntimeError("No response returned.")])], ids=type
)
async def test_an_error_of_the_app_passes_unchanged_even_after_the_limit(clock, error):
    async def app(scope, receive, send):
        await until(lambda: connection.reads)
        clock.advance(6)
        raise error

    connection = Connection()
    with pytest.raises(type(error)) as caught:
        await connection.serve(app)
    assert caught.value is error
    assert connection.sent == []


async def test_the_servers_own_cancellation_goes_on(reports):
    connection = Connection()
    with anyio.move_on_after(0.03) as limit:
        await connection.serve(hang)
    assert limit.cancelled_caught
    assert (connection.sent, kinds(reports)) == ([], ["failed"])


async def test_a_stop_from_further_out_goes_on(reports):
    shutdown = CancellationSource()

    async def app(scope, receive, send):
        shutdown.cancel()
        await anyio.sleep_forever()

    with pytest.raises(Cancelled), scope(shutdown.token):
        await Connection().serve(app)
    assert kinds(reports) == ["linked-requested"]


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
async def test_other_connections_pass_untouched(reports, kind):
    seen = []

    async def app(*arguments):
        seen.append((*arguments, current_token()))

    await DeadlineMiddleware(app, 5)({"type": kind}, "receive", "send")
    assert seen == [({"type": kind}, "receive", "send", NEVER)]
    assert reports == []


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("timeout", math.nan, ValueError),
        ("timeout", "5", TypeError),
        ("timeout", hang, TypeError),
        ("header_methods", "GET", TypeError),
        ("app", None, TypeError),
        ("on_timeout", "sorry", TypeError),
        *[("disconnect_methods", value, TypeError) for value in ("GET", [b"GET"], None)],
    ],
)
def test_a_bad_argument_is_refused_by_name(argument, value, error):
    with pytest.raises(error, match=f"^{argument} must"):
        DeadlineMiddleware(**{"app": hang, "timeout": 5, argument: value})


def test_the_middleware_imports_no_third_party_package():
    code = """if True:
        import sys
        before = set(sys.modules)
        import stopcard.integrations.asgi, stopcard.integrations.wsgi
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if not name.startswith("_")] == ["stopcard"]
