"""Jobs for worker processes, in a module that is quick to import."""

import asyncio
import math
import os
import time

from stopcard import CancellationSource, Cancelled, current_token, sleep, sleep_async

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


def crash():
    os._exit(1)
