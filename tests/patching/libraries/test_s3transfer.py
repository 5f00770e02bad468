"""boto3's transfers end with their threads, and leave no half of a file or of an upload."""

import gc
import io
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from stopcard import DeadlineExceeded, time_limit
from tests.patching.libraries.servers import S3Server
from tests.patching.libraries.stops import each_stop, stopped
from tests.patching.libraries.uses import eventually, s3_client

transfer = pytest.importorskip("boto3.s3.transfer")

each_mode = pytest.mark.parametrize("use_threads", [True, False], ids=["threads", "no threads"])
IN_PARTS = {"multipart_threshold": 100, "multipart_chunksize": 100, "max_concurrency": 2}


def pool_threads():
    return {each for each in threading.enumerate() if each.name.startswith("ThreadPool")}


@contextmanager
def stalling(*steps):
    before = pool_threads()
    with S3Server(steps) as server, s3_client(server.url) as s3:
        yield server, s3
        assert eventually(lambda: not server.stalled)
        if "abort" in steps:  # cleanup is cut short, so the idle threads end with their pools
            eventually(lambda: gc.collect() >= 0 and pool_threads() <= before)
        assert pool_threads() <= before


@each_stop
@each_mode
@pytest.mark.parametrize(("step", "parts"), [("head", {}), ("get", {}), ("get", IN_PARTS)])
def test_stopped_download_leaves_the_old_file_and_no_other(tmp_path, step, parts, use_threads, by):
    config = transfer.TransferConfig(use_threads=use_threads, **parts)
    (file := tmp_path / "file").write_text("old")
    with stalling(step) as (server, s3), stopped(server.wait_for_stalls, by):
        s3.download_file("bucket", "stall", str(file), Config=config)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")


@each_stop
@each_mode
@pytest.mark.parametrize("step", ["put", "create", "part", "complete"])
def test_stopped_upload_is_aborted_once_it_has_an_id(step, use_threads, by):
    config = transfer.TransferConfig(use_threads=use_threads, **{} if step == "put" else IN_PARTS)
    with stalling(step) as (server, s3), stopped(server.wait_for_stalls, by):
        s3.upload_fileobj(io.BytesIO(bytes(1000)), "bucket", "stall", Config=config)
    after = [each for each in server.steps[server.steps.index(step) :] if each != step]
    assert after == (["abort"] if step in ("part", "complete") else [])


@each_mode
def test_upload_of_an_endless_stream_ends(use_threads):
    config = transfer.TransferConfig(use_threads=use_threads, **IN_PARTS)
    with stalling("part") as (server, s3), stopped(server.wait_for_stalls):
        s3.upload_fileobj(SimpleNamespace(read=bytes), "bucket", "stall", Config=config)


def test_threads_end_although_the_server_ignores_the_abort_too():
    config = transfer.TransferConfig(**IN_PARTS)
    with stalling("part", "abort") as (server, s3), stopped(server.wait_for_stalls):
        s3.upload_fileobj(io.BytesIO(bytes(1000)), "bucket", "stall", Config=config)
    assert server.steps.count("abort") == 1


@each_stop
@pytest.mark.parametrize("waiting", ["for one", "at the end"])
def test_stop_ends_every_transfer_of_a_manager_in_a_with_statement(waiting, by):
    with stalling("get") as (server, s3), stopped(lambda: server.wait_for_stalls(3), by):
        with transfer.TransferManager(s3) as manager:
            futures = [manager.download("bucket", "stall", io.BytesIO()) for _ in range(3)]
            if waiting == "for one":
                futures[0].result()


def test_stop_spares_a_kept_managers_transfer_that_nobody_waits_for():
    with stalling("get") as (server, s3):
        manager = transfer.TransferManager(s3)
        with stopped(lambda: server.wait_for_stalls(2)):
            background = manager.download("bucket", "stall", io.BytesIO())
            manager.download("bucket", "stall", io.BytesIO()).result()
        assert eventually(lambda: server.stalled == 1)
        assert not background.done()
        with stopped(lambda: None):
            background.result()
        manager.shutdown()


@each_mode
def test_transfer_in_a_finally_clause_goes_through(use_threads, clock, monkeypatch):
    monkeypatch.setattr("stopcard.patching._cleanup.CLEANUP_SECONDS", 100)  # for a busy machine
    config, file = transfer.TransferConfig(use_threads=use_threads, **IN_PARTS), io.BytesIO()
    with stalling() as (_, s3), pytest.raises(DeadlineExceeded), time_limit(5):
        try:
            clock.advance(5)
        finally:
            s3.download_fileobj("bucket", "key", file, Config=config)
    assert file.getvalue() == bytes(S3Server.SIZE)
