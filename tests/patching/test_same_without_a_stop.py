"""Random programs have the same results and errors in a long limit as without the patch.

Each program runs in one thread, and every socket has some timeout, so a call that waits where the
original would not shows as a timeout. `STOPCARD_PROGRAMS` sets how many there are of each kind.
"""

import os
import select
import selectors
import socket
import ssl
import struct
from contextlib import ExitStack, suppress
from functools import cache, partial
from random import Random

import pytest

from stopcard import time_limit
from stopcard.patching import patch_blocking
from tests.patching.calls import LONG, tls_contexts
from tests.systems import WINDOWS

PROGRAMS = int(os.environ.get("STOPCARD_PROGRAMS", "25"))
STEPS = 14
SHORT = 0.0015  # `ssl` has another error if a coarse clock shows that exactly nothing is left
SIZES = [1, 3, 100, 100, 100, 0, -1, "3"]
FLAGS = [0, 0, 0, socket.MSG_PEEK, getattr(socket, "MSG_DONTWAIT", 0)]
LOOPBACK = ("127.0.0.1", 0)


def with_system_timeouts(sock):
    value = 1 if WINDOWS else struct.pack("ll", 0, 1000)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, value)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, value)
    return sock


def arrives(sock):
    """Wait for what has been sent to `sock`, so that no later step races with it."""
    with suppress(ValueError, OSError):
        select.select([sock], [], [], 1)


def receive(sock, chance):
    size, flags, buffer = chance.choice(SIZES), chance.choice(FLAGS), bytearray(4)
    calls = [
        lambda: sock.recv(size, flags),
        lambda: (sock.recv_into(buffer, flags=flags), buffer),
        lambda: sock.recv_into(chance.choice([b"read only", bytearray()])),
        lambda: sock.recvfrom(size, flags)[0],
        lambda: (sock.recvfrom_into(buffer, size)[0], buffer),
    ]
    if not WINDOWS:
        calls.append(lambda: sock.recvmsg(size, 0, flags)[0])
        calls.append(lambda: (sock.recvmsg_into(iter([buffer]))[0], buffer))
    return chance.choice(calls)()


def change_mode(sock, chance):
    if chance.random() < 0.1 and not WINDOWS:
        return os.set_blocking(sock.fileno(), False)  # behind Python's back
    return sock.settimeout(chance.choice([None, None, SHORT, 0]))


def end(sock, chance):
    how = chance.choice([socket.SHUT_WR, socket.SHUT_WR, None])
    return sock.close() if how is None else sock.shutdown(how)


def transfer_steps(ends, chance):
    def send(sock, chance):
        sent = chance.choice([sock.send, sock.sendall])(chance.choice([b"a", b"hello", "text"]))
        arrives(ends[1 - ends.index(sock)])
        return sent

    steps = [receive] * 6 + [send] * 4 + [change_mode] * 3 + [end]
    return lambda: chance.choice(steps)(chance.choice(ends), chance)


def streams(stack, chance):
    ends = [stack.enter_context(with_system_timeouts(each)) for each in socket.socketpair()]
    return transfer_steps(ends, chance)


def datagrams(stack, chance):
    ends = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2)]
    for sock in ends:
        with_system_timeouts(sock).bind(LOOPBACK)
    for sock, other in (ends, reversed(ends)):
        sock.connect(other.getsockname())
    return transfer_steps(ends, chance)


def connects(stack, chance):
    listener, refusing, client = (stack.enter_context(socket.socket()) for _ in range(3))
    for sock in (listener, refusing):
        sock.bind(LOOPBACK)
    with_system_timeouts(listener).listen()
    client.settimeout(chance.choice([None, LONG]))
    (host, port), closed = listener.getsockname(), refusing.getsockname()
    good = [(host, port), ("localhost", port), (b"localhost", port)]
    bad = [("localhost\0", port), ("localhost", -1), ("ü" * 70, port), (host,), host]

    def connect():
        address = chance.choice([*good, closed, closed, closed, *bad])
        code = chance.choice([client.connect, client.connect_ex])(address)
        if not code and address in good:
            select.select([listener], [], [], 0.05)
        return code

    def accept():
        listener.settimeout(chance.choice([SHORT, 0] if WINDOWS else [None, SHORT, 0]))
        with chance.choice([listener, listener, refusing]).accept()[0] as accepted:
            return accepted.gettimeout()

    steps = [connect] * 6 + [accept] * 3 + [client.gettimeout, client.close]
    return lambda: chance.choice(steps)()


contexts = cache(tls_contexts)


def tls(stack, chance):
    plain, (client, server) = socket.socketpair(), contexts()
    ends = [
        client.wrap_socket(plain[0], server_hostname="localhost", do_handshake_on_connect=False),
        server.wrap_socket(plain[1], server_side=True, do_handshake_on_connect=False),
    ]
    for sock in ends:
        stack.enter_context(sock).setblocking(False)
    while not all(sock.version() for sock in ends):
        for sock in ends:
            with suppress(ssl.SSLWantReadError):
                sock.do_handshake()
    for sock in ends:
        sock.settimeout(SHORT)
    calls = [
        *[lambda sock: sock.recv(chance.choice(SIZES))] * 4,
        *[lambda sock: sock.sendall(chance.choice([b"a", b"hello", b""]))] * 3,
        lambda sock: sock.read(),
        lambda sock: sock.recv_into(bytearray(chance.choice([0, 2]))),
        lambda sock: sock.settimeout(chance.choice([SHORT, SHORT, 0])),
        lambda sock: bool(sock.unwrap()),
        lambda sock: chance.random() < 0.5 and socket.socket.send(sock, b"not a record"),
        lambda sock: chance.random() < 0.3 and sock.close(),
    ]
    return lambda: chance.choice(calls)(chance.choice(ends))


def readiness(stack, chance):
    ends = [stack.enter_context(end) for _ in range(2) for end in socket.socketpair()]
    for sock in ends:
        sock.setblocking(False)
    places = {sock.fileno(): place for place, sock in enumerate(ends)}
    kinds = ["SelectSelector", "PollSelector", "DefaultSelector"]
    selector = stack.enter_context(
        getattr(selectors, chance.choice(kinds), selectors.SelectSelector)()
    )
    one, timeout = partial(chance.choice, ends), partial(chance.choice, [SHORT, SHORT, 0, -1, "1"])

    def some():
        return chance.choice([list, tuple, iter])(chance.sample(ends, chance.randrange(3)))

    def plain_select():
        ready = select.select(some(), some() if chance.random() < 0.3 else [], some(), timeout())
        return [list(map(ends.index, files)) for files in ready]

    steps = [
        plain_select,
        lambda: select.select(chance.choice([None, ["text"], [-1]]), [], [], SHORT),
        lambda: sorted((places[key.fd], events) for key, events in selector.select(timeout())),
        lambda: selector.register(one(), chance.choice([1, 1, 2, 3])).events,
        lambda: selector.unregister(one()).events,
        lambda: one().send(b"a"),
        lambda: one().recv(9),
    ]
    if hasattr(select, "poll"):
        poll = select.poll()
        steps += [
            lambda: poll.register(one(), *chance.choice([[], [select.POLLIN], [-1]])),
            lambda: poll.modify(one().fileno(), select.POLLIN),
            lambda: poll.unregister(one()),
            lambda: [
                (places[each], events)
                for each, events in poll.poll(chance.choice([1, 0.5, 0, "1", 1e300]))
            ],
        ]
    return lambda: chance.choice(steps)()


def trace(kind, seed):
    outcomes = []
    with ExitStack() as stack:
        step = kind(stack, Random(seed))
        for _ in range(STEPS):
            try:
                outcomes.append(step())
            except Exception as error:
                # A selector's errors name descriptors, and Wine has no texts for Winsock's.
                text = "" if kind is readiness or getattr(error, "winerror", 0) else str(error)
                outcomes.append((type(error), getattr(error, "errno", None), text))
    return outcomes


@pytest.mark.parametrize("kind", [streams, datagrams, connects, tls, readiness])
def test_random_programs_do_the_same_in_a_long_limit(kind):
    expected = [trace(kind, seed) for seed in range(PROGRAMS)]
    with patch_blocking(), time_limit(3600):
        for seed in range(PROGRAMS):
            assert trace(kind, seed) == expected[seed], f"seed {seed}"
