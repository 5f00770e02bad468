"""Jobs for worker processes, in a module that is quick to import."""

import asyncio
import math
import os
import subprocess
import sys
import threading
import time

from stopcard import CancellationSource, Cancelled, current_token, sleep, sleep_async

SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]

state = None


def initialize(value):
    global state
    state = (value, repr(current_token()))


def get_state():
    return state


def remaining():
    return current_token().remaining


def spin(started):
    started.touch()
    token = current_token()
    while True:
        token.check()


def describe_stop(started):
    try:
        started.touch()
        sleep(math.inf)
    except Cancelled as stop:
        return str(stop.reason), stop.token.timed_out


def outlast_deadline(started, go):
    """What is left once the deadline that the job began with has passed."""
    first = current_token().remaining
    started.touch()
    while not go.exists():
        time.sleep(0.001)
    sleep(first + 0.005)
    return current_token().remaining


def requested_after_timeout():
    time.sleep(current_token().as_timeout())
    return current_token().requested


def foreign_stop():
    source = CancellationSource()
    source.cancel("the job's own")
    source.token.check()


def task_group(started):
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(sleep_async(math.inf))
            started.touch()

    asyncio.run(main())


def touch_and_outlast(path):
    path.touch()
    current_token().wait()


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.001)
    return "found"


def sleep_in_a_library(started, swallow=False):
    started.touch()
    try:
        time.sleep(1000)
    except Exception as error:
        if swallow:
            return "fallback"
        raise LookupError from error


def crash():
    os._exit(1)


def kill_self(number):
    os.kill(os.getpid(), number)


def hold_the_gil(started):
    """After starting a process of its own. It writes both pids."""
    helper = subprocess.Popen(SLEEPER, close_fds=False)
    started.with_suffix(".new").write_text(f"{os.getpid()} {helper.pid}")
    started.with_suffix(".new").rename(started)
    sum(range(10**15))


def leave_a_process_and_crash(started):
    started.write_text(str(subprocess.Popen(SLEEPER, close_fds=False).pid))
    os._exit(3)


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_two_parts():
    raise TwoPartError("one", "other")


def raise_with_a_lock():
    raise KeyError(threading.Lock())
