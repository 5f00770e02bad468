import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopcard import DeadlineBudget, shield
from stopcard.integrations import deadline_headers
from stopcard.integrations._web.headers import GRAMMARS, HEADER, read_timeout, write_timeout

SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
names = st.sampled_from(sorted(GRAMMARS))
values = st.text() | st.text("0123456789HMSmun,-+._ \t\n\N{ARABIC-INDIC DIGIT ONE}", max_size=12)
headers = st.lists(st.tuples(names | st.text(), values))


@pytest.mark.parametrize(
    ("name", "value", "seconds"),
    [
        ("X-Request-Timeout", "250m", 0.25),
        ("X-REQUEST-TIMEOUT", "2M", 120),
        ("x-request-timeout", " \t3S ", 3),
        ("x-request-timeout", "5S, junk,2S,", 2),
        ("grpc-timeout", "00000001H", 3600),
        ("Connect-Timeout-Ms", "9999999999", 9999999.999),
        ("x-envoy-expected-rq-timeout-ms", "1500", 1.5),
    ],
)
def test_a_valid_header_gives_its_seconds(name, value, seconds):
    assert read_timeout([(name, value)]) == seconds


@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize("unit", ["", "S"])
@pytest.mark.parametrize(
    "number",
    ["", "0", "-1", "+1", "1.5", "1e3", "1_0", "nan", "1\n", "1 1", "\xb2", "\u0661", "9" * 5000],
    ids=lambda number: ascii(number[:5]),
)
def test_a_malformed_value_is_ignored(name, number, unit):
    assert read_timeout([(name, number + unit)]) == math.inf


@pytest.mark.parametrize(
    "header",
    [
        (HEADER, "5"),
        (HEADER, "5s"),
        (HEADER, "5ms"),
        (HEADER, "100000000n"),
        ("connect-timeout-ms", "5m"),
        ("timeout", "5S"),
    ],
)
def test_each_header_keeps_to_its_own_grammar(header):
    assert read_timeout([header]) == math.inf


@given(st.integers(1, 99_999_999), st.sampled_from(sorted(SECONDS)))
def test_every_value_of_the_grammar_is_read(count, unit):
    assert read_timeout([(HEADER, f"{count}{unit}")]) == pytest.approx(count * SECONDS[unit])


@given(headers, headers)
def test_any_headers_give_a_positive_limit_and_more_never_lengthen_it(some, more):
    assert 0 < read_timeout(some + more) == min(read_timeout(some), read_timeout(more))


@given(names, st.lists(values))
def test_joining_repeated_headers_changes_nothing(name, repeated):
    apart = read_timeout((name, value) for value in repeated)
    assert read_timeout([(name.upper(), ", ".join(repeated))]) == apart


@given(st.floats(1e-9, 1e4) | st.floats(min_value=1e-9))
def test_writing_then_reading_never_gains_time_and_loses_little(seconds):
    written = write_timeout(seconds)
    assert re.fullmatch(r"[1-9][0-9]{0,7}[HMSmun]", written)
    read = read_timeout([(HEADER, written)])
    assert min(seconds, 99_999_999 * 3600) * (1 - 1e-5) - 1e-9 <= read <= seconds


@pytest.mark.parametrize("seconds", [1e-12, 0, -1, -math.inf])
def test_no_time_left_is_written_as_the_least_limit_since_zero_would_mean_none(seconds):
    assert write_timeout(seconds) == "1n"


def test_deadline_headers_give_the_time_left_now_or_nothing(clock):
    assert deadline_headers() == {}
    with DeadlineBudget(5):
        clock.advance(2)
        assert deadline_headers() == {"X-Request-Timeout": "3000000u"}
        with shield(None):
            assert deadline_headers() == {}
