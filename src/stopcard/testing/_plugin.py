"""The pytest plugin, which installing stopcard registers."""

from collections.abc import Iterator

import pytest

from ._clock import ManualClock


@pytest.fixture
def manual_clock() -> Iterator[ManualClock]:
    """A `ManualClock` that is the default clock for the length of the test."""
    with ManualClock().install() as clock:
        yield clock
