"""Helpers that stop a call once it is blocked, without relying on how long anything takes."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from stopcard import CancellationSource, Cancelled, scope
from stopcard.patching._calls import Calls

LONG = 100
"""Seconds that no test waits out."""


def blocked_calls(token):
    """How many calls a stop of `token` would abort now."""
    watchers = list(token._watch or ())
    found = [getattr(watcher, "_calls", lambda: None)() for watcher in watchers]
    return sum(len(calls._running) for calls in found if isinstance(calls, Calls))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


@contextmanager
def meanwhile(function):
    """Runs `function` in a thread. Gives a list that gets its result or error."""
    outcome = []

    def run():
        try:
            outcome.append(function())
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield outcome
    finally:
        thread.join(30)
    assert outcome, "the thread is stuck"


@contextmanager
def cancelled_when_blocked(*, calls=1, then=lambda: None):
    """Gives a token that another thread cancels, once that many calls wait under it."""
    source = CancellationSource()

    def cancel():
        try:
            wait_until(lambda: blocked_calls(source.token) >= calls)
            time.sleep(0.01)  # mostly enough to get into the system call; either way is right
        finally:
            source.cancel()
        then()

    with meanwhile(cancel) as outcome:
        yield source.token
    assert outcome == [None]


def stop(call):
    """Cancel `call` while it is blocked, and return its `Cancelled`."""
    with cancelled_when_blocked() as token, pytest.raises(Cancelled) as raised, scope(token):
        call()
    assert raised.value.token is token
    return raised.value


@contextmanager
def after_a_request():
    """A block whose token is requested already."""
    source = CancellationSource()
    with scope(source.token):
        source.cancel()
        yield source.token


def connected(stack: ExitStack):
    """A client's socket, and the accepted one."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = stack.enter_context(socket.create_connection(listener.getsockname()))
        return client, stack.enter_context(listener.accept()[0])


def tls_contexts():
    authority = pytest.importorskip("trustme").CA()
    client, server = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(client)
    authority.issue_cert("localhost").configure_cert(server)
    return client, server


def connected_with_tls(stack: ExitStack):
    (client, server), (client_context, server_context) = connected(stack), tls_contexts()
    with meanwhile(lambda: server_context.wrap_socket(server, server_side=True)) as accepted:
        client = client_context.wrap_socket(client, server_hostname="localhost")
    return stack.enter_context(client), stack.enter_context(accepted[0])
