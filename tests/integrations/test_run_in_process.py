import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, all_of, observe, scope
from stopcard.integrations.executors import run_in_process, to_thread
from stopcard.patching import patch_blocking
from stopcard.testing import virtual_time
from tests.integrations import pool_jobs as jobs
from tests.integrations.children import INTERRUPTED, KILLED, alive, program, until
from tests.systems import QUICKEST_START, START_METHODS, needs_fork, not_on_windows

# Other tests leave threads behind, which Python warns of at a fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

each_method = pytest.mark.parametrize("method", START_METHODS, indirect=True)


@pytest.fixture(autouse=True)
def method(request):
    """The start method, which is the quickest unless a test names others."""
    before = multiprocessing.get_start_method(allow_none=True)
    children = set(multiprocessing.active_children())
    multiprocessing.set_start_method(getattr(request, "param", QUICKEST_START), force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
    assert set(multiprocessing.active_children()) <= children


@pytest.fixture
def started(tmp_path):
    return tmp_path / "started"


@contextmanager
def once(condition, action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (until(condition), action()))
        yield


@each_method
def test_large_arguments_and_results_cross_over(method):
    assert run_in_process(bytes.upper, b"a" * 3_000_000) == b"A" * 3_000_000


def test_error_is_raised_with_the_childs_traceback():
    with pytest.raises(Cancelled, match="the job's own") as caught:
        run_in_process(jobs.foreign_stop)
    assert "in foreign_stop" in str(caught.value.__cause__)


def test_child_knows_the_time_left():
    with DeadlineBudget(1000) as budget:
        assert budget.remaining + 1 >= run_in_process(jobs.remaining) >= budget.remaining


def test_child_that_heeds_its_stop_is_not_killed_and_its_result_is_kept(started):
    source = CancellationSource()
    with scope(source.token), once(started.exists, lambda: source.cancel("why")):
        assert run_in_process(jobs.describe_stop, started, grace=None) == ("why", False)


def test_boundary_recognises_the_childs_stop(started):
    source = CancellationSource()
    with once(started.exists, source.cancel):
        report = observe(lambda _: run_in_process(jobs.spin, started), caller=source.token)
    assert report.kind == "caller-requested"


@each_method
def test_deadline_kills_a_child_that_never_checks_and_what_it_started(method, started, clock):
    with patch_blocking(), once(started.exists, lambda: clock.advance(1)):
        report = DeadlineBudget(1).run(
            lambda _: run_in_process(jobs.hold_the_gil, started, grace=0.01)
        )
    assert report.kind == "deadline-requested" and "in <lambda>" in report.timeline()
    child, helper = started.read_text().split()
    assert not alive(child)
    until(lambda: not alive(helper))


@pytest.mark.parametrize("method", ["spawn"], indirect=True)
def test_stop_while_the_child_starts_needs_no_grace(method, started):
    source = CancellationSource()
    before = len(multiprocessing.active_children())

    def is_starting():
        return len(multiprocessing.active_children()) > before

    with pytest.raises(Cancelled), scope(source.token), once(is_starting, source.cancel):
        run_in_process(jobs.spin, started, grace=None)


def test_virtual_time_reaches_the_deadline_of_a_child_that_never_ends():
    with virtual_time(patience=0.005):
        report = DeadlineBudget(1000).run(lambda _: run_in_process(sum, range(10**15), grace=0))
    assert report.kind == "deadline-requested"


def test_no_process_starts_after_a_stop(started):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        run_in_process(started.touch)
    assert not started.exists()


@pytest.mark.only("asyncio")
async def test_cancelled_task_kills_its_child(started):
    task = asyncio.ensure_future(to_thread(run_in_process, jobs.hold_the_gil, started, grace=0))
    await to_thread(until, started.exists)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and not alive(started.read_text().split()[0])


@not_on_windows("signals that kill")
@each_method
def test_crash_names_the_signal(method):
    with pytest.raises(BrokenProcessPool, match=r"for kill_self\(\) was killed by SIGKILL"):
        run_in_process(jobs.kill_self, signal.SIGKILL)


@pytest.mark.parametrize("method", ["spawn"], indirect=True)
def test_crash_is_noticed_although_another_process_holds_the_pipes(method, started):
    with pytest.raises(BrokenProcessPool, match="exited with status 3"):
        run_in_process(jobs.leave_a_process_and_crash, started)
    until(lambda: not alive(started.read_text()))


@pytest.mark.parametrize(
    ("function", "message", "in_cause"),
    [
        (threading.Lock, "result, a lock, cannot be pickled", "TypeError"),
        (jobs.raise_with_a_lock, "error, a KeyError, cannot be pickled", "in raise_with_a_lock"),
        (jobs.raise_two_parts, r"error of raise_two_parts\(\) cannot be unp", "one and other"),
    ],
)
def test_outcome_that_cannot_cross_over_says_so(function, message, in_cause):
    with pytest.raises(pickle.PickleError, match=message) as caught:
        run_in_process(function)
    assert in_cause in str(caught.value.__cause__)


@pytest.mark.parametrize("method", ["spawn"], indirect=True)
def test_function_that_cannot_cross_over_says_where_to_define_it(method, monkeypatch):
    with pytest.raises(pickle.PicklingError, match=r"<lambda>.*top level of a module"):
        run_in_process(lambda: 1)
    monkeypatch.setattr(jobs, "added", added := lambda: 1, raising=False)
    added.__module__, added.__qualname__ = jobs.__name__, "added"
    with pytest.raises(pickle.UnpicklingError, match=r"'added'.*top level of a module"):
        run_in_process(added)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="fn must be callable"):
        run_in_process(None)
    with pytest.raises(TypeError, match="grace must be a number"):
        run_in_process(int, grace="1")
    with pytest.raises(TypeError, match="fn is async"):
        run_in_process(asyncio.sleep, 0)


@not_on_windows("/proc")
def test_calls_side_by_side_leave_no_thread_and_no_pipe():
    def open_now():
        return set(os.listdir("/proc/self/fd")), set(threading.enumerate())

    files, threads = open_now()
    calls = {str(n): partial(run_in_process, pow, n, 2) for n in range(8)}
    assert list(all_of(calls).values()) == [n**2 for n in range(8)]
    assert len(open_now()[0]) <= len(files) and open_now()[1] <= threads


@needs_fork
def test_child_keeps_a_pipe_that_has_the_number_of_one_which_is_being_closed():
    results, lower = [], os.open(os.devnull, os.O_RDONLY)

    def fork_meanwhile(frame, event, _):  # as another thread may
        closed = (frame.f_code.co_qualname, event) == ("Connection._close", "return")
        if closed and frame.f_back.f_back.f_code.co_name == "_clear_away":
            os.close(lower)  # so that the number goes to the second end, which is the child's
            results.append(run_in_process(pow, 2, 3))

    sys.setprofile(fork_meanwhile)
    try:
        run_in_process(int)
    finally:
        sys.setprofile(None)
    assert results == [8]


@needs_fork
def test_stop_in_a_forked_copy_of_the_parent_kills_no_child_of_the_original(started):
    source = CancellationSource()

    def stop_the_copy():
        until(started.exists)
        run_in_process(lambda: source.cancel() and time.sleep(0.05))
        (started.parent / "go").touch()

    def sibling():
        with scope(source.token):
            return run_in_process(wait_for_go, grace=0)

    def wait_for_go():
        started.touch()
        until((started.parent / "go").exists)
        return "survived"

    assert all_of({"a": sibling, "b": stop_the_copy})["a"] == "survived"


def test_under_gevent_other_greenlets_run_meanwhile_and_only_in_the_parent(tmp_path):
    pytest.importorskip("gevent")
    source = """
        if __name__ == "__main__":
            from gevent import monkey; monkey.patch_all()
        import gevent, re
        from stopcard.integrations.executors import run_in_process
        if __name__ == "__main__":
            gevent.spawn(say, "greenlet")
            say(run_in_process(re.findall, "a+", "a" * 10**6) == ["a" * 10**6])
            work = lambda _: run_in_process(re.findall, "(a+)+$", "a" * 60 + "!", grace=0)
            say(DeadlineBudget(0.3).run(work).kind)
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["greenlet", "True", "deadline-requested"])


PROGRAM = """
    import multiprocessing, subprocess
    from stopcard.integrations.executors import run_in_process

    def hold_the_gil():
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]
        helper = subprocess.Popen(sleeper, stderr=subprocess.DEVNULL)  # Windows' Ctrl-C reaches it
        say(os.getpid(), helper.pid)
        sum(range(10**15))

    def ignore():
        say(os.getpid())
        current_token().wait()
        say("ignored")
        time.sleep(1000)

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv[1])
        {}
"""


@pytest.mark.parametrize("name", START_METHODS)
@pytest.mark.parametrize("status", [INTERRUPTED, KILLED], ids=["Ctrl-C", "killed"])
def test_nothing_outlives_ctrl_c_or_the_parents_death(tmp_path, name, status):
    with program(tmp_path, PROGRAM.format("run_in_process(hold_the_gil, grace=0)"), name) as child:
        pids = child.line().split()
        child.ctrl_c() if status == INTERRUPTED else child.process.kill()
        assert child.finish() == (status, [])
        assert child.errors.count("Traceback") == (status == INTERRUPTED)
        until(lambda: not any(map(alive, pids)))


def test_second_ctrl_c_does_not_wait_for_the_grace(tmp_path):
    with program(
        tmp_path, PROGRAM.format("run_in_process(ignore, grace=None)"), QUICKEST_START
    ) as child:
        pid = child.line()
        child.ctrl_c()
        assert child.line() == "ignored"
        child.ctrl_c()
        assert child.finish() == (INTERRUPTED, [])
        assert not alive(pid)


def test_ctrl_c_as_the_result_is_handed_over_stays_ctrl_c():
    def strike(frame, event, _):
        if (frame.f_code.co_qualname, event) == ("Future.set_result", "return"):
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_process(int)
    finally:
        sys.setprofile(None)


def test_call_in_a_daemon_thread_does_not_keep_the_program_from_ending(tmp_path):
    main = "threading.Thread(None, run_in_process, args=[ignore], daemon=True).start()"
    main += "; os.read(0, 1)"
    with program(tmp_path, PROGRAM.format(main), QUICKEST_START) as child:
        pid = child.line()
        child.process.stdin.write(b"\n")
        assert child.finish() == (0, [])
        assert not alive(pid)
