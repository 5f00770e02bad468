"""What `run` does on every system, with Python as the child."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineExceeded, scope, time_limit
from stopcard.integrations.subprocess import run
from stopcard.patching import patch_blocking
from tests.integrations.children import INTERRUPTED, alive, program
from tests.systems import not_on_wine

ECHO = "import shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)"
HANG = "import socket, time; held = socket.create_connection({!r}); time.sleep(1000)"


def python(source):
    return [sys.executable, "-c", source]


@contextmanager
def stopped_while_hanging():
    """Gives a program that hangs. Stops once it does, and expects it to be dead afterwards."""
    source, accepted = CancellationSource(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(
            target=lambda: (accepted.append(listener.accept()[0]), source.cancel()), daemon=True
        )
        thread.start()
        with pytest.raises(Cancelled) as stop, scope(source.token):
            yield HANG.format(listener.getsockname()), stop
        thread.join()
    with accepted[0] as held, suppress(ConnectionResetError):
        held.settimeout(60)
        assert held.recv(1) == b""


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (ECHO, {"input": bytes(range(256)) * 4096}),
        (ECHO, {"input": "a\nb", "text": True}),
        ("import sys; print(sys.stdin.buffer.read())", {"input": "a\nb", "text": True}),
        ("import sys; sys.exit('unread')", {"input": bytes(1 << 20)}),
    ],
    ids=["bytes", "text", "newlines", "unread input"],
)
def test_gives_what_the_standard_one_gives(source, options):
    ours, standard = (
        each(python(source), capture_output=True, **options) for each in (run, subprocess.run)
    )
    assert vars(ours) == vars(standard)


@pytest.mark.parametrize("start", ["run", "Popen"], ids=["child waits", "child has gone"])
def test_stop_ends_a_grandchild(start):
    with stopped_while_hanging() as (hang, _):
        child = f"import subprocess, sys; subprocess.{start}({python(hang)!r}, stdout=sys.stdout)"
        run(python(child), capture_output=True, grace=0.05)


def test_stop_has_the_output_so_far_as_bytes_though_the_input_is_blocked():
    with stopped_while_hanging() as (hang, stop):
        child = f"import os; os.write(1, b'one'); os.write(2, b'two'); {hang}"
        run(python(child), input="x" * (1 << 20), capture_output=True, text=True, grace=0.05)
    assert (stop.value.stdout, stop.value.stderr) == (b"one", b"two")


def test_stop_ends_the_program_behind_a_shell(tmp_path):
    with stopped_while_hanging() as (hang, _):
        (tmp_path / "hang.py").write_text(hang)
        run(f'"{sys.executable}" hang.py && echo done', shell=True, cwd=tmp_path, grace=0.05)


@pytest.mark.parametrize("patch", [nullcontext, patch_blocking])
@pytest.mark.parametrize("options", [{}, {"stdout": subprocess.PIPE}], ids=["no pipe", "one pipe"])
def test_deadline_raises_plain_cancelled(patch, options):
    with patch(), pytest.raises(DeadlineExceeded) as expiry, time_limit(0.05):
        run(python("import time; time.sleep(1000)"), grace=0, **options)
    assert type(expiry.value.__cause__) is Cancelled


def test_stop_has_the_output_so_far_of_the_only_pipe():
    with stopped_while_hanging() as (hang, stop):
        run(python(f"import os; os.write(1, b'one'); {hang}"), stdout=subprocess.PIPE, grace=0)
    assert (stop.value.stdout, stop.value.stderr) == (b"one", None)


def test_standard_calls_are_not_stopped_without_the_patch():
    run(python("pass"))
    source = CancellationSource()
    with scope(source.token):
        source.cancel()
        assert subprocess.check_output(python("print(end='a')")) == b"a"


def test_under_gevent_a_stop_ends_the_child(tmp_path):
    pytest.importorskip("gevent")
    source = f"""
        from gevent import monkey; monkey.patch_all()
        from stopcard.integrations.subprocess import run
        say(run({python(ECHO)}, input="a", text=True, capture_output=True).stdout)
        sleeper = {python("import time; time.sleep(1000)")}
        hang = lambda _: run(sleeper, capture_output=True, grace=0)
        say(DeadlineBudget(0.1).run(hang).kind)
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["a", "deadline-requested"]), child.errors


def test_own_timeout_is_the_standard_error():
    with pytest.raises(subprocess.TimeoutExpired) as expired:
        run(python("import time; time.sleep(1000)"), timeout=0.02, grace=0.05)
    assert expired.value.timeout == 0.02


def test_missing_program_is_the_standard_error():
    with pytest.raises(FileNotFoundError):
        run(["./missing"], capture_output=True)


def test_nothing_starts_after_a_stop():
    source = CancellationSource()
    with pytest.raises(Cancelled) as stop, scope(source.token):
        source.cancel()
        run(["./missing"])
    assert (stop.value.stdout, stop.value.stderr) == (None, None)


def test_process_that_a_finished_child_has_left_running_is_left_alone():
    daemon = python("import time; time.sleep(1000)")
    child = f"from subprocess import *; print(Popen({daemon!r}, stdout=DEVNULL).pid)"
    pid = int(run(python(child), stdout=subprocess.PIPE).stdout)
    assert alive(pid)
    os.kill(pid, signal.SIGTERM)


def interrupted(tmp_path, child, grace):
    """What the program `child` prints after its first line, if Ctrl-C reaches its parent."""
    source = f"""
        from stopcard.integrations.subprocess import run
        run({python(child)}, grace={grace})
    """
    with program(tmp_path, source) as parent:
        pid = parent.line()
        parent.ctrl_c()
        status, lines = parent.finish()
        assert (status, alive(pid)) == (INTERRUPTED, False)
    return lines


def test_ctrl_c_ends_a_child_that_ignores_every_signal(tmp_path):
    child = (
        "import os, signal, time; "
        "from stopcard.integrations._processes.stopping import STOP_SIGNALS; "
        "[signal.signal(each, signal.SIG_IGN) for each in STOP_SIGNALS]; "
        "print(os.getpid(), flush=True); time.sleep(1000)"
    )
    assert interrupted(tmp_path, child, grace=0.05) == []


@not_on_wine("Wine's console cannot send Ctrl-Break")
def test_child_under_on_signal_drains_within_its_grace(tmp_path):
    child = (
        "import os; from stopcard.integrations.signals import on_signal\n"
        "with on_signal(None) as shutdown:\n"
        "    print(os.getpid(), flush=True)\n"
        "    shutdown.draining.wait()\n"
        "    print('drained')"
    )
    assert interrupted(tmp_path, child, grace=None) == ["drained"]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("grace", "1", TypeError),
        ("grace", math.nan, ValueError),
        ("timeout", "1", TypeError),
        ("input", "text", TypeError),
    ],
)
def test_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        run(python(ECHO), **{name: value})
