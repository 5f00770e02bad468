"""Runs a group with a thread for each call."""

from collections.abc import Callable
from threading import Thread

from ..._tokens.durations import SECOND
from ..._tokens.system import SIGNAL_SLICE
from ..._tokens.wait import Wait
from ..listeners import call_each
from .call import Call
from .policy import Group

at_thread_end: list[Callable[[], object]] = []
"""Each is called in a call's thread as that ends, to release what a library keeps for it."""


def run(group: Group) -> None:
    threads: list[Thread] = []
    try:
        while not group.is_over():
            for call in group.due_calls():
                threads.append(Thread(None, _run_call, f"stopcard: {call.name}", (group, call)))
                threads[-1].start()
            group.next_wait(Wait).block()
    except BaseException as error:  # Ctrl-C, or no more threads can be started
        group.stop(error)
        raise
    finally:
        for thread in threads:
            # Ctrl-C may have struck in `start`. If that thread does come up, it finds the stop.
            while thread.is_alive():
                thread.join(SIGNAL_SLICE / SECOND)  # so that a second Ctrl-C ends the wait


def _run_call(group: Group, call: Call) -> None:
    try:
        group.context.copy().run(group.run, call)
    finally:
        call_each(at_thread_end)
