"""What `patch_blocking` adds to a socket call, and a limited Redis GET beside its peers."""

import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from stopcard import CancellationSource, Cancelled, DeadlineBudget, scope, time_limit
from stopcard.patching import patch_blocking
from tests.benchmarks.timing import looped, race, row, show, statement, table

LIMIT = 3600
PARTS = 10


def within(contender, *blocks):
    """`contender`, timed inside what `blocks` make.

    Patching is slow, and leaves the interpreter cold. So each turn is the best of many samples.
    """

    def timed(count):
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block())
            part = count // PARTS + 1
            return min(contender(part) for _ in range(4 * PARTS)) / part * count

    return timed


def socket_calls(title, here, there):
    pair = statement("here.send(b'a'); there.recv(1)", here=here, there=there)
    best = race(
        {
            "not patched": within(pair),
            "outside any block": within(pair, patch_blocking),
            "inside a budget": within(pair, patch_blocking, lambda: DeadlineBudget(LIMIT)),
        }
    )
    table(f"A send or a receive of one byte, {title}", "", "each call", "added")
    for name, seconds in best.items():
        row(name, show(seconds / 2), show((seconds - best["not patched"]) / 2))


def limited_exchanges(stack):
    """gevent's sockets work without its patch, so both contenders run in this process."""
    import gevent.socket

    def exchange(limit, pair):
        here, there = map(stack.enter_context, pair)
        code = "with limit(LIMIT): here.send(b'a'); there.recv(1)"
        return statement(code, limit=limit, LIMIT=LIMIT, here=here, there=there)

    best = race(
        {
            "gevent.Timeout": within(exchange(gevent.Timeout, gevent.socket.socketpair())),
            "time_limit": within(exchange(time_limit, socket.socketpair()), patch_blocking),
        }
    )
    table("A new limit around one send and receive", "", "each", "times as fast")
    for name, seconds in best.items():
        row(name, show(seconds), f"{best['gevent.Timeout'] / seconds:.2f}")


def idle_waits(count=500):
    """Threads that wait for a datagram, beside how late a cancel then ends one of them."""

    def wait(source, ends):
        with (
            socket.socket(type=socket.SOCK_DGRAM) as sock,
            suppress(Cancelled),
            scope(source.token),
        ):
            sock.bind(("127.0.0.1", 0))
            sock.recv(1)
        ends.append(time.perf_counter())

    table("Threads that wait for readiness", "threads", "of a core", "latest end after a cancel")
    for size in (1, 8, count):
        sources, ends, lateness = [CancellationSource() for _ in range(size)], [], []
        threads = [threading.Thread(target=wait, args=[each, ends]) for each in sources]
        with patch_blocking():
            for thread in threads:
                thread.start()
            time.sleep(1)
            began = time.process_time()
            time.sleep(1)
            used = time.process_time() - began
            for source, thread in zip(sources, threads, strict=True):
                cancelled = time.perf_counter()
                source.cancel()
                thread.join()
                lateness.append(ends[-1] - cancelled)
        row(size, f"{used:.1%}", show(max(lateness)))


def blocks():
    empty = statement("with time_limit(LIMIT): pass", time_limit=time_limit, LIMIT=LIMIT)
    best = race({"not patched": within(empty), "patched": within(empty, patch_blocking)})
    table("An empty time limit", "", "each", "added")
    for name, seconds in best.items():
        row(name, show(seconds), show(seconds - best["not patched"]))


def redis_get(port):
    import redis

    client = redis.Redis("127.0.0.1", port)
    return lambda: client.get("key")


def limited_gets(port):
    get = redis_get(port)

    def in_a_limit():
        with time_limit(LIMIT):
            get()

    def in_a_budget():
        with DeadlineBudget(LIMIT):
            get()

    def with_an_alarm():
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, LIMIT)
        try:
            get()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    contenders = {
        "no limit": within(looped(get)),
        "stopcard's time_limit": within(looped(in_a_limit), patch_blocking),
        "stopcard's DeadlineBudget": within(looped(in_a_budget), patch_blocking),
    }
    if hasattr(signal, "setitimer"):
        contenders["a signal alarm"] = within(looped(with_an_alarm))
    if find_spec("func_timeout"):
        from func_timeout import func_timeout

        contenders["func_timeout"] = within(looped(lambda: func_timeout(LIMIT, get)))
    best = race(contenders)
    table("A Redis GET with a limit of its own", "", "each", "added", "times as fast")
    rows_beside(best, "no limit")
    if find_spec("gevent"):  # in a process of its own, since its patch cannot be undone
        command = [sys.executable, "-m", "gevent.monkey", "--module", __spec__.name, str(port)]
        subprocess.run(command, check=True)


def under_gevent(port):
    import gevent

    get = redis_get(port)

    def with_a_timeout():
        with gevent.Timeout(LIMIT):
            get()

    best = race(
        {"gevent, no limit": within(looped(get)), "gevent.Timeout": within(looped(with_a_timeout))}
    )
    rows_beside(best, "gevent, no limit")


def rows_beside(best, base):
    for name, seconds in best.items():
        row(name, show(seconds), show(seconds - best[base]), f"{best[base] / seconds:.2f}")


def main():
    with ExitStack() as stack:
        socket_calls("plain", *map(stack.enter_context, socket.socketpair()))
        if find_spec("trustme"):
            from tests.patching.calls import connected_with_tls

            socket_calls("with TLS", *connected_with_tls(stack))
        if find_spec("gevent"):
            limited_exchanges(stack)
    blocks()
    idle_waits()
    if find_spec("redis") and shutil.which("redis-server"):
        from tests.patching.libraries.database_servers import redis_server

        with redis_server() as port:
            limited_gets(port)


if __name__ == "__main__":
    under_gevent(int(sys.argv[1])) if sys.argv[1:] else main()
