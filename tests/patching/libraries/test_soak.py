"""Small forms of the soaks in tests/benchmarks/soaks.py."""

import pytest

from tests.patching.libraries.soak import SOAKED, soak


@pytest.mark.parametrize("name", SOAKED)
def test_random_stops_mix_up_no_answer_and_lose_nothing(name, ports):
    counts = soak(name, ports, stops=50, by="both")
    assert counts.pop("stops") >= 50
    assert counts.keys() == {"answers"}, counts
