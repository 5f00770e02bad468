import pytest

from tests.patching.sql.orms import Postgres, Sqlite
from tests.postgres import own_server


@pytest.fixture(autouse=True)
def every_test_is_patched(patched):
    pass


@pytest.fixture
def server():
    with own_server() as server:
        yield server


@pytest.fixture
def database(setup, request):
    """The one for the driver that ends the name in the parameter `setup`."""
    driver = setup.rpartition("-")[2]
    if "sqlite" in driver:
        return Sqlite(request.getfixturevalue("tmp_path") / "db")
    return Postgres(request.getfixturevalue("server"), driver)


@pytest.fixture
def short_grace(monkeypatch):
    """For a frozen server, which would cost each test a second."""
    for path in ("_libraries._sql.GRACE", "_cleanup.CLEANUP_SECONDS"):
        monkeypatch.setattr(f"stopcard.patching.{path}", 0.05)
