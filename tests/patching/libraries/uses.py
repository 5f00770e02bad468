"""Each library as its users call it, against a server on loopback, behind one face.

But for one `guard`, none of this code knows of stopcard. The tests, the manual's table and the
benchmarks all use it.
"""

import asyncio
import http.client
import os
import smtplib
import subprocess
import sys
import threading
import time
import urllib.request
import xmlrpc.client
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import requests
import urllib3

from stopcard import guard
from tests import postgres
from tests.integrations.slow_server import (
    PATIENCE,
    SlowServer,
    authority,
    client_context,
    numbered,
)
from tests.patching.libraries import database_servers
from tests.patching.libraries.servers import (
    GrpcServer,
    MemcachedServer,
    ModelServer,
    S3Server,
    XmlRpcServer,
)
from tests.patching.sql import orms
from tests.systems import WINE

POOL = 2
OWN_TIMEOUT = 0.05
_BACKEND = "SELECT pg_backend_pid()"


@dataclass
class Use:
    hang: Callable[[], object]
    """A call that the server does not answer."""
    hanging: Callable[[], int]
    """How many of those the server is at work on."""
    sent: Callable[[], int]
    """A count that each of those adds to as it reaches the server."""
    connection: Callable[[], object]
    """Makes a quick call, and returns what tells its connection from any other, if it has one."""
    ask: Callable[[int], str] | None = None
    """A call whose answer is `numbered(number)`."""
    slots: int | None = POOL
    """How many calls its pool lets run at once."""
    time_out: Callable[[], object] | None = None
    """Connects again, and hangs until the library's own timeout."""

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
    prefixes = ("AWS_", "OPENAI_", "ANTHROPIC_", "OTEL_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_")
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
def _kept_connection(url):
    def get(path, timeout=None):
        if timeout is not None:
            kept.close()
            kept.timeout = timeout
        kept.request("GET", path)
        with kept.getresponse() as response:
            return response.read().decode()

    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as kept:
        yield get


@contextmanager
def _retried(decorate, url):
    with _requests(url) as get:
        yield decorate()(get)


def _tenacity():
    tenacity = pytest.importorskip("tenacity")
    return tenacity.retry(wait=tenacity.wait_fixed(0.01))


def _backoff():
    backoff = pytest.importorskip("backoff")
    return backoff.on_exception(backoff.constant, Exception, interval=0.01, jitter=None)


@contextmanager
def urllib3_on_pyopenssl(url, timeout=None):
    pytest.importorskip("OpenSSL")
    from urllib3.contrib import pyopenssl

    with ExitStack() as stack:
        pyopenssl.inject_into_urllib3()
        stack.callback(pyopenssl.extract_from_urllib3)
        trusted = stack.enter_context(authority().cert_pem.tempfile())
        pools = urllib3.PoolManager(ca_certs=trusted, maxsize=POOL, block=True, timeout=timeout)
        stack.enter_context(pools)
        yield lambda path: pools.request("GET", url + path).data.decode()


@contextmanager
def _over_http(client, ports, *, tls=False, slots=POOL):
    def connection():
        get("/numbered/n=0")
        return server.accepted

    with loopback_only(), SlowServer(tls) as server, client(server.url) as get:
        yield Use(
            hang=partial(get, "/stall"),
            hanging=lambda: server.stalled,
            sent=lambda: len(server.requests),
            connection=connection,
            ask=lambda number: get(f"/numbered/n={number}"),
            slots=slots,
            time_out=partial(get, "/stall", OWN_TIMEOUT) if client is _kept_connection else None,
        )


def _use_server(server, hang, quick, **rest):
    """For a `SlowServer` of any protocol."""

    def connection():
        quick()
        return server.accepted

    return Use(hang, lambda: server.stalled, lambda: len(server.requests), connection, **rest)


@contextmanager
def _xmlrpc(ports):
    with XmlRpcServer() as server, xmlrpc.client.ServerProxy(server.url) as proxy:
        yield _use_server(server, proxy.stall, partial(proxy.numbered, 0))


@contextmanager
def _pymemcache(ports):
    pooled = pytest.importorskip("pymemcache").PooledClient

    def ask(number):
        return cache.get(str(number)).decode()

    # Its pool fails in place of waiting, so it has a slot for each thread of a soak.
    with MemcachedServer() as server, closing(pooled(server.address, max_pool_size=6)) as cache:
        yield _use_server(server, partial(cache.get, "stall"), partial(ask, 0), ask=ask, slots=None)


@contextmanager
def _s3_transfer(direction, ports):
    def move(key):
        if direction == "download":
            s3.download_file("bucket", key, str(file))
        else:
            s3.upload_file(str(file), "bucket", key)

    with S3Server() as server, s3_client(server.url) as s3, TemporaryDirectory() as folder:
        (file := Path(folder, "file")).write_bytes(bytes(server.SIZE))
        use = _use_server(server, partial(move, "stall"), partial(move, "key"))
        yield replace(use, sent=lambda: len(server.steps) - server.steps.count("head"))


@contextmanager
def _grpc(kind, ports):
    with GrpcServer() as server:
        call = partial(server.call, kind)
        yield Use(
            hang=partial(call, "stall"),
            hanging=lambda: server.stalled,
            sent=lambda: len(server.requests),
            connection=partial(call, "peer"),
            ask=call,
            slots=None,
        )


@contextmanager
def _pydantic_ai(ports):
    def run(prompt):
        model.client.base_url = f"{server.url}/{prompt}"
        return agent.run_sync(prompt, model=model).output

    agent = pytest.importorskip("pydantic_ai").Agent()
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    with loopback_only(), ModelServer() as server, asyncio.Runner() as runner:
        loop = runner.get_loop()  # and so the current one, which `run_sync` takes
        model = OpenAIChatModel("dummy", provider=OpenAIProvider(server.url, "dummy"))
        try:
            yield _use_server(server, partial(run, "stall"), partial(run, "chat"))
        finally:
            loop.run_until_complete(model.client.close())


@contextmanager
def langchain_streams(url):
    """Gives a function for the stream of a chain whose model is at a path."""
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    from langchain_core.output_parsers import StrOutputParser

    def stream(path):
        model = chat(model="dummy", api_key="dummy", base_url=url + path, **clients)
        return (model | StrOutputParser()).stream("hello")

    openai = pytest.importorskip("openai")
    with loopback_only(), openai.DefaultHttpxClient() as client:
        clients = {"http_client": client, "http_async_client": openai.DefaultAsyncHttpxClient()}
        yield stream


@contextmanager
def _langchain(ports):
    def read(path):
        return list(guard(stream(path), idle=7200))

    with ModelServer() as server, langchain_streams(server.url) as stream:
        yield _use_server(server, partial(read, "/first"), partial(read, "/chat"))


_ECHO = "import sys\nfor line in sys.stdin: line == 'stall\\n' or print(line, end='', flush=True)"


@contextmanager
def _childs_lines(ports):
    stalls = []

    def ask(line):
        print(line, file=child.stdin, flush=True)
        if line == "stall":
            stalls.append(line)
        for answer in child.stdout:
            assert answer == line + "\n"
            return child.pid

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _ECHO], text=True, **pipes) as child:
        yield Use(partial(ask, "stall"), stalls.__len__, stalls.__len__, partial(ask, "hello"))


def redis_address(ports):
    # Wine lacks the options that go with it.
    return {"host": "127.0.0.1", "port": ports.of("redis"), "socket_keepalive": not WINE}


@contextmanager
def _redis(ports):
    redis = pytest.importorskip("redis")
    address, commands = redis_address(ports), Counter()

    class Counting(redis.Connection):
        """The server counts a blocked command only when it ends."""

        def send_command(self, name, *args, **options):
            commands[name] += 1
            super().send_command(name, *args, **options)

    pool = redis.BlockingConnectionPool(
        POOL, None, Counting, decode_responses=True, socket_timeout=None, **address
    )
    with redis.Redis.from_pool(pool) as client, redis.Redis(**address) as watcher:

        def ask(number):
            if number % 2:
                return client.echo(numbered(number))
            return client.pipeline().echo("first").echo(numbered(number)).execute()[1]

        yield Use(
            hang=lambda: client.blpop(["empty"]),
            hanging=lambda: watcher.info("clients")["blocked_clients"],
            sent=lambda: commands["BLPOP"],
            connection=client.client_id,
            ask=ask,
        )


@contextmanager
def _redis_pubsub(ports):
    redis, _ = pytest.importorskip("redis"), pytest.importorskip("hiredis")
    address, confirmed = redis_address(ports), threading.Event()

    def next_message():
        while (message := listener.get_message(timeout=600)) is None:
            pass
        return message

    def hang():
        confirmed.clear()
        listener.subscribe("quiet")
        next_message()  # the confirmation, during whose read a stop would break the connection
        confirmed.set()
        while True:
            next_message()

    def connection():
        listener.ping()
        while next_message()["type"] != "pong":
            pass
        return listener.connection._sock.getsockname()

    with redis.Redis(**address) as client, client.pubsub() as listener:
        listener.subscribe("another")
        next_message()
        yield Use(
            hang=hang,
            hanging=lambda: confirmed.is_set() and client.pubsub_numsub("quiet")[0][1],
            sent=lambda: client.info("commandstats")["cmdstat_subscribe"]["calls"],
            connection=connection,
        )


@contextmanager
def _pymongo(ports):
    pymongo = pytest.importorskip("pymongo")
    commands = Counter()

    class Counting(pymongo.monitoring.CommandListener):
        def started(self, event):
            commands[event.command_name] += 1

        succeeded = failed = lambda self, event: None

    connect = partial(pymongo.MongoClient, "127.0.0.1", ports.of("mongodb"), directConnection=True)
    with connect(maxPoolSize=POOL, event_listeners=[Counting()]) as client, connect() as watcher:
        things = client.test.things
        things.replace_one({}, {}, upsert=True)
        slow = {"$where": "sleep(600000) || true"}
        running = {"command.filter": {"$exists": True}, "ns": "test.things", "active": True}
        yield Use(
            hang=lambda: things.find_one(slow),
            hanging=lambda: len(watcher.admin.command({"currentOp": 1, **running})["inprog"]),
            sent=lambda: commands["find"],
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


def _mysql_lock_waits(ports):
    with mysql_connection(ports) as watcher, watcher.cursor() as cursor:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_waits'")
        return int(cursor.fetchone()[1])


@contextmanager
def _pymysql(ports):
    def time_out():
        connection.connect()
        connection._read_timeout = OWN_TIMEOUT  # as `read_timeout=`, but not for the handshake
        run(LOCK_A_ROW)

    with mysql_with_a_locked_row(ports) as hanging, mysql_connection(ports) as connection:
        run = partial(first_value, connection)
        yield Use(
            hang=partial(run, LOCK_A_ROW),
            hanging=hanging,
            sent=partial(_mysql_lock_waits, ports),
            connection=partial(run, "SELECT connection_id()"),
            time_out=time_out,
        )


def mysql_engine(ports):
    pytest.importorskip("pymysql")
    return pytest.importorskip("sqlalchemy").create_engine(
        f"mysql+pymysql://root@127.0.0.1:{ports.of('mysql')}", pool_size=POOL, max_overflow=0
    )


def _use_engine(engine, slow, hanging, sent, which_connection):
    def run(statement, *values):
        with engine.begin() as connection:
            return connection.exec_driver_sql(statement, values).scalar()

    return Use(
        hang=partial(run, slow),
        hanging=hanging,
        sent=sent,
        connection=partial(run, which_connection),
        ask=lambda number: run("SELECT %s", numbered(number)),
    )


@contextmanager
def _sqlalchemy(ports):
    engine = mysql_engine(ports)
    with mysql_with_a_locked_row(ports) as hanging:
        sent = partial(_mysql_lock_waits, ports)
        yield _use_engine(engine, LOCK_A_ROW, hanging, sent, "SELECT connection_id()")
    engine.dispose()


_COUNT_AND_SLEEP = "SELECT nextval('sent'), pg_sleep(3600)"


def _sleeps_sent(server):
    """A sequence does the counting, since no rollback takes its steps back."""
    server.monitor.execute("CREATE SEQUENCE sent")
    return partial(first_value, server.monitor, "SELECT last_value + is_called::int FROM sent")


@contextmanager
def _engine_on_postgres(driver, ports):
    pytest.importorskip(driver)
    sqlalchemy = pytest.importorskip("sqlalchemy", "2" if driver == "psycopg" else None)
    with postgres.own_server() as server:
        engine = sqlalchemy.create_engine(
            f"postgresql+{driver}://", connect_args=server.options, pool_size=POOL, max_overflow=0
        )
        yield _use_engine(engine, _COUNT_AND_SLEEP, server.sleeping, _sleeps_sent(server), _BACKEND)
        engine.dispose()


@contextmanager
def _django(driver, ports):
    with postgres.own_server() as server:
        with closing(orms.Django(orms.Postgres(server, driver))) as django:
            run = partial(first_value, django.wrapper)
            hang, connection = partial(run, _COUNT_AND_SLEEP), partial(run, _BACKEND)
            yield Use(hang, server.sleeping, _sleeps_sent(server), connection)


@contextmanager
def _psycopg(ports):
    with postgres.own_server() as server:
        with pytest.importorskip("psycopg").connect(**server.options, autocommit=True) as db:
            yield Use(
                hang=partial(db.execute, _COUNT_AND_SLEEP),
                hanging=server.sleeping,
                sent=_sleeps_sent(server),
                connection=lambda: db.execute(_BACKEND).fetchone(),
            )


@contextmanager
def _engine_on_sqlite(ports):
    steps, statements = [0], []

    def step():
        steps[0] += 1

    def hang():
        with engine.connect() as connection:
            connection.connection.create_function("step", 0, step)
            connection.connection.set_trace_callback(statements.append)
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
    yield Use(hang, hanging, lambda: sum("step" in each for each in statements), connection)
    engine.dispose()


class _SmtpServer(SlowServer):
    """It never acknowledges a message."""

    def _serve(self, sock):
        sock.sendall(b"220 hello\r\n")
        with sock.makefile("rb") as lines:
            for line in lines:
                if line.upper().startswith(b"DATA"):
                    self.requests.append(line)
                    sock.sendall(b"354 go on\r\n")
                    return self._stall(sock)
                sock.sendall(b"250 ok\r\n")


@contextmanager
def _smtplib(ports):
    def send():
        smtp.sendmail("a@localhost", "b@localhost", "hello")

    def time_out():
        smtp.close()
        smtp.connect("127.0.0.1", server.port)
        smtp.sock.settimeout(OWN_TIMEOUT)  # as `timeout=`, but not for the greeting
        send()

    with _SmtpServer() as server:
        with closing(smtplib.SMTP("127.0.0.1", server.port, "localhost")) as smtp:
            yield _use_server(server, send, smtp.noop, time_out=time_out)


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
            sent=commands.__len__,
            connection=lambda: ssh.exec_command("quick") and server.accepted,
        )


USES = {
    **{
        name: partial(_over_http, client, slots=None if name in ("urllib", "boto3") else POOL)
        for name, client in HTTP.items()
    },
    "http.client": partial(_over_http, _kept_connection, slots=None),
    "urllib3 on pyOpenSSL": partial(_over_http, urllib3_on_pyopenssl, tls=True),
    "tenacity": partial(_over_http, partial(_retried, _tenacity)),
    "backoff": partial(_over_http, partial(_retried, _backoff)),
    "xmlrpc": _xmlrpc,
    "boto3 download": partial(_s3_transfer, "download"),
    "boto3 upload": partial(_s3_transfer, "upload"),
    "gRPC unary": partial(_grpc, "unary_unary"),
    "gRPC streaming": partial(_grpc, "stream_stream"),
    "pydantic-ai": _pydantic_ai,
    "LangChain": _langchain,
    "subprocess": _childs_lines,
    "pymemcache": _pymemcache,
    "redis": _redis,
    "redis with hiredis": _redis_pubsub,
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
