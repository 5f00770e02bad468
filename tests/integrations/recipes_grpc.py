"""Runs the gRPC recipe against a real server, and prints each behaviour that it has seen."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, current_token, observe, sleep
from stopcard.patching import patch_blocking
from tests.integrations.recipes import recipe

patch_blocking()
rpc = recipe("gRPC")
events = queue.SimpleQueue()


def time_left(request):
    return str(current_token().remaining).encode()


def hang(request):
    events.put("started")
    try:
        sleep(3600)
    except Cancelled:
        events.put("stopped")
        raise


def method(handler, limit):
    return grpc.unary_unary_rpc_method_handler(
        lambda request, context: rpc.serve(handler, request, context, limit)
    )


def call(name, request=b""):
    return channel.unary_unary(f"/test/{name}")(request)


def next_event():
    return events.get(timeout=30)


methods = {
    "echo": method(lambda request: request, 3600),
    "time_left": method(time_left, 3600),
    "hang": method(hang, 3600),
    "forward": method(lambda request: call(request.decode()), 3600),
    "impatient": method(lambda request: sleep(3600), 0.01),
}
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", methods)])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
try:
    assert call("echo", b"hello") == b"hello"
    print("a call returns its reply")

    assert 3000 < float(call("time_left")) <= 3600
    with DeadlineBudget(100):
        assert 50 < float(call("forward", b"time_left")) < 103  # gRPC rounds up on each hop
    print("the time left reaches the handler")

    with ThreadPoolExecutor(1) as pool, CancellationSource() as caller:
        report = pool.submit(observe, lambda _: call("forward", b"hang"), caller=caller.token)
        assert next_event() == "started"
        caller.cancel()
        assert report.result().kind == "caller-requested"
        assert next_event() == "stopped"
    print("a cancel reaches the handler of the second service")

    while events.empty():  # on a busy machine the time can be up before the handler starts
        assert DeadlineBudget(0.1).run(lambda _: call("hang")).kind == "deadline-requested"
    assert (next_event(), next_event()) == ("started", "stopped")
    print("an expiry stops both ends")

    with pytest.raises(grpc.RpcError) as caught:
        call("impatient")
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    print("the limit of the server is a status for the client")
finally:
    channel.close()
    server.stop(None).wait()
