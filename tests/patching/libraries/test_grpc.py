"""Stock gRPC stubs, against a real server."""

import queue
import time

import pytest

from stopcard import (
    CancellationSource,
    DeadlineExceeded,
    Interrupted,
    guard,
    scope,
    shield,
    time_limit,
)
from tests.patching.libraries.servers import GrpcServer
from tests.patching.libraries.stops import each_stop, stopped
from tests.patching.libraries.uses import eventually

each_kind = pytest.mark.parametrize("kind", GrpcServer.KINDS)


@pytest.fixture
def server():
    with GrpcServer() as server:
        yield server


def time_left(server, kind, **options):
    return float(server.call(kind, "left", **options))


@each_kind
def test_call_carries_the_lesser_of_the_time_left_and_its_own_timeout(server, kind):
    with time_limit(1000):
        assert 900 < time_left(server, kind) < 1100  # gRPC rounds up
        assert 900 < time_left(server, kind, timeout=5000) < 1100
        assert time_left(server, kind, timeout=100) < 110
        with shield(None):
            assert time_left(server, kind) > 1e9


def test_limit_too_long_for_grpc_does_not_fail_the_call(server):
    with time_limit(1e15):
        assert time_left(server, "unary_unary") > 1e6


def test_idle_limit_is_not_carried_since_a_healthy_stream_outlasts_it(server):
    def items():
        yield time_left(server, "unary_stream")

    with time_limit(1000):
        assert 900 < next(guard(items(), idle=100)) < 1100


@each_stop
@each_kind
def test_stop_ends_the_call_on_both_sides(server, kind, by):
    with stopped(lambda: eventually(lambda: server.stalled), by):
        server.call(kind, "stall")
    assert eventually(lambda: not server.stalled)
    assert server.call(kind, 0) == "0,end"


@each_stop
@pytest.mark.parametrize("wait", ["result", "stream"])
def test_stopped_wait_cancels_a_call_that_began_outside_the_block(server, wait, by):
    if wait == "result":
        call = server.method("unary_unary").future(b"stall")
    else:
        call = server.method("unary_stream")(b"stall")
        next(call)
    with stopped(lambda: eventually(lambda: server.stalled), by):
        call.result() if wait == "result" else next(call)
    assert call.cancelled()
    assert eventually(lambda: not server.stalled)


@each_kind
def test_real_deadline_is_the_blocks_and_never_grpcs_own_error(server, kind):
    for _ in range(5):
        with pytest.raises(DeadlineExceeded), time_limit(0.005):
            server.call(kind, "stall")


def test_stream_that_its_carried_deadline_has_ended_raises_the_stop(server):
    with pytest.raises(DeadlineExceeded), time_limit(0.05):
        call = server.method("unary_stream")(b"stall")
        with shield(None):
            assert eventually(call.done)
        list(call)


def test_stop_passes_through_an_interceptor(server):
    class Passing(server.grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, proceed, details, request):
            return proceed(details, request)

    channel = server.grpc.intercept_channel(server.channel, Passing())
    with stopped(lambda: eventually(lambda: server.stalled), "deadline"):
        channel.unary_unary("/test/unary_unary")(b"stall")


@each_kind
def test_calls_own_errors_stay_as_they_are(server, kind):
    def error_of(request, **options):
        with pytest.raises(server.grpc.RpcError) as caught:
            server.call(kind, request, **options)
        return type(caught.value), caught.value.code()

    outside = error_of("fail"), error_of("stall", timeout=0.01)
    with time_limit(1000):
        assert (error_of("fail"), error_of("stall", timeout=0.01)) == outside


@each_kind
def test_late_call_is_not_sent_but_cleanup_is(server, kind, clock, monkeypatch):
    monkeypatch.setattr("stopcard.patching._cleanup.CLEANUP_SECONDS", 100)  # for a busy machine
    with pytest.raises(DeadlineExceeded), time_limit(5):
        clock.advance(5)
        try:
            with pytest.raises(Interrupted):
                server.call(kind, 1)
        finally:
            server.call(kind, 2)
    assert server.requests == [b"2"]


def test_stop_does_not_reach_the_callback_of_another_call_on_the_channel(server):
    method, source, ran = server.method("unary_unary"), CancellationSource(), queue.Queue()
    with scope(source.token):
        first = method.future(b"stall")  # starts the thread that runs the channel's callbacks
    second = method.future(b"stall")
    second.add_done_callback(lambda _: ran.put(time.sleep(0.001)))
    source.cancel()
    second.cancel()
    ran.get(timeout=20)
    first.cancel()


def test_cancel_after_a_call_has_returned_harms_no_other(server):
    source = CancellationSource()
    with scope(source.token):
        reply, call = server.method("unary_unary").with_call(b"0")
    source.cancel()
    assert (reply, call.code().name) == (b"0,end", "OK")
    assert server.call("unary_unary", 0) == "0,end"
