import pickle

import pytest
import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from stopcard import DeadlineBudget
from stopcard.integrations._web.headers import read_timeout
from stopcard.integrations.requests import Session
from stopcard.testing import sweep
from tests.integrations.http_clients import moment, no_proxies, serve, server, stopped  # noqa: F401
from tests.integrations.slow_server import authority

# ruff: noqa: F811


def test_mounted_adapter_is_stopped_although_it_was_in_use_before(server):
    adapter = HTTPAdapter()
    with requests.Session() as plain, Session() as session:
        plain.mount("http://", adapter)
        plain.get(server.url + "/ok")
        session.mount(server.url, adapter)
        with stopped(server.wait_for_stalls):
            session.get(server.url + "/stall")
        server.wait_for_hang_ups()
    assert server.accepted == 1


def test_users_connection_class_still_makes_the_connections(server):
    opened = []

    class Connection(urllib3.connection.HTTPConnection):
        def _new_conn(self):
            opened.append(self.port)
            return super()._new_conn()

    class Pool(urllib3.HTTPConnectionPool):
        ConnectionCls = Connection

    with Session() as session:
        session.adapters["http://"].poolmanager.pool_classes_by_scheme = {"http": Pool}
        with stopped(server.wait_for_stalls, "deadline"):
            session.get(server.url + "/stall")
    assert opened == [server.port]


@pytest.mark.parametrize("base", [HTTPAdapter, BaseAdapter])
@pytest.mark.parametrize("holder", ["instance", "class"])
def test_adapter_that_delegates_is_stopped(server, base, holder):
    class Delegating(base):
        def send(self, request, **options):
            return self.inner.send(request, **options)

        def close(self):
            self.inner.close()

    adapter = Delegating()
    (adapter if holder == "instance" else Delegating).inner = HTTPAdapter()
    with Session() as session:
        session.mount("http://", adapter)
        with stopped(server.wait_for_stalls):
            session.get(server.url + "/body")
        server.wait_for_hang_ups()


def test_session_records_replays_and_is_stopped_under_vcrpy(server, tmp_path):
    vcr = pytest.importorskip("vcr")
    for _ in range(2):
        with vcr.use_cassette(tmp_path / "ok.yaml"), Session() as session, DeadlineBudget(3600):
            assert session.get(server.url + "/ok").text == "ok"
    assert len(server.requests) == 1
    with vcr.use_cassette(tmp_path / "slow.yaml"), Session() as session:
        with stopped(server.wait_for_stalls):
            session.get(server.url + "/body")


@pytest.mark.parametrize("by", ["deadline", "cancel"])
@pytest.mark.parametrize(("path", "tries"), [("/busy", 2), ("/busy?after=9999", 1)])
def test_stop_ends_a_retrys_backoff(server, path, tries, by):
    retry = urllib3.Retry(5, status_forcelist=[503], backoff_factor=9999)
    with Session(max_retries=retry) as session:
        with stopped(lambda: (server.wait_for_stalls(tries), moment()), by):
            session.get(server.url + path)
    assert len(server.requests) == tries


def test_stop_is_not_retried(server):
    with Session(max_retries=5) as session, stopped(server.wait_for_stalls):
        session.get(server.url + "/stall")
    assert server.accepted == 1


def test_each_retry_sends_the_time_then_left_and_runs_the_users_class(server, clock):
    class Counting(urllib3.Retry):
        def sleep(self, response=None):
            sleeps.append(response.status)
            clock.advance(30)

    sleeps = []
    with Session(max_retries=Counting(2), propagate=True) as session, DeadlineBudget(100):
        assert session.get(server.url + "/busy?after=30").status_code == 503
    assert [read_timeout(headers.items()) for _, headers in server.requests] == [100, 70, 40]
    assert sleeps == [503, 503]


def test_resent_request_carries_no_stale_time(server):
    with Session(propagate=True) as session:
        with DeadlineBudget(3600):
            response = session.get(server.url + "/ok")
        session.send(response.request)
    assert ["x-request-timeout" in headers for _, headers in server.requests] == [True, False]


def test_pickled_session_keeps_its_options_and_still_stops(server):
    with Session(propagate=True, max_retries=3) as original:
        original.get(server.url + "/ok")
        session = pickle.loads(pickle.dumps(original))
    with session, stopped(server.wait_for_stalls, "deadline"):
        session.get(server.url + "/stall")
    assert session.adapters["http://"].max_retries.total == 3
    assert "x-request-timeout" in server.requests[-1][1]


def test_response_can_be_pickled(server):
    with Session(propagate=True) as session, DeadlineBudget(3600):
        assert pickle.loads(pickle.dumps(session.get(server.url + "/ok"))).text == "ok"


def test_redirect_followed_by_hand_does_not_tell_another_origin(serve):
    first, other = serve(), serve()
    with Session(propagate=True) as session, DeadlineBudget(3600):
        response = session.get(f"{first.url}/redirect?to={other.url}/ok", allow_redirects=False)
        session.send(response.next)
    assert "x-request-timeout" in first.requests[0][1]
    assert "x-request-timeout" not in other.requests[0][1]


def test_stop_ends_a_read_of_the_raw_body(server):
    with Session() as session, session.get(server.url + "/eof", stream=True) as response:
        with stopped(moment):
            response.raw.read()
        with pytest.raises(urllib3.exceptions.ProtocolError, match="cut short"):
            response.raw.read()


def test_bad_arguments_get_the_librarys_errors():
    with pytest.raises(TypeError, match="pool_size"):
        Session(pool_size=2)
    with pytest.raises(ValueError, match="only send PreparedRequests"):
        Session().send(requests.Request("GET", "http://127.0.0.1"))


@pytest.mark.parametrize("way", ["plain", "tls", "tunnel"])
def test_stop_at_any_checkpoint_leaves_one_slot_and_no_socket(serve, way):
    server = serve(tls=way != "plain")
    proxies = {"all": serve().url} if way == "tunnel" else {}

    def fetch(token=None):
        return session.get(server.url + "/ok", verify=trusted, proxies=proxies).text

    with authority().cert_pem.tempfile() as trusted:
        session = Session(pool_maxsize=1, pool_block=True)
        for report in sweep(fetch):
            assert report.value in ("ok", None)
            assert fetch() == "ok"
            adapter = session.get_adapter(server.url)
            pools = (adapter.proxy_manager.get(proxies.get("all")) or adapter.poolmanager).pools
            for key in pools.keys():  # noqa: SIM118
                assert pools[key].pool.qsize() == 1
                pools[key].close()
            session.close()
            server.wait_for_hang_ups()
    assert report.ok
