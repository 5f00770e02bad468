import math
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent import futures
from contextlib import suppress

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    StopKind,
    observe,
    scope,
    shield,
    sleep,
    stage,
)
from stopcard.integrations.executors import ProcessPoolExecutor
from stopcard.patching import patch_blocking
from tests.benchmarks import kills
from tests.integrations import pool_jobs as jobs
from tests.integrations.children import INTERRUPTED, KILLED, TERMINATE, alive, program, send, until
from tests.systems import QUICKEST_START, START_METHODS, needs_fork, not_on_windows

# Other tests leave threads behind, which Python warns of at a fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

SPAWN, QUICKEST = map(multiprocessing.get_context, ["spawn", QUICKEST_START])


@pytest.fixture(scope="module", params=START_METHODS)
def pool(request):
    context = multiprocessing.get_context(request.param)
    with ProcessPoolExecutor(1, context, jobs.initialize, ("given",)) as pool:
        source = CancellationSource()
        with scope(source.token):  # the worker starts in a scope that is then stopped
            pool.submit(int).result()
            source.cancel()
        yield pool


@pytest.fixture
def started(tmp_path):
    return tmp_path / "started"


def test_results_and_errors_are_those_of_the_standard_pool(pool):
    assert isinstance(pool, futures.ProcessPoolExecutor)
    assert pool.submit(dict, fn=1, number=2).result() == {"fn": 1, "number": 2}
    assert list(pool.map(pow, [2, 3, 4], [2, 2, 2], chunksize=2)) == [4, 9, 16]
    error = pool.submit(int, "x").exception()
    assert isinstance(error, ValueError) and "Traceback" in str(error.__cause__)
    assert "pickle" in str(pool.submit(id, threading.Lock()).exception())


def test_worker_is_in_no_scope_of_the_submitter_that_started_it(pool):
    assert pool.submit(jobs.get_state).result() == ("given", "NEVER")
    assert pool.submit(jobs.remaining).result() is None


@pytest.mark.parametrize("job", [jobs.spin, jobs.task_group])
def test_boundary_recognises_the_stop_of_a_running_job(pool, started, job):
    source = CancellationSource()

    def operation(token):
        future = pool.submit(job, started)
        until(started.exists)
        source.cancel()
        return future.result()

    assert observe(operation, caller=source.token).kind is StopKind.CALLER_REQUESTED


@pytest.mark.parametrize(("reason", "seen"), [("why", "why"), (threading.Lock(), "<unlocked")])
def test_job_sees_the_reason(pool, started, reason, seen):
    source = CancellationSource(timeout=1e300)
    with scope(source.token):
        future = pool.submit(jobs.describe_stop, started)
    until(started.exists)
    source.cancel(reason)
    text, timed_out = future.result()
    assert text.startswith(seen) and not timed_out


def test_job_times_out_when_a_manual_clock_says_so(pool, started, clock):
    with scope(CancellationSource(timeout=1000).token):
        future = pool.submit(jobs.describe_stop, started)
    until(started.exists)
    clock.advance(1000)
    assert future.result() == ("timed out", True)


def test_deadline_stops_a_job(pool):
    with pytest.raises(DeadlineExceeded), DeadlineBudget(0.03):
        pool.submit(sleep, math.inf).result()


def test_job_knows_the_time_left(pool):
    with DeadlineBudget(1000) as budget:
        assert budget.remaining + 1 >= pool.submit(jobs.remaining).result() >= budget.remaining


def test_token_is_requested_once_its_as_timeout_has_passed(pool):
    with scope(CancellationSource(timeout=0.05).token):
        future = pool.submit(jobs.requested_after_timeout)
    assert isinstance(future.exception(), Cancelled) or future.result()  # unless it began late


def test_running_job_that_outlives_its_stage_follows_the_budget(pool, started, tmp_path, clock):
    with DeadlineBudget(1000):
        with stage("start", limit=0.05):
            future = pool.submit(jobs.outlast_deadline, started, tmp_path / "go")
            until(started.exists)
        (tmp_path / "go").touch()
        assert future.result() > 900


def test_queued_jobs_fail_at_once_behind_somebody_elses_and_never_start(pool, started, tmp_path):
    theirs, ours = CancellationSource(), CancellationSource()
    with scope(theirs.token):
        running = pool.submit(jobs.describe_stop, started)
    with scope(ours.token):
        queued = [pool.submit((tmp_path / "ran").touch) for _ in range(5)]
    ours.cancel()
    assert all(each.exception().came_through(ours.token) for each in queued)
    assert not running.done()
    theirs.cancel()
    assert pool.submit((tmp_path / "ran").exists).result() is False


def test_map_stops_between_the_items_of_a_chunk(pool, started, tmp_path):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        results = pool.map(jobs.touch_and_outlast, [started, tmp_path / "next"], chunksize=2)
        until(started.exists)
        source.cancel()
        list(results)
    assert not (tmp_path / "next").exists()


def test_stop_of_a_jobs_own_token_is_not_taken_for_the_submitters(pool):
    with pytest.raises(Cancelled, match="the job's own"):
        DeadlineBudget(1000).run(lambda _: pool.submit(jobs.foreign_stop).result())


def test_replacement_worker_is_stopped_too_and_shutdown_leaves_nothing(started):
    threads, source = set(threading.enumerate()), CancellationSource()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool, scope(source.token):
        pid = pool.submit(os.getpid).result()
        future = pool.submit(jobs.describe_stop, started)
        until(started.exists)
        source.cancel("why")
        assert future.result() == ("why", False)
    assert not alive(pid)
    assert set(threading.enumerate()) <= threads


def test_shutdown_cancels_every_future_that_has_not_started(started):
    source = CancellationSource()
    pool = ProcessPoolExecutor(1, SPAWN)
    with scope(source.token):
        running = pool.submit(jobs.describe_stop, started)
    queued = [pool.submit(int) for _ in range(5)]
    queued[-1].add_done_callback(lambda _: source.cancel("last"))
    until(started.exists)
    pool.shutdown(cancel_futures=True)
    assert all(each.cancelled() for each in queued)
    assert running.result(0) == ("last", False)


def test_crashed_worker_fails_only_its_own_job(pool):
    crash, behind = pool.submit(jobs.crash), pool.submit(jobs.get_state)
    with pytest.raises(futures.BrokenExecutor, match=r"crash\(\) exited with status 1"):
        crash.result()
    assert behind.result() == ("given", "NEVER")


def test_worker_that_dies_while_idle_costs_no_job(pool):
    pid = pool.submit(os.getpid).result()
    (worker,) = (each for each in multiprocessing.active_children() if each.pid == pid)
    worker.kill()
    until(lambda: worker.exitcode is not None)
    assert pool.submit(os.getpid).result() != pid


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1, r"<lambda>\(\) or an argument cannot be pickled.*top level of a module"),
        (threading.Lock, "result, a lock, cannot be pickled"),
        (jobs.raise_two_parts, r"error of raise_two_parts\(\) cannot be unpickled"),
    ],
)
def test_what_cannot_cross_over_says_so_and_the_worker_goes_on(pool, function, message):
    pid = pool.submit(os.getpid).result()
    with pytest.raises(pickle.PickleError, match=message):
        pool.submit(function).result()
    assert pool.submit(os.getpid).result() == pid


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("grace", "1", TypeError),
        ("grace", math.nan, ValueError),
        ("max_workers", 0, ValueError),
        ("max_tasks_per_child", -1, ValueError),
        ("initializer", 1, TypeError),
    ],
)
def test_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        ProcessPoolExecutor(**{name: value})


@pytest.mark.parametrize(
    ("initializer", "message"), [(jobs.raise_two_parts, "initializer"), (jobs.crash, "as it start")]
)
def test_pool_breaks_if_its_workers_cannot_start(initializer, message):
    with ProcessPoolExecutor(1, QUICKEST, initializer) as pool:
        with pytest.raises(futures.BrokenExecutor, match=message):
            pool.submit(int).result()
        with pytest.raises(futures.BrokenExecutor, match=message):
            pool.submit(int)


@pytest.mark.parametrize("method", START_METHODS)
def test_grace_kills_a_job_that_never_checks_and_what_it_started_and_no_other(method, tmp_path):
    source, other = CancellationSource(), CancellationSource()
    with ProcessPoolExecutor(2, multiprocessing.get_context(method), grace=0.01) as pool:
        beside = pool.submit(jobs.wait_for_file, tmp_path / "go")
        with scope(source.token):
            stuck = pool.submit(jobs.hold_the_gil, tmp_path / "pids")
        with scope(other.token):
            behind = pool.submit(os.getpid)
        until((tmp_path / "pids").exists)
        source.cancel()
        assert stuck.exception().came_through(source.token)
        worker, helper = (tmp_path / "pids").read_text().split()
        assert not alive(worker) and behind.result() != int(worker)
        until(lambda: not alive(helper))
        (tmp_path / "go").touch()
        assert beside.result() == "found"


def test_kill_loses_nothing_that_an_earlier_job_has_printed(tmp_path):
    source = f"""
        import multiprocessing
        from stopcard.integrations.executors import ProcessPoolExecutor
        if __name__ == "__main__":
            context = multiprocessing.get_context("{QUICKEST_START}")
            with ProcessPoolExecutor(1, context, grace=0) as pool:
                pool.submit(print, "earlier").result()
                with stage("overdue", limit=0.05, optional=True):
                    pool.submit(sum, range(10**15)).result()
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["earlier"])


def test_job_that_ends_within_its_grace_keeps_its_worker(started):
    source = CancellationSource()
    with ProcessPoolExecutor(1, QUICKEST, grace=1000) as pool:
        pid = pool.submit(os.getpid).result()
        with scope(source.token):
            future = pool.submit(jobs.describe_stop, started)
        until(started.exists)
        source.cancel("why")
        assert (future.result(), pool.submit(os.getpid).result()) == (("why", False), pid)


@needs_fork
def test_random_kills_lose_no_other_job_repeat_none_and_leave_nothing():
    assert kills.soak(20, "fork") == {"lost": 0, "repeated": 0, "processes": 0, "descriptors": 0}


@pytest.mark.parametrize(
    ("limit", "kind"),
    [
        (DeadlineBudget, Interrupted),
        (lambda s: scope(CancellationSource(timeout=s).token), Cancelled),
    ],
    ids=["a block's limit", "a source's timeout"],
)
def test_worker_has_its_parents_patch_and_raises_what_a_thread_would(
    pool, started, clock, limit, kind
):
    with patch_blocking(), suppress(DeadlineExceeded), limit(1000):
        future = pool.submit(jobs.sleep_in_a_library, started)
        until(started.exists)
        clock.advance(1000)
    assert type(future.exception()) is (LookupError if kind is Interrupted else Cancelled)


def test_error_that_wraps_a_workers_interrupted_counts_as_the_stop(pool, started, clock):
    with patch_blocking(), pytest.raises(DeadlineExceeded), DeadlineBudget(1000):
        future = pool.submit(jobs.sleep_in_a_library, started)
        until(started.exists)
        clock.advance(1000)
        with shield(None):
            future.exception()
        future.result()


def test_interrupted_that_a_worker_swallows_changes_no_outcome(pool, started, clock):
    with patch_blocking(), pytest.raises(DeadlineExceeded), DeadlineBudget(1000):
        with pytest.raises(Cancelled) as stop, scope(CancellationSource().token):
            future = pool.submit(jobs.sleep_in_a_library, started, swallow=True)
            until(started.exists)
            clock.advance(1000)
            with shield(None):
                assert future.result() == "fallback"
        raise stop.value


def test_stop_that_leaves_a_done_callback_harms_no_later_job(pool, started, caplog):
    source = CancellationSource()
    with scope(source.token):
        future = pool.submit(jobs.spin, started)
    future.add_done_callback(futures.Future.result)
    until(started.exists)
    source.cancel()
    assert pool.submit(int).result() == 0 and "done-callback" in caplog.text


def test_workers_end_when_their_pool_is_collected():
    pid = ProcessPoolExecutor(1, QUICKEST).submit(os.getpid).result()
    until(lambda: not alive(pid))


def test_kill_workers_ends_a_running_job(started):
    with ProcessPoolExecutor(1, QUICKEST) as pool:
        running, queued = pool.submit(jobs.spin, started), pool.submit(int)
        until(started.exists)
        pool.kill_workers()
    assert isinstance(running.exception(), futures.BrokenExecutor) and queued.cancelled()


@pytest.mark.parametrize(
    ("library", "method"),
    [
        ("multiprocessing", QUICKEST_START),
        pytest.param("billiard", "spawn", marks=needs_fork),
        pytest.param("billiard", "forkserver", marks=needs_fork),
    ],
)
def test_workers_start_in_a_daemonic_process_such_as_celerys(tmp_path, library, method):
    pytest.importorskip(library)
    source = f"""
        import multiprocessing, {library} as host
        from stopcard.integrations.executors import ProcessPoolExecutor, run_in_process
        def task(method):
            multiprocessing.set_start_method(method, force=True)
            with ProcessPoolExecutor(1) as pool:
                say(pool.submit(abs, -1).result(), run_in_process(abs, -2))
            say(multiprocessing.current_process().daemon)
        if __name__ == "__main__":
            context = host.get_context("{QUICKEST_START}")
            daemon = context.Process(target=task, args=sys.argv[1:], daemon=True)
            daemon.start()
            daemon.join()
    """
    with program(tmp_path, source, method) as child:
        assert child.finish() == (0, ["1 2", "True"]), child.errors


@pytest.mark.parametrize("method", START_METHODS)
def test_submit_fails_if_the_thread_for_a_worker_cannot_start(method, monkeypatch):
    start, before = threading.Thread.start, set(multiprocessing.active_children())

    def start_within_a_limit(thread):
        if thread.name == "stopcard-worker":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_within_a_limit)
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        with pytest.raises(futures.BrokenExecutor, match="can't start new thread"):
            pool.submit(int)
    assert set(multiprocessing.active_children()) <= before


PROGRAM = """
    import multiprocessing
    from stopcard.integrations import executors
    from stopcard.integrations.signals import on_signal

    def heed():
        try:
            say(os.getpid())
            sleep(math.inf)
        except Cancelled:
            say("stopped")
            raise

    def hold_the_gil():
        say(os.getpid())
        sum(range(10**15))

    def ignore():
        say(os.getpid())
        current_token().wait()
        say("ignored")
        time.sleep(1000)

    def make_pool():
        if sys.argv[1] == "threads":
            return executors.ThreadPoolExecutor(2)
        return executors.ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1]))

    def fill(pool, job=heed):
        jobs = [pool.submit(job) for _ in range(20)]
        sys.stdin.readline()  # so that the test knows where Ctrl-C lands
        return jobs

    if __name__ == "__main__":
        {}
"""


def busy(child):
    """The workers of a program whose pool is at work."""
    pids = [child.line(), child.line()]
    child.process.stdin.write(b"\n")
    return pids


@pytest.mark.parametrize("kind", ["threads", *START_METHODS])
def test_ctrl_c_stops_a_busy_pool(tmp_path, kind):
    main = "with make_pool() as pool: fill(pool); say('waiting'); idle()"
    with program(tmp_path, PROGRAM.format(main), kind) as child:
        busy(child)
        assert child.line() == "waiting"
        child.ctrl_c()
        assert child.finish() == (INTERRUPTED, ["stopped"] * 2)
        assert child.errors.count("Traceback") == 1


@pytest.mark.parametrize("kind", ["threads", "spawn"])
@pytest.mark.parametrize(
    "main",
    [
        "with make_pool() as pool: fill(pool); say('waiting')",
        "with make_pool() as pool: jobs = fill(pool); say('waiting'); jobs[0].result()",
        "pool = make_pool(); fill(pool); say('waiting'); idle()",
        "pool = make_pool(); fill(pool); say('waiting')",
    ],
    ids=["in shutdown", "in result", "never shut down", "at exit"],
)
def test_ctrl_c_stops_the_jobs_wherever_the_program_waits_for_them(tmp_path, kind, main):
    # The hook that runs at exit is private to CPython: the last two fail if it moves.
    with program(tmp_path, PROGRAM.format(main), kind) as child:
        busy(child)
        assert child.line() == "waiting"
        child.wait_until_blocked()
        child.ctrl_c()
        assert child.finish()[1] == ["stopped"] * 2


def test_second_ctrl_c_kills_workers_that_ignore_their_token(tmp_path):
    main = "with make_pool() as pool: fill(pool, ignore); say('waiting'); idle()"
    with program(tmp_path, PROGRAM.format(main), QUICKEST_START) as child:
        pids = busy(child)
        assert child.line() == "waiting"
        child.ctrl_c()
        assert [child.line(), child.line()] == ["ignored"] * 2
        child.wait_until_blocked()
        child.ctrl_c()
        assert child.finish() == (INTERRUPTED, [])
    assert not any(map(alive, pids))
    assert "Exception in thread" not in child.errors


@pytest.mark.parametrize("kind", ["threads", *START_METHODS])
def test_under_on_signal_workers_survive_ctrl_c_and_stop_at_sigterm(tmp_path, kind):
    main = (
        "with on_signal(None) as shutdown, make_pool() as pool: jobs = fill(pool); "
        "shutdown.draining.wait(); say('draining'); jobs[0].result()"
    )
    with program(tmp_path, PROGRAM.format(main), kind) as child:
        child.line(), child.line()
        child.ctrl_c()
        child.process.stdin.write(b"\n")
        assert child.line() == "draining"
        child.wait_until_blocked()
        child.send(TERMINATE)
        assert child.finish() == (130, ["stopped"] * 2)
        assert child.errors == ""


@pytest.mark.parametrize("kind", ["Thread", "Process"])
@pytest.mark.parametrize("work", ["list(pool.map(job, range(99)))", "keep_submitting(pool)"])
def test_signal_drains_a_pool_quietly(tmp_path, kind, work):
    source = f"""
        from stopcard.integrations.executors import {kind}PoolExecutor as Pool
        from stopcard.integrations.signals import on_signal
        def job(number):
            say("began", number)
            while not os.path.exists(__file__ + ".go"):
                sleep(0.001)
            say("finished", number)
        def keep_submitting(pool):
            for number in range(10**9):
                pool.submit(job, number)
                sleep(0.001)
        if __name__ == "__main__":
            with on_signal(None) as shutdown, Pool(1, draining=shutdown.draining) as pool:
                shutdown.draining.register(lambda: open(__file__ + ".go", "w").close())
                {work}
    """
    with program(tmp_path, source) as child:
        assert child.line() == "began 0"
        child.send(TERMINATE)
        assert (*child.finish(), child.errors) == (128 + TERMINATE, ["finished 0"], "")


@pytest.mark.parametrize("kind", START_METHODS[:2])
def test_workers_survive_a_supervisors_sigterm_to_the_whole_group(tmp_path, kind):
    main = (
        "with on_signal(None) as shutdown, make_pool() as pool: jobs = fill(pool); "
        "shutdown.draining.wait(); say('draining'); jobs[0].result()"
    )
    with program(tmp_path, PROGRAM.format(main), kind) as child:
        for pid in (child.line(), child.line(), child.process.pid):
            send(pid, TERMINATE)
        child.process.stdin.write(b"\n")
        assert child.line() == "draining"
        child.wait_until_blocked()
        child.send(TERMINATE)
        assert child.finish() == (128 + TERMINATE, ["stopped"] * 2)


@needs_fork
def test_a_job_can_terminate_a_process_that_it_has_forked(tmp_path):
    source = """
        import multiprocessing
        from stopcard.integrations.executors import ProcessPoolExecutor
        def job():
            if not (pid := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if __name__ == "__main__":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                say(pool.submit(job).result())
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, [str(-signal.SIGTERM)])


@not_on_windows("way to hold a signal back from a process that is starting")
def test_spawned_worker_survives_ctrl_c_while_it_imports(tmp_path):
    source = """
        if __name__ != "__main__":
            signal.raise_signal(signal.SIGINT)
        else:
            import multiprocessing
            from stopcard.integrations.executors import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                say(pool.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result())
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["set()"])


@pytest.mark.parametrize("method", START_METHODS[:2])
def test_ctrl_c_while_workers_start_leaves_none_behind(tmp_path, method):
    source = """
        import multiprocessing
        from stopcard.integrations.executors import ProcessPoolExecutor
        class Argument:
            def __reduce__(self):
                signal.raise_signal(signal.SIGINT)
                return int, ()
        if __name__ == "__main__":
            if sys.argv[1] == "fork":
                os.register_at_fork(after_in_parent=Argument().__reduce__)
            context = multiprocessing.get_context(sys.argv[1])
            with ProcessPoolExecutor(2, context, id, (Argument(),)) as pool:
                pool.submit(sleep, math.inf)
    """
    with program(tmp_path, source, method) as child:
        assert child.finish() == (INTERRUPTED, [])


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_end_with_a_killed_parent_even_if_they_hold_the_gil(tmp_path, method):
    main = "with make_pool() as pool: fill(pool, hold_the_gil)"
    with program(tmp_path, PROGRAM.format(main), method) as child:
        pids = busy(child)
        child.process.kill()
        assert child.finish() == (KILLED, [])
        until(lambda: not any(map(alive, pids)))


@needs_fork
def test_forking_a_pool_inside_a_budget_starts_no_thread_first(tmp_path):
    main = (
        "os.register_at_fork(before=lambda: say(len(os.listdir('/proc/self/task'))))\n"
        "        with DeadlineBudget(1000), make_pool() as pool: pool.submit(int).result()"
    )
    with program(tmp_path, PROGRAM.format(main), QUICKEST_START) as child:
        assert child.finish() == (0, ["1", "1"])


@needs_fork
async def test_worker_forked_in_a_task_is_stopped(started):
    source = CancellationSource()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, scope(source.token):
        future = pool.submit(jobs.describe_stop, started)
        until(started.exists)
        source.cancel("why")
        assert future.result() == ("why", False)
