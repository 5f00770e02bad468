"""`virtual_time` has one time: for dates, for stored clocks, and for libraries."""

import copy
import inspect
import os
import pickle
import sched
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import partial
from time import gmtime
from unittest import mock
from zoneinfo import ZoneInfo

import pytest

from stopcard import DeadlineBudget
from stopcard.testing import virtual_time
from tests.programs import run_program
from tests.systems import not_on_windows

START = datetime(2030, 3, 15, 12, 0, 0, 250_000, tzinfo=UTC)  # Europe's summer time is 16 days off
PAST = datetime(1999, 12, 31, 12, tzinfo=UTC)
DAY = 86_400


@pytest.fixture(params=[START, PAST], ids=["future", "past"])
def start(request):
    with virtual_time(start=request.param):
        yield request.param


@pytest.fixture
def in_berlin():
    try:
        with mock.patch.dict(os.environ, TZ="CET-1CEST,M3.5.0,M10.5.0/3"):
            time.tzset()
            yield
    finally:
        time.tzset()


def test_every_reading_of_the_date_follows_time_time(start):
    time.sleep(30 * DAY + 0.000_001)
    now = start + timedelta(days=30, microseconds=1)
    seconds, local = now.timestamp(), now.astimezone().replace(tzinfo=None)
    assert time.time() == pytest.approx(seconds, abs=5e-7)
    assert datetime.now(UTC) == datetime.now(tz=ZoneInfo("Asia/Tokyo")) == now
    assert (datetime.now(), datetime.today(), date.today()) == (local, local, local.date())
    assert time.localtime() == time.localtime(None) == time.localtime(seconds)
    assert gmtime() == gmtime(seconds) != gmtime(0)
    assert time.ctime() == time.asctime() == time.ctime(seconds)
    assert time.strftime("%Y-%m-%d %H:%M:%S") == local.isoformat(" ", "seconds")
    assert time.strftime("%Y", gmtime(0)) == "1970"


def test_utcnow_follows_and_warns_its_caller_as_the_real_one_does():
    def call():
        with warnings.catch_warnings(record=True, action="always") as seen:
            return datetime.utcnow(), [(str(each.message), each.filename) for each in seen]

    _, real_warnings = call()
    with virtual_time(start=START):
        assert call() == (START.replace(tzinfo=None), real_warnings)


def test_datetime_stays_the_same_class_and_a_subclass_gets_its_own(start):
    class Moment(datetime):
        pass

    assert type(datetime.now()) is type(start) is sys.modules["datetime"].datetime
    assert (type(Moment.now()), Moment.now(UTC)) == (Moment, start)
    assert pickle.loads(pickle.dumps(datetime.now(UTC))) == start
    with pytest.raises(TypeError):
        datetime.now("UTC")


def test_without_a_start_the_date_goes_on_from_the_real_one():
    before = datetime.now(UTC)
    with virtual_time():
        first = datetime.now(UTC)
        time.sleep(3600)
        assert DeadlineBudget.until(datetime.now(UTC) + timedelta(minutes=1)).remaining == 60
    assert before <= first <= datetime.now(UTC) + timedelta(seconds=1)


def test_start_must_be_an_aware_datetime():
    with pytest.raises(ValueError, match="start must be an aware datetime"):
        virtual_time(start=datetime(2030, 1, 1))
    for bad in ("2030-01-01", date(2030, 1, 1), 0):
        with pytest.raises(TypeError, match="start must be an aware datetime"):
            virtual_time(start=bad)


def test_the_date_is_real_in_other_threads_and_after_a_failure():
    def years():
        return {datetime.now().year, date.today().year, gmtime().tm_year, int(time.strftime("%Y"))}

    with ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        with suppress(KeyError), virtual_time(start=PAST):
            inside, outside = years(), older.submit(years).result()
            raise KeyError
    assert max(inside) <= 2000 < min(outside | years())


def test_clocks_that_were_stored_before_the_block_follow():
    @dataclass
    class Row:
        made: datetime = field(default_factory=datetime.now)

    scheduler, stored = sched.scheduler(), (partial(datetime.now, UTC), time.time, date.today)
    with virtual_time(start=START):
        scheduler.enter(DAY, 0, int)
        scheduler.run()
        now = START + timedelta(days=1)
        assert [each() for each in stored] == [now, now.timestamp(), now.astimezone().date()]
        assert Row().made.astimezone() == now


def test_first_use_finds_clocks_that_are_stored_or_hidden_by_a_mock():
    program = """
        import datetime, time
        from unittest import mock
        from stopcard.testing import virtual_time

        stored, start = [datetime.datetime.now], datetime.datetime(1999, 6, 1, tzinfo=datetime.UTC)
        with mock.patch("time.sleep") as sleep, virtual_time() as clock:
            time.sleep(5)
        print(sleep.call_count, clock.elapsed)
        with virtual_time(start=start):
            time.sleep(365 * 86_400)
            print(stored[0]().year)
        print(stored == [datetime.datetime.now], type(time.sleep) is type(len))
    """
    assert run_program(program).split() == ["1", "0.0", "2000", "True", "True"]


@pytest.mark.parametrize("clock", [time.time, time.sleep, datetime.now], ids=lambda f: f.__name__)
def test_a_clock_is_still_the_same_built_in_function_to_whoever_looks(clock):
    def looks():
        copies = pickle.loads(pickle.dumps(clock)), copy.deepcopy(clock)
        return repr(clock), hash(clock), inspect.isbuiltin(clock), clock.__name__, copies

    before = looks()
    with virtual_time():
        assert looks() == before
        assert type("Holder", (), {"clock": clock})().clock is clock


@not_on_windows("tzset")
def test_schedule_runs_at_the_local_hour_across_summer_time(in_berlin):
    scheduler, runs = pytest.importorskip("schedule").Scheduler(), []
    with virtual_time(start=START):
        scheduler.every().day.at("09:00").do(lambda: runs.append(datetime.now(UTC)))
        while len(runs) < 30:
            time.sleep(min(scheduler.idle_seconds, 3600))  # which it reckons in local time
            scheduler.run_pending()
    assert runs == mornings_in_berlin(START)


def test_apscheduler_runs_a_month_of_mornings(start):
    background = pytest.importorskip("apscheduler.schedulers.background")
    scheduler, runs = background.BackgroundScheduler(timezone="Europe/Berlin"), []
    scheduler.add_job(lambda: runs.append(datetime.now(UTC)), "cron", hour=9)
    scheduler.start()
    time.sleep(30 * DAY)
    scheduler.shutdown()
    assert runs == mornings_in_berlin(start)


def mornings_in_berlin(start):
    first = datetime(start.year, start.month, start.day, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    return [first + timedelta(days=day) for day in range(1, 31)]


def test_pybreaker_tries_again_after_exactly_its_timeout(start):
    pybreaker = pytest.importorskip("pybreaker")
    breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=30 * DAY)
    for pause, call in (30 * DAY - 0.001, partial(int, "x")), (0.001, int):
        with pytest.raises(pybreaker.CircuitBreakerError):
            breaker.call(call)
        time.sleep(pause)
    assert breaker.call(int) == 0


def test_backoff_gives_up_at_its_max_time(start):
    backoff, calls = pytest.importorskip("backoff"), []
    policy = backoff.on_predicate(backoff.expo, max_time=60, jitter=None, logger=None)
    policy(lambda: calls.append((datetime.now(UTC) - start).total_seconds()))()
    assert calls == [0, 1, 3, 7, 15, 31, 60]


def test_cache_that_was_made_earlier_expires_exactly():
    cache = pytest.importorskip("cachetools").TTLCache(10, ttl=30 * DAY)
    with virtual_time(start=PAST):
        cache["key"] = 1
        time.sleep(30 * DAY - 0.001)
        assert "key" in cache
        time.sleep(0.001)
        assert "key" not in cache


def test_jwt_expires_exactly(start):
    jwt, key = pytest.importorskip("jwt"), "k" * 32
    token = jwt.encode({"exp": datetime.now(UTC) + timedelta(days=30)}, key)
    time.sleep(30 * DAY - 1)
    assert jwt.decode(token, key, ["HS256"])
    time.sleep(1)
    with pytest.raises(jwt.ExpiredSignatureError):
        jwt.decode(token, key, ["HS256"])


def test_pydantic_takes_the_dates_and_its_default_factory_follows():
    pydantic = pytest.importorskip("pydantic")

    class Order(pydantic.BaseModel, strict=True):
        due: datetime
        made: datetime = pydantic.Field(default_factory=datetime.now)

    with virtual_time(start=START):
        order = Order(due=datetime.now(UTC))
    assert order.due == order.made.astimezone() == START


def test_pandas_takes_the_dates():
    pandas = pytest.importorskip("pandas")
    with virtual_time(start=START):
        assert pandas.Series([datetime.now(UTC)]).dt.year[0] == 2030
        assert pandas.Timestamp.now("UTC") == START


def test_sqlalchemy_stores_a_columns_default():
    sql = pytest.importorskip("sqlalchemy")
    table = sql.Table("t", sql.MetaData(), sql.Column("made", sql.DateTime, default=datetime.now))
    engine = sql.create_engine("sqlite://")
    with virtual_time(start=START), engine.begin() as db:
        table.create(db)
        db.execute(table.insert())
        made = db.scalar(table.select())
    engine.dispose()
    assert made.astimezone() == START


def test_djangos_now_follows(monkeypatch):
    timezone = pytest.importorskip("django.utils.timezone")
    monkeypatch.setattr(timezone, "settings", mock.Mock(USE_TZ=True))
    with virtual_time(start=START):
        assert timezone.now() == START
