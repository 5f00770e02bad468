"""Ordinary timed code, which knows nothing of stopcard, with the times that each must give."""

import asyncio
import queue
import sched
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic, sleep

import pytest

from stopcard._tokens.system import Bell, monotonic_ns

PROGRAMS = {}


def real_time():
    return monotonic_ns() / 1e9


def real_sleep(seconds):
    Bell().wait(round(seconds * 1e9))


def gives(expected):
    """The program is handed a function that reads the virtual time."""

    def register(program):
        PROGRAMS[program.__name__] = (program, expected)
        return program

    return register


def started(*targets):
    threads = [threading.Thread(target=target) for target in targets]
    for thread in threads:
        thread.start()
    return threads


def side_by_side(*targets):
    for thread in started(*targets):
        thread.join()


def failing(calls, now):
    def call():
        calls.append(now())
        raise ConnectionError

    return call


@gives([0, 1, 3, 7, 15, 31, 63])
def tenacity_stops_after_a_delay(now):
    tenacity, calls = pytest.importorskip("tenacity"), []
    policy = tenacity.retry(stop=tenacity.stop_after_delay(60), wait=tenacity.wait_exponential())
    with pytest.raises(tenacity.RetryError):
        policy(failing(calls, now))()
    return calls


@gives([0, 0.1, 0.3, 0.7, 1.5, 3.1])
def stamina_backs_off(now):
    stamina, calls = pytest.importorskip("stamina"), []
    policy = stamina.retry(on=ConnectionError, attempts=6, wait_jitter=0)
    with pytest.raises(ConnectionError):
        policy(failing(calls, now))()
    return calls


@gives([0.1, 0.3, 0.6, 1.0, 1.5, 3600])
def sched_runs_events(now):
    scheduler, times = sched.scheduler(), []

    def event(delay):
        times.append(now())
        if delay < 0.55:
            scheduler.enter(delay, 0, event, (round(delay + 0.1, 1),))

    scheduler.enter(0.1, 0, event, (0.2,))
    scheduler.enter(3600, 0, event, (1,))
    scheduler.run()
    return times


@gives([("first", 10), ("second", 10), ("test", 10), ("late", 25.5), ("test", 60)])
def timers_fire_in_order(now):
    log = []
    delays = {"late": 25.5, "first": 10, "second": 10, "dropped": 20}
    timers = {
        name: threading.Timer(delay, lambda name=name: log.append((name, now())))
        for name, delay in delays.items()
    }
    for timer in timers.values():
        timer.start()
    for pause in (10, 50):
        sleep(pause)
        log.append(("test", now()))
        timers["dropped"].cancel()
    assert not any(timer.is_alive() for timer in timers.values())
    return log


@gives([(1, 2.5), 3, 4, 5, 8, 8])
def pool_overlaps_its_jobs(now):
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(lambda delay=delay: sleep(delay) or now()) for delay in (3, 1, 3, 2, 4)]
        done, waiting = wait(jobs, timeout=2.5)
        times = [(len(done), now()), *(job.result() for job in as_completed(waiting, timeout=60))]
    return [*times, now()]


@gives(([0.3, 0.6, 0.9, 1.2], [2.05, 2.35]))
def consumers_time_out_on_a_queue(now):
    items, taken, gave_up = queue.Queue(1), [], []

    def produce():
        for item in range(4):
            time.sleep(0.3)
            items.put(item, timeout=5)

    def consume():
        with suppress(queue.Empty):
            while True:
                items.get(timeout=0.7)
                taken.append(now())
                time.sleep(0.45)
        gave_up.append(now())

    side_by_side(produce, consume, consume)
    return taken, gave_up


@gives([1, 3, 6, 10, 15, 21, 28, 36, 45])
def each_wait_of_threading_times_out(now):
    lock, reentrant, condition = threading.Lock(), threading.RLock(), threading.Condition()
    lock.acquire()

    def hold():
        with reentrant:
            sleep(50)

    [holder] = started(hold)

    def on_condition(timeout):
        with condition:
            return condition.wait_for(bool, timeout)

    times = []
    waits = [
        threading.Event().wait,
        threading.Semaphore(0).acquire,
        lock.acquire,
        reentrant.acquire,
        on_condition,
        holder.join,
        threading.Barrier(2).wait,
        queue.SimpleQueue().get,
        queue.Queue().get,
    ]
    for timeout, call in enumerate(waits, 1):
        with suppress(queue.Empty, threading.BrokenBarrierError):
            assert not call(timeout=timeout)
        times.append(now())
    holder.join()
    return times


@gives([5, 10, 15])
def threads_take_turns_at_a_lock(now):
    lock, times = threading.Lock(), []

    def work():
        with lock:
            sleep(5)
            times.append(now())

    side_by_side(work, work, work)
    return times


@gives([0.1, 30.1, 33.1, 365 * 86_400 + 33.1])
def asyncio_times_out(now):
    async def main():
        times = []
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                await asyncio.sleep(3600)
        times.append(now())
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 30)
        times.append(now())
        async with asyncio.TaskGroup() as group:
            for delay in (1, 3, 2):
                group.create_task(asyncio.sleep(delay))
        times.append(now())
        await asyncio.sleep(365 * 86_400)
        return [*times, now()]

    return asyncio.run(main())


@gives([("thread", 1), ("task", 2), ("thread", 3), ("timeout", 8), ("end", 23)])
def tasks_and_their_threads_overlap(now):
    log = []

    async def noting(name, awaitable):
        await awaitable
        log.append((name, now()))

    async def main():
        await asyncio.gather(
            noting("thread", asyncio.to_thread(sleep, 3)),
            noting("task", asyncio.sleep(2)),
            noting("thread", asyncio.to_thread(sleep, 1)),
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(sleep, 20), 5)
        log.append(("timeout", now()))

    asyncio.run(main())  # which waits for its threads
    return [*log, ("end", now())]


class _Overloaded(BaseHTTPRequestHandler):
    """Turns two requests away, and answers the third."""

    def do_GET(self):
        self.server.requests += 1
        body = b'{"object": "list", "data": []}'
        self.send_response(200 if self.server.requests % 3 == 0 else 429)
        self.send_header("Retry-After", "2")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def overloaded_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Overloaded) as server:
        server.requests = 0
        [thread] = started(lambda: server.serve_forever(0.1))
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()


def call_openai(url, now):
    """Its replies come first, though a timer is pending all along."""
    openai = pytest.importorskip("openai")
    options = {"base_url": url, "api_key": "dummy", "max_retries": 2}

    async def main():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with asyncio.timeout(600), openai.AsyncOpenAI(**options, http_client=http) as client:
            await client.models.list()

    watchdog = threading.Timer(600, int)
    watchdog.start()
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(**options, http_client=http) as client:
        client.models.list()
    times = [now()]
    asyncio.run(main())
    watchdog.cancel()
    return [*times, now()]


@gives([4, 8])
def openai_retries(now):
    with overloaded_server() as url:
        return call_openai(url, now)


@gives([0.25, 0.25])
def names_imported_earlier_follow(now):
    start = monotonic()
    sleep(0.25)
    return [monotonic() - start, now()]
