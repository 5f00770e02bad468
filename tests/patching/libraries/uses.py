"""Each library as its users call it, against a server on loopback, behind one face.

None of this code knows of stopcard. The tests, the manual's table and the benchmarks all use it.
"""

import os
import smtplib
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import pytest
import requests

from tests import postgres
from tests.integrations.slow_server import (
    PATIENCE,
    SlowServer,
    authority,
    client_context,
    numbered,
)
from tests.patching.libraries import database_servers
from tests.patching.sql import orms
from tests.systems import WINE

POOL = 2
_BACKEND = "SELECT pg_backend_pid()"


@dataclass
class Use:
    hang: Callable[[], object]
    """A call that the server does not answer."""
    hanging: Callable[[], int]
    """How many of those the server is at work on."""
    connection: Callable[[], object]
    """Makes a quick call, and returns what tells its connection from any other."""
    ask: Callable[[int], str] | None = None
    """A call whose answer is `numbered(number)`."""
    slots: int | None = POOL
    """How many calls its pool lets run at once."""

    def wait_for_hangs(self, count=1):
        assert eventually(lambda: self.hanging() >= count)


def eventually(condition, patience=PATIENCE):
    end = time.monotonic() + patience
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.002)
    return met


class Ports(ExitStack):
    """Starts each database's server when it is first asked for."""

    def __init__(self):
        super().__init__()
        self._ports = database_servers.lent_ports()

    def of(self, name):
        if name not in self._ports:
            self._ports[name] = self.enter_context(database_servers.SERVERS[name]())
        return self._ports[name]


@contextmanager
def loopback_only():
    """An environment with no proxy, and no credentials or settings for an SDK to find."""
    prefixes = ("AWS_", "OPENAI_", "ANTHROPIC_", "OTEL_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(prefixes)
    }
    aws = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with mock.patch.dict(os.environ, kept | aws, AWS_EC2_METADATA_DISABLED="true", clear=True):
        yield


# Each HTTP library gives `get(path)`, which returns the whole body from the server at `url`.


@contextmanager
def _urllib(url):
    context = client_context()

    def get(path):
        with urllib.request.urlopen(url + path, context=context) as response:
            return response.read().decode()

    yield get


@contextmanager
def _requests(url):
    with requests.Session() as session, authority().cert_pem.tempfile() as trusted:
        session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=POOL, pool_block=True))
        yield lambda path: session.get(url + path, verify=trusted).text


def httpx_client(name, **options):
    httpx = pytest.importorskip(name)
    limits = httpx.Limits(max_connections=POOL)
    return httpx.Client(verify=client_context(), limits=limits, timeout=None, **options)


@contextmanager
def _httpx(name, url):
    with httpx_client(name) as client:
        yield lambda path: client.get(url + path).text


@contextmanager
def s3_client(url, **options):
    boto3 = pytest.importorskip("boto3")
    config = pytest.importorskip("botocore.config").Config(
        s3={"addressing_style": "path"}, retries={"max_attempts": 100}, **options
    )
    with loopback_only(), authority().cert_pem.tempfile() as trusted:
        session = boto3.Session("dummy", "dummy", region_name="us-east-1")
        session._session.register_component("data_loader", _aws_models())
        with closing(session.client("s3", endpoint_url=url, verify=trusted, config=config)) as s3:
            yield s3


@cache
def _aws_models():
    """Each session would read them again, which takes longer than a test does."""
    return pytest.importorskip("botocore.loaders").create_loader()


@contextmanager
def _boto3(url):
    def get(path):
        bucket, _, key = path[1:].partition("/")
        return s3.get_object(Bucket=bucket, Key=key or "key")["Body"].read().decode()

    with s3_client(url, max_pool_connections=POOL) as s3:
        yield get


def sdk_client(name, url, http_client):
    kind = getattr(pytest.importorskip(name), {"openai": "OpenAI", "anthropic": "Anthropic"}[name])
    return kind(base_url=url, api_key="dummy", http_client=http_client, timeout=600)


def chat(sdk, **options):
    endpoint = sdk.messages if hasattr(sdk, "messages") else sdk.chat.completions
    messages = [{"role": "user", "content": "hello"}]
    return endpoint.create(model="dummy", max_tokens=1, messages=messages, **options)


@contextmanager
def _sdk(name, url):
    def get(path):
        sdk = base.with_options(base_url=url + path)
        return list(chat(sdk, stream=True)) if path.startswith("/answer") else chat(sdk)

    with sdk_client(name, url, httpx_client("httpx2")) as base:
        yield get


HTTP = {
    "urllib": _urllib,
    "requests": _requests,
    "httpx": partial(_httpx, "httpx"),
    "httpx2": partial(_httpx, "httpx2"),
    "boto3": _boto3,
    "openai": partial(_sdk, "openai"),
    "anthropic": partial(_sdk, "anthropic"),
}


@contextmanager
def _over_http(name, ports):
    def connection():
        get("/numbered/n=0")
        return server.accepted

    with loopback_only(), SlowServer() as server, HTTP[name](server.url) as get:
        yield Use(
            hang=partial(get, "/stall"),
            hanging=lambda: server.stalled,
            connection=connection,
            ask=lambda number: get(f"/numbered/n={number}"),
            slots=None if name in ("urllib", "boto3") else POOL,
        )


def redis_address(ports):
    # Wine lacks the options that go with it.
    return {"host": "127.0.0.1", "port": ports.of("redis"), "socket_keepalive": not WINE}


@contextmanager
def _redis(ports):
    redis = pytest.importorskip("redis")
    address = redis_address(ports)
    pool = redis.BlockingConnectionPool(
        POOL, timeout=None, decode_responses=True, socket_timeout=None, **address
    )
    with redis.Redis.from_pool(pool) as client, redis.Redis(**address) as watcher:

        def ask(number):
            if number % 2:
                return client.echo(numbered(number))
            return client.pipeline().echo("first").echo(numbered(number)).execute()[1]

        yield Use(
            hang=lambda: client.blpop(["empty"]),
            hanging=lambda: watcher.info("clients")["blocked_clients"],
            connection=client.client_id,
            ask=ask,
        )


@contextmanager
def _pymongo(ports):
    pymongo = pytest.importorskip("pymongo")
    connect = partial(pymongo.MongoClient, "127.0.0.1", ports.of("mongodb"), directConnection=True)
    with connect(maxPoolSize=POOL) as client, connect() as watcher:
        things = client.test.things
        things.replace_one({}, {}, upsert=True)
        slow = {"$where": "sleep(600000) || true"}
        running = {"command.filter": {"$exists": True}, "ns": "test.things", "active": True}
        yield Use(
            hang=lambda: things.find_one(slow),
            hanging=lambda: len(watcher.admin.command({"currentOp": 1, **running})["inprog"]),
            connection=lambda: client.admin.command("hello")["connectionId"],
            ask=lambda number: things.find_one({}, {"x": {"$literal": numbered(number)}})["x"],
        )


def mysql_connection(ports, **options):
    pymysql = pytest.importorskip("pymysql")
    return pymysql.connect(host="127.0.0.1", port=ports.of("mysql"), user="root", **options)


def first_value(connection, statement, *values):
    with connection.cursor() as cursor:
        cursor.execute(statement, values or None)
        return (cursor.fetchone() or [None])[0]


LOCK_A_ROW = "SELECT * FROM test.locked FOR UPDATE"


@contextmanager
def mysql_with_a_locked_row(ports):
    """Gives a function that counts the statements which wait for it."""
    waiting = "SELECT count(*) FROM performance_schema.processlist WHERE info = %s"
    with mysql_connection(ports) as holder:
        first_value(holder, "CREATE DATABASE IF NOT EXISTS test")
        first_value(holder, "CREATE TABLE IF NOT EXISTS test.locked AS SELECT 1 AS x")
        first_value(holder, LOCK_A_ROW)
        yield (count := partial(first_value, holder, waiting, LOCK_A_ROW))
        holder.rollback()
        assert eventually(lambda: not count())


@contextmanager
def _pymysql(ports):
    with mysql_with_a_locked_row(ports) as hanging, mysql_connection(ports) as connection:
        run = partial(first_value, connection)
        yield Use(partial(run, LOCK_A_ROW), hanging, partial(run, "SELECT connection_id()"))


def mysql_engine(ports):
    pytest.importorskip("pymysql")
    return pytest.importorskip("sqlalchemy").create_engine(
        f"mysql+pymysql://root@127.0.0.1:{ports.of('mysql')}", pool_size=POOL, max_overflow=0
    )


def _use_engine(engine, slow, hanging, which_connection):
    def run(statement, *values):
        with engine.begin() as connection:
            return connection.exec_driver_sql(statement, values).scalar()

    return Use(
        hang=partial(run, slow),
        hanging=hanging,
        connection=partial(run, which_connection),
        ask=lambda number: run("SELECT %s", numbered(number)),
    )


@contextmanager
def _sqlalchemy(ports):
    engine = mysql_engine(ports)
    with mysql_with_a_locked_row(ports) as hanging:
        yield _use_engine(engine, LOCK_A_ROW, hanging, "SELECT connection_id()")
    engine.dispose()


@contextmanager
def _engine_on_postgres(driver, ports):
    pytest.importorskip(driver)
    with postgres.own_server() as server:
        engine = pytest.importorskip("sqlalchemy").create_engine(
            f"postgresql+{driver}://", connect_args=server.options, pool_size=POOL, max_overflow=0
        )
        yield _use_engine(engine, postgres.SLEEP, server.sleeping, _BACKEND)
        engine.dispose()


@contextmanager
def _django(driver, ports):
    with postgres.own_server() as server:
        with closing(orms.Django(orms.Postgres(server, driver))) as django:
            run = partial(first_value, django.wrapper)
            yield Use(partial(run, postgres.SLEEP), server.sleeping, partial(run, _BACKEND))


@contextmanager
def _psycopg(ports):
    with postgres.own_server() as server:
        with pytest.importorskip("psycopg").connect(**server.options, autocommit=True) as db:
            yield Use(
                hang=partial(db.execute, postgres.SLEEP),
                hanging=server.sleeping,
                connection=lambda: db.execute(_BACKEND).fetchone(),
            )


@contextmanager
def _engine_on_sqlite(ports):
    steps = [0]

    def step():
        steps[0] += 1

    def hang():
        with engine.connect() as connection:
            connection.connection.create_function("step", 0, step)
            connection.exec_driver_sql(f"SELECT {orms.Sqlite.slow}")

    def hanging():
        before = steps[0]
        time.sleep(0.01)
        return int(steps[0] > before)

    def connection():
        with engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT 1").scalar() == 1
            return connection.connection.dbapi_connection

    engine = pytest.importorskip("sqlalchemy").create_engine("sqlite://")
    yield Use(hang, hanging, connection)
    engine.dispose()


class _SmtpServer(SlowServer):
    """It never acknowledges a message."""

    def _serve(self, sock):
        sock.sendall(b"220 hello\r\n")
        with sock.makefile("rb") as lines:
            for line in lines:
                if line.upper().startswith(b"DATA"):
                    sock.sendall(b"354 go on\r\n")
                    return self._stall(sock)
                sock.sendall(b"250 ok\r\n")


@contextmanager
def _smtplib(ports):
    with _SmtpServer() as server:
        with closing(smtplib.SMTP("127.0.0.1", server.port, "localhost")) as smtp:
            yield Use(
                hang=lambda: smtp.sendmail("a@localhost", "b@localhost", "hello"),
                hanging=lambda: server.stalled,
                connection=lambda: smtp.noop() and server.accepted,
            )


@contextmanager
def _paramiko(ports):
    paramiko = pytest.importorskip("paramiko")
    key, commands = paramiko.ECDSAKey.generate(), []

    class Silent(paramiko.ServerInterface):
        """It takes any command, and runs none."""

        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL

        def check_channel_request(self, kind, chanid):
            return paramiko.OPEN_SUCCEEDED

        def check_channel_exec_request(self, channel, command):
            if command == b"slow":
                commands.append(channel)
            return True

    class SshServer(SlowServer):
        def _serve(self, sock):
            with paramiko.Transport(sock) as transport:
                transport.add_server_key(key)
                transport.start_server(threading.Event(), Silent())
                transport.join()

    def hang():
        ssh.exec_command("slow")[1].read()

    with SshServer() as server, paramiko.SSHClient() as ssh:
        ssh.get_host_keys().add(f"[127.0.0.1]:{server.port}", key.get_name(), key)
        ssh.connect(
            "127.0.0.1", server.port, "dummy", "dummy", allow_agent=False, look_for_keys=False
        )
        yield Use(
            hang=hang,
            hanging=lambda: sum(not channel.closed for channel in commands),
            connection=lambda: ssh.exec_command("quick") and server.accepted,
        )


USES = {
    **{name: partial(_over_http, name) for name in HTTP},
    "redis": _redis,
    "pymongo": _pymongo,
    "PyMySQL": _pymysql,
    "SQLAlchemy with PyMySQL": _sqlalchemy,
    "psycopg": _psycopg,
    "SQLAlchemy with psycopg": partial(_engine_on_postgres, "psycopg"),
    "SQLAlchemy with psycopg2": partial(_engine_on_postgres, "psycopg2"),
    "SQLAlchemy with sqlite3": _engine_on_sqlite,
    "Django with psycopg": partial(_django, "psycopg"),
    "Django with psycopg2": partial(_django, "psycopg2"),
    "paramiko": _paramiko,
    "smtplib": _smtplib,
}
"""By the name in the manual's table. Each takes a `Ports`, and is a context manager for a `Use`."""
