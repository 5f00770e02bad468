"""Produces each row of the table in docs/libraries.md, and compares it with the page."""

import re
import threading
from pathlib import Path

import pytest

from stopcard import DeadlineExceeded, guard
from tests.patching.libraries.servers import ModelServer
from tests.patching.libraries.stops import stopped
from tests.patching.libraries.uses import USES, eventually, langchain_streams

PAGE = Path(__file__).parents[3] / "docs" / "libraries.md"
TABLE = re.search(r"^\| library \|.*?\n\n", PAGE.read_text(), re.DOTALL | re.MULTILINE)[0]
LINES = [line.strip("| ").split(" | ") for line in TABLE.strip().splitlines()[2:]]
ROWS = {name: cells for names, _, *cells in LINES for name in names.split(", ")}


def test_table_has_a_row_for_each_library_and_no_other():
    assert ROWS.keys() == USES.keys()


def fate_of_the_connection(use, before):
    try:
        return "kept" if use.connection() == before else "replaced"
    except Exception:
        return "broken"


@pytest.mark.parametrize("name", USES)
def test_row_is_what_happens_at_a_deadline(name, use):
    server, connection = ROWS[name]
    before, sent, handled = use.connection(), use.sent(), []
    with stopped(use.wait_for_hangs, "deadline"):
        try:
            use.hang()
        except Exception as error:
            handled.append(error)
            raise
    assert handled

    if server == "no":
        assert not eventually(lambda: not use.hanging(), patience=0.1)
    else:
        assert server in ("yes", "hang-up")
        assert eventually(lambda: not use.hanging())
    assert use.sent() == sent + 1

    assert fate_of_the_connection(use, before) == connection
    if connection == "broken":
        with pytest.raises(Exception, match="timed out"):
            use.time_out()
        assert fate_of_the_connection(use, before) == "broken"


def test_idle_limit_ends_a_langchain_stream_that_goes_quiet_after_its_first_word(clock):
    def pass_time():
        while not over.wait(0.01):
            clock.advance(3600)

    with ModelServer() as server, langchain_streams(server.url) as stream:
        words, over = guard(stream("/first"), idle=3600), threading.Event()
        assert next(words) == "x"
        (passer := threading.Thread(target=pass_time)).start()
        try:
            with pytest.raises(DeadlineExceeded, match="idle"):
                next(words)
        finally:
            over.set()
            passer.join()
        server.wait_for_hang_ups()
