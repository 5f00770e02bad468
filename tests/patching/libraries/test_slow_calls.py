"""That these end is tested here. tests/benchmarks/lateness.py times each, by both kinds of stop."""

from itertools import cycle

import pytest

from tests.patching.libraries.slow_calls import SLOW_CALLS
from tests.patching.libraries.stops import stopped

# test_table.py has the deadline of each call that gets no answer.
STOPS = [
    (name, "cancel" if name.endswith("no answer") else by)
    for name, by in zip(SLOW_CALLS, cycle(["deadline", "cancel"]))
]


@pytest.mark.parametrize(("name", "by"), STOPS)
def test_stop_ends_the_call(name, by, ports):
    with SLOW_CALLS[name](ports) as (call, until_stuck), stopped(until_stuck, by):
        call()
