"""`patch_blocking` beside others that patch: gevent, ddtrace and mocks."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from stopcard import CancellationSource, DeadlineExceeded, scope, time_limit
from stopcard.patching import patch_blocking
from tests.patching.calls import LONG, stop
from tests.patching.gunicorn_server import gunicorn
from tests.programs import run_program
from tests.systems import not_on_windows

ROOT = Path(__file__).parents[2]
KINDS_OF_CALL = 13
ALL_CALLS = str(3 * KINDS_OF_CALL)  # each is stopped in three ways


@pytest.mark.parametrize("order", ["stopcard gevent", "gevent stopcard"])
def test_calls_are_stopped_under_gevent(order):
    pytest.importorskip("trustme")
    pytest.importorskip("gevent")
    command = [sys.executable, "-m", "tests.patching.under_gevent", *order.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.stdout.strip(), done.stderr) == (ALL_CALLS, "")


@pytest.mark.skipif(not find_spec("gevent"), reason="needs gevent")
@not_on_windows("libev for gevent, and in libuv a stop overtakes a timeout of zero")
def test_gevents_events_and_queues_keep_the_rules():
    printed = run_program(f"""
        import gevent.monkey; gevent.monkey.patch_all()
        import queue, sys, threading
        sys.path.insert(0, {str(ROOT)!r})
        from stopcard.patching import patch_blocking
        from tests.patching import soak
        from tests.patching.calls import after_a_request

        patch_blocking()
        soak.queues(100)
        items, lock, ends = queue.Queue(), threading.Lock(), gevent.socket.socketpair()
        lock.acquire()
        gevent.spawn_later(0.001, lock.release)
        with after_a_request(), lock, ends[0], ends[1]:
            gevent.socket.wait_write(ends[0].fileno())  # nobody would shut this one down
            items.put("item")
            print(threading.Event().wait(0), items.get())
    """)
    assert printed == "False item"


@pytest.mark.skipif(not find_spec("gevent"), reason="needs gevent")
def test_under_gevent_a_deadline_is_a_failed_call_and_a_pause_is_no_cleanup():
    printed = run_program("""
        import gevent.monkey; gevent.monkey.patch_all()
        import select, time
        from stopcard import DeadlineExceeded, time_limit
        from stopcard.patching import patch_blocking

        patch_blocking()
        poll = getattr(select, "poll", None)
        try:
            with time_limit(0.2):
                try:
                    poll().poll(-1) if poll else time.sleep(100)
                except Exception as error:
                    print(type(error).__name__)
                    time.sleep(0.001)
                    print("retried")
                finally:
                    time.sleep(0.001)
                    print("cleaned")
        except DeadlineExceeded:
            print("ended")
    """)
    assert printed.split() == ["Interrupted", "cleaned", "ended"]


@pytest.mark.skipif(not find_spec("gevent"), reason="needs gevent")
def test_a_real_thread_can_stop_a_spawned_greenlets_wait():
    printed = run_program("""
        from _thread import start_new_thread
        from time import sleep as real_sleep
        import gevent.monkey; gevent.monkey.patch_all()
        import threading, stopcard
        from stopcard.patching import patch_blocking

        def stopped(wait):
            source = stopcard.CancellationSource()
            try:
                with stopcard.scope(source.token):
                    start_new_thread(lambda: (real_sleep(0.02), source.cancel()), ())
                    wait()
            except stopcard.Cancelled:
                print("stopped")

        patch_blocking()
        gevent.spawn(gevent.sleep, 1000)  # or the hub would see nothing to wait for
        for wait in (threading.Semaphore(0).acquire, lambda: stopcard.sleep(1000)):
            gevent.spawn(stopped, wait).join()
    """)
    assert printed.split() == ["stopped"] * 2


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preloaded"])
def test_calls_are_stopped_in_gunicorns_gevent_worker(options):
    pytest.importorskip("trustme")
    with gunicorn("tests.patching.under_gevent:app", "gevent", *options) as address:
        with closing(HTTPConnection(*address, timeout=60)) as connection:
            connection.request("GET", "/")
            assert connection.getresponse().read().decode() == ALL_CALLS


@pytest.mark.skipif(not find_spec("ddtrace"), reason="needs ddtrace")
@pytest.mark.parametrize("order", ["stopcard ddtrace.auto", "ddtrace.auto stopcard"])
def test_calls_are_stopped_beside_ddtrace(order):
    with socket.socket() as agent:  # a port of the test's own, which refuses connections
        agent.bind(("127.0.0.1", 0))
        port = agent.getsockname()[1]
        off = ["INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("DD_")}
        env |= {f"DD_{name}_ENABLED": "false" for name in off}
        env["DD_TRACE_AGENT_URL"] = f"http://127.0.0.1:{port}"
        env["DD_DOGSTATSD_URL"] = f"udp://127.0.0.1:{port}"
        command = [sys.executable, "-m", "tests.patching.beside_ddtrace", *order.split()]
        done = subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60
        )
    assert done.stdout.strip() == str(KINDS_OF_CALL), done.stderr


def test_threads_of_either_module_are_joined_when_threading_is_imported_afresh():
    """As ddtrace has it. `subprocess` keeps the older one, and on Windows joins such threads."""
    code = """
        import sys, time, threading as older
        from stopcard import DeadlineExceeded, time_limit
        from stopcard.patching import patch_blocking
        patch_blocking()
        del sys.modules["threading"]
        import threading as newer
        for module in (older, newer):
            thread = module.Thread(target=time.sleep, args=[1000], daemon=True)
            thread.start()
            try:
                with time_limit(0.05):
                    thread.join()
            except DeadlineExceeded:
                print("stopped")
            thread = module.Thread(target=time.sleep, args=[0.05])
            thread.start()
            with time_limit(1000):
                thread.join()
            print(thread.is_alive())
    """
    assert run_program(code).split() == ["stopped", "False"] * 2


def test_a_mock_of_sleep_on_top_is_called_and_the_patch_returns_after_it():
    with patch_blocking():
        with mock.patch("time.sleep") as sleep, scope(CancellationSource().token):
            time.sleep(LONG)
        sleep.assert_called_once_with(LONG)
        stop(lambda: time.sleep(LONG))


def test_a_mock_of_sleep_beneath_is_called_unless_there_is_a_stop():
    """In a process of its own, since stopcard's HTTP clients patch `sleep` for good."""
    printed = run_program("""
        import time
        from unittest import mock
        from stopcard import CancellationSource, Cancelled, scope
        from stopcard.patching import patch_blocking

        original, source = time.sleep, CancellationSource()
        slept = []
        mocked = mock.patch("time.sleep", side_effect=slept.append)
        with mocked, patch_blocking(), scope(source.token):
            time.sleep(100)
            source.cancel()
            try:
                time.sleep(200)
            except Cancelled:
                print(slept)
        print(time.sleep is original)
    """)
    assert printed.split() == ["[100]", "True"]


def test_the_patch_imports_no_third_party_package_and_undo_leaves_nothing():
    printed = run_program("""
        import asyncio, selectors, socket, ssl, subprocess, sys, threading, time
        from time import sleep
        before = set(sys.modules)
        from stopcard.patching import patch_blocking

        def state():
            classes = [socket.socket, ssl.SSLSocket, subprocess.Popen, threading.Condition]
            owners = [*classes, selectors.SelectSelector, asyncio.Runner, socket, time, subprocess]
            return [dict(vars(owner)) for owner in owners], sleep, list(sys.meta_path)

        unpatched = state()
        with patch_blocking():
            with patch_blocking():
                pass
            assert state() != unpatched
        assert state() == unpatched
        packages = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(packages - sys.stdlib_module_names)
    """)
    assert printed == "{'stopcard'}"


def test_a_block_that_is_older_than_the_patch_stops_calls_too():
    def patch_and_sleep():
        with patch_blocking():
            time.sleep(LONG)

    stop(patch_and_sleep)


def test_an_overrun_names_the_patch_only_while_it_is_off(clock):
    def names_the_patch():
        with pytest.raises(DeadlineExceeded, match="past the limit") as raised, time_limit(1):
            clock.advance(2)
        return "patch_blocking" in str(raised.value)

    first, second = patch_blocking(), patch_blocking()
    first.undo()
    with second:
        assert not names_the_patch()
    assert names_the_patch()
