"""`parse_duration`."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopcard import parse_duration, time_limit


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("3", 3),
        ("0", 0),
        ("-0", 0),
        ("0s", 0),
        (" 1.5 S\n", 1.5),
        (".5s", 0.5),
        ("5.s", 5),
        ("1e3ms", 1),
        ("1_000 ms", 1),
        ("700ms", 0.7),
        ("1.1h", 3960),
        ("5ns", 5e-9),
        ("5us", 5e-6),
        ("5\N{MICRO SIGN}s", 5e-6),
        ("5\N{GREEK SMALL LETTER MU}s", 5e-6),
        ("1m 30s", 90),
        ("1h30m0.5s", 5400.5),
        ("2d", 172_800),
        ("1 day 2 hours 3 minutes 4 seconds", 93_784),
        ("30\N{NO-BREAK SPACE}sec", 30),
    ],
)
def test_text_as_people_type_it_gives_the_very_number_that_they_meant(text, seconds):
    assert repr(parse_duration(text)) == repr(float(seconds))


@pytest.mark.parametrize(
    "text",
    [
        *("", " ", "s", "soon", "1m 30", "3 parsecs", "1 month", "3s!", "1,5s", "1:30", "1 2s"),
        *("-3", "-3s", "1m -3s", "inf", "nan", "1e999", "1e999s", "1e308d", "1e9999999999s"),
        *("1__0s", "1_s", "1.2.3s"),
    ],
)
def test_anything_else_is_an_error_that_shows_the_text_and_an_example(text):
    with pytest.raises(ValueError, match="such as") as caught:
        parse_duration(text)
    assert repr(text) in str(caught.value)


@pytest.mark.parametrize("value", [None, True, b"3"])
def test_what_is_neither_text_nor_a_duration_is_a_type_error(value):
    with pytest.raises(TypeError, match="text"):
        parse_duration(value)


@pytest.mark.parametrize("value", [90, 90.0, timedelta(minutes=1.5)])
def test_a_duration_is_passed_through(value):
    assert parse_duration(value) == 90


@pytest.mark.parametrize("value", [-1, float("inf"), float("nan"), timedelta(-1)])
def test_a_number_is_held_to_the_same_range_as_text(value):
    with pytest.raises(ValueError, match="expected a duration"):
        parse_duration(value)


@given(st.integers(0, 999), st.integers(0, 99_999))
def test_parts_add_up_with_no_rounding_error(minutes, millis):
    assert parse_duration(f"{minutes}m {millis}ms") == (minutes * 60_000 + millis) / 1000


@pytest.mark.parametrize("part", ["1", " ", "1_", "1s ", "s"])
def test_a_long_text_is_refused_without_a_hang(part):
    with pytest.raises(ValueError, match="such as"):
        parse_duration("1" + part * 50_000 + "!")


def test_text_in_place_of_a_duration_points_to_it():
    with pytest.raises(TypeError, match=r"not str \('5m'\): parse_duration\(\) reads text"):
        time_limit("5m")
