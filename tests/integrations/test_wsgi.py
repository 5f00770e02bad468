import http.client
import io
import math
import sys
from datetime import timedelta
from wsgiref.handlers import SimpleHandler
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    check,
    current_token,
    scope,
    sleep,
    stage,
)
from stopcard.integrations.wsgi import DeadlineMiddleware
from tests.integrations.servers import HEADER_CASES, answer, fetch, request, under_werkzeug

pytestmark = pytest.mark.usefixtures("clock")

TEXT = [("Content-Type", "text/plain")]
TIMED_OUT = (504, b"Gateway Timeout")


def environ_for(**values):
    environ = {"QUERY_STRING": "", "SCRIPT_NAME": "", "PATH_INFO": "/", **values}
    setup_testing_defaults(environ)
    return environ


def serve(app, environ=None, **options):
    """Run one request on wsgiref, checking both sides of the middleware against PEP 3333."""
    output, errors = io.BytesIO(), io.StringIO()
    handler = SimpleHandler(io.BytesIO(), output, errors, environ or environ_for())
    handler.run(validator(DeadlineMiddleware(validator(app), 5, **options)))
    assert not errors.getvalue()
    head, _, body = output.getvalue().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def kinds(reports):
    return [report.kind for report in reports]


class TestFlask:
    @pytest.fixture
    def app(self):
        app = flask.Flask(__name__)
        app.wsgi_app = DeadlineMiddleware(app.wsgi_app, 5, header_methods=["GET"])
        return app

    def test_expiry_stops_the_view_and_answers_504(self, app, clock, reports):
        torn_down = []
        app.teardown_request(lambda error: torn_down.append(type(error)))

        @app.get("/slow")
        def slow():
            with stage("query"):
                sleep(3600)

        with under_werkzeug(app) as port, request(port, "/slow") as connection:
            clock.wait_for_sleepers()
            clock.advance(5)
            assert answer(connection) == TIMED_OUT
        [report] = reports
        assert (report.kind, report.name, report.elapsed) == ("deadline-requested", "GET /slow", 5)
        assert [(each.name, each.outcome) for each in report.stages] == [("query", "stopped")]
        assert torn_down == [Cancelled]

    def test_headers_only_ever_shorten_the_limit(self, app):
        app.get("/")(lambda: str(current_token().remaining))
        with under_werkzeug(app) as port:
            for headers, seconds in HEADER_CASES:
                assert fetch(port, "/", headers) == (200, b"%r" % float(seconds))

    def test_a_report_is_named_by_the_rule_and_a_504_is_logged(self, app, clock, reports, caplog):
        app.get("/items/<int:spent>")(lambda spent: (clock.advance(spent), check(), "")[-1])
        for path in "/items/1", "/items/5", "/unknown":
            app.test_client().get(path, base_url="http://localhost/shop")
        names = [report.name for report in reports]
        assert names == ["GET /shop/items/<int:spent>"] * 2 + ["GET /shop/unknown"]
        assert caplog.messages == [f"504 for {reports[1].timeline()}"]

    def test_the_request_body_arrives_whole(self, app, reports):
        app.post("/")(lambda: flask.request.get_data())
        body = bytes(range(256)) * 4096
        with under_werkzeug(app) as port:
            assert fetch(port, "/", method="POST", body=body) == (200, body)
        assert kinds(reports) == ["success"]

    @pytest.mark.parametrize(("spent", "kind"), [(1, "success"), (6, "deadline-requested")])
    def test_a_stream_outlasts_the_limit_even_if_it_starts_late(
        self, app, clock, reports, spent, kind
    ):
        @app.get("/")
        def stream():
            @flask.stream_with_context
            def chunks():
                for chunk in "abc":
                    clock.advance(60)
                    check()
                    yield chunk + flask.request.path

            clock.advance(spent)
            return chunks()

        with under_werkzeug(app) as port:
            assert fetch(port, "/") == (200, b"a/b/c/")
        assert [(report.kind, report.elapsed) for report in reports] == [(kind, spent)]

    def test_a_stop_in_the_middle_of_a_late_response_breaks_it_off(self, clock):
        def app(environ, start_response):
            token = current_token()
            clock.advance(5)
            start_response("200 OK", TEXT)(b"half")
            token.check()

        with under_werkzeug(DeadlineMiddleware(app, 5)) as port:
            with pytest.raises(http.client.IncompleteRead) as caught:
                fetch(port, "/")
        assert caught.value.partial == b"half"


def test_a_late_but_complete_response_is_sent(clock, reports):
    def app(environ, start_response):
        clock.advance(6)
        start_response("201 Created", TEXT)
        return [b"done"]

    assert serve(app) == (201, b"done")
    assert kinds(reports) == ["deadline-requested"]


def test_the_limit_ends_at_start_response_so_writes_go_on(clock, reports):
    def app(environ, start_response):
        token = current_token()
        write = start_response("200 OK", TEXT)
        write(b"a")
        clock.advance(60)
        token.check()
        write(b"b")
        return [b"c"]

    assert serve(app) == (200, b"abc")
    assert kinds(reports) == ["success"]


def test_a_generator_app_is_limited_until_it_starts_its_response(auto_clock):
    def app(environ, start_response):
        sleep(float(environ["QUERY_STRING"]))
        start_response("200 OK", TEXT)
        yield b"a"
        sleep(60)
        yield b"b"

    assert serve(app, environ_for(QUERY_STRING="4")) == (200, b"ab")
    assert serve(app, environ_for(QUERY_STRING="6")) == TIMED_OUT


@pytest.mark.parametrize(("seconds", "expected"), [(1, (200, b"")), (6, TIMED_OUT)])
def test_a_lazy_body_is_closed_once(auto_clock, seconds, expected):
    closed = []

    class App:
        def __init__(self, environ, start_response):
            self.start_response = start_response

        def __iter__(self):
            sleep(seconds)
            self.start_response("200 OK", TEXT)
            yield from ()

        def close(self):
            closed.append(True)

    assert serve(App) == expected
    assert closed == [True]


def test_a_file_wrapper_reaches_the_server_as_it_is():
    wrapper = FileWrapper(io.BytesIO(b"file"))

    def app(environ, start_response):
        start_response("200 OK", TEXT)
        return wrapper

    assert DeadlineMiddleware(app, 5)(environ_for(), lambda *_: None) is wrapper


def test_the_app_can_replace_its_response_with_exc_info():
    def app(environ, start_response):
        start_response("200 OK", TEXT)
        try:
            raise KeyError
        except KeyError:
            start_response("503 Service Unavailable", TEXT, sys.exc_info())
        return [b"sorry"]

    assert serve(app) == (503, b"sorry")


def test_checks_pass_once_a_late_response_has_started(clock):
    def app(environ, start_response):
        clock.advance(5)
        start_response("200 OK", TEXT)
        check()
        yield b"done"

    assert serve(app) == (200, b"done")


def test_on_timeout_answers_outside_the_limit(auto_clock):
    def busy(environ, start_response):
        start_response("503 Service Unavailable", TEXT)
        return [repr(current_token()).encode()]

    assert serve(lambda *_: sleep(60), on_timeout=busy) == (503, b"NEVER")


def test_the_504_for_head_has_no_body(auto_clock):
    assert serve(lambda *_: sleep(60), environ_for(REQUEST_METHOD="HEAD")) == (504, b"")


def test_an_error_of_the_app_passes_even_after_the_limit(clock):
    def app(environ, start_response):
        clock.advance(6)
        raise KeyError

    with pytest.raises(KeyError):
        DeadlineMiddleware(app, 5)(environ_for(), None)
    assert current_token() is NEVER


def test_a_stop_from_further_out_goes_on_and_closes_the_body(reports):
    shutdown, body = CancellationSource(), io.BytesIO()

    def app(environ, start_response):
        shutdown.cancel()
        start_response("200 OK", TEXT)
        return body

    with pytest.raises(Cancelled), scope(shutdown.token):
        DeadlineMiddleware(app, 5)(environ_for(), lambda *_: None)
    assert body.closed
    assert kinds(reports) == ["linked-requested"]


def test_the_reports_name_has_no_control_characters(auto_clock, reports):
    serve(lambda *_: sleep(60), environ_for(SCRIPT_NAME="/app", PATH_INFO="/a\n\x1b"))
    assert reports[0].name == "GET /app/a%0A%1B"


@pytest.mark.parametrize(
    ("method", "options", "limit"),
    [
        ("GET", {}, 5),
        ("POST", {"header_methods": ["GET"]}, 5),
        ("POST", {"header_methods": ["POST"]}, 2),
        ("PUT", {"timeout": lambda environ: None}, None),
        ("PUT", {"timeout": lambda environ: timedelta(seconds=len(environ["PATH_INFO"]))}, 1),
    ],
)
def test_the_limit_comes_from_timeout_and_if_allowed_from_a_header(method, options, limit):
    def app(environ, start_response):
        return [current_token().remaining]

    middleware = DeadlineMiddleware(app, **{"timeout": 5, **options})
    environ = environ_for(REQUEST_METHOD=method, HTTP_X_REQUEST_TIMEOUT="2S")
    assert list(middleware(environ, None)) == [limit]


@pytest.mark.parametrize(("result", "error"), [(math.inf, ValueError), ("5", TypeError)])
def test_a_bad_result_of_a_timeout_function_is_an_error_that_says_so(result, error):
    with pytest.raises(error, match=r"^the result of timeout must be"):
        DeadlineMiddleware(print, lambda environ: result)(environ_for(), None)


@pytest.mark.parametrize("left", [0, -0.5, -math.inf, timedelta(seconds=-1)])
def test_a_request_that_expired_in_a_queue_gets_a_504_and_the_app_is_not_called(caplog, left):
    statuses, middleware = [], DeadlineMiddleware(pytest.fail, lambda environ: left)
    middleware(environ_for(), lambda status, headers: statuses.append(status))
    assert statuses == ["504 Gateway Timeout"]
    assert [each.levelname for each in caplog.records] == ["ERROR"]


def test_the_timeout_can_be_a_timedelta(auto_clock):
    middleware = DeadlineMiddleware(lambda *_: sleep(3600), timedelta(minutes=1))
    middleware(environ_for(), lambda *_: None)
    assert auto_clock.elapsed == 60


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        *[("timeout", value, ValueError) for value in (0, -1, math.nan, math.inf, timedelta())],
        *[("timeout", value, TypeError) for value in ("5", True, None)],
        ("app", None, TypeError),
        ("on_timeout", "sorry", TypeError),
    ],
)
def test_a_bad_argument_is_refused_by_name(argument, value, error):
    with pytest.raises(error, match=f"^{argument} must"):
        DeadlineMiddleware(**{"app": print, "timeout": 5, argument: value})
