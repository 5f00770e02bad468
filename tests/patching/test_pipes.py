"""Reads and writes on the pipes of a `Popen`."""

import array
import gc
import os
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

from stopcard import Cancelled, DeadlineExceeded, Interrupted, time_limit
from tests.patching.calls import LONG, after_a_request, stop
from tests.systems import WINDOWS, not_on_windows

pytestmark = pytest.mark.usefixtures("patched")

ECHO = [sys.executable, "-S", "-c"]
ECHO += ["import os\nwhile data := os.read(0, 65536): os.write(1, data)"]
ECHO = ECHO if WINDOWS else ["cat"]

needs_polled_writes = not_on_windows("way to tell whether a write to a pipe would block")
each_buffering = pytest.mark.parametrize("bufsize", [-1, 0])


@contextmanager
def echo(**options):
    """A child from before any block, and a function that makes it print bytes, or end for None."""
    with subprocess.Popen(ECHO, stdin=PIPE, stdout=PIPE, **options) as child:
        yield (
            child,
            lambda data: os.write(child.stdin.fileno(), data) if data else child.stdin.close(),
        )


def read_into(stream):
    buffer = bytearray(20)
    return bytes(buffer[: stream.readinto(buffer)])


@pytest.mark.parametrize(
    ("read", "bufsize", "expected"),
    [
        *((lambda pipe: pipe.readline(), size, b"halves\n") for size in (-1, 0)),
        *((next, size, b"halves\n") for size in (-1, 0)),
        *((lambda pipe: pipe.read(), size, b"halves\nend") for size in (-1, 0)),
        *((lambda pipe: pipe.readlines(), size, [b"halves\n", b"end"]) for size in (-1, 0)),
        (lambda pipe: pipe.read(8), -1, b"halves\ne"),
        (read_into, -1, b"halves\nend"),
    ],
)
def test_binary_read_goes_on_where_it_was_stopped(read, bufsize, expected):
    with echo(bufsize=bufsize) as (child, say):
        say(b"first\nha")
        assert child.stdout.readline() == b"first\n"
        stop(lambda: read(child.stdout))
        say(b"l")
        stop(lambda: read(child.stdout))
        say(b"ves\nend")
        say(None)
        assert read(child.stdout) == expected


@each_buffering
@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (next, "aé\n"),
        (lambda pipe: pipe.read(4), "aé\nb"),
        (lambda pipe: pipe.read(), "aé\nb"),
        (lambda pipe: pipe.readlines(), ["aé\n", "b"]),
    ],
)
def test_text_read_goes_on_inside_a_character_and_inside_a_line_ending(read, expected, bufsize):
    with echo(encoding="utf-8", bufsize=bufsize) as (child, say):
        say(b"first\na\xc3")
        assert child.stdout.readline() == "first\n"
        stop(lambda: read(child.stdout))
        say(b"\xa9\r")
        stop(lambda: read(child.stdout))
        say(b"\nb")
        say(None)
        assert read(child.stdout) == expected


def test_stopped_readlines_keeps_its_whole_lines():
    with echo(text=True) as (child, say):
        say(b"a\nb\nc")
        stop(child.stdout.readlines)
        say(None)
        assert list(child.stdout) == ["a\n", "b\n", "c"]


@pytest.mark.parametrize("timeout", [None, LONG])
def test_communicate_has_what_a_stopped_read_has_left(timeout):
    with echo(encoding="utf-8") as (child, say):
        say(b"a\nb\xc3")
        assert child.stdout.readline() == "a\n"
        stop(child.stdout.readline)
        say(b"\xa9")
        stop(child.stdout.read)
        assert child.communicate(timeout=timeout) == ("bé", None)


@pytest.mark.parametrize("timeout", [None, LONG])
def test_communicate_keeps_the_output_of_a_child_that_closes_it_and_lives_on(timeout):
    code = "import os, time; os.write(1, b'all'); os.close(1); time.sleep(1000)"
    with subprocess.Popen([sys.executable, "-Sc", code], stdout=PIPE) as child:
        assert child.stdout.peek() == b"all"
        stop(child.communicate)
        child.kill()
        assert child.communicate(timeout=timeout) == (b"all", None)


@not_on_windows("non-blocking pipes before 3.12")
def test_non_blocking_pipe_stays_so():
    with echo() as (child, _), time_limit(LONG):
        os.set_blocking(child.stdout.fileno(), False)
        assert (child.stdout.read(), child.stdout.readline()) == (None, b"")


def test_deadline_is_an_ordinary_error_of_the_read():
    with echo() as (child, _), pytest.raises(DeadlineExceeded), time_limit(0.1):
        with pytest.raises(Interrupted):
            child.stdout.readline()


def test_read_stops_although_the_child_never_pauses():
    with echo() as (child, say):
        say(b"a\nb\n")
        assert child.stdout.read1(1) == b"a"
        with pytest.raises(Cancelled), after_a_request():
            child.stdout.read(3)
        assert child.stdout.read(3) == b"\nb\n"


@needs_polled_writes
@each_buffering
@pytest.mark.parametrize("text", [False, True])
def test_stopped_write_is_never_torn_and_its_rest_goes_first(bufsize, text):
    first, data, last = ["<", "".join(map(str, range(100_000))), ">"]
    encode = str if text else str.encode
    options = {"stdin": PIPE, "bufsize": bufsize, "text": text}
    gate, opener = os.pipe()
    script = f"read go </dev/fd/{gate}; cksum"
    with subprocess.Popen(["sh", "-c", script], stdout=PIPE, pass_fds=[gate], **options) as child:
        child.stdin.write(encode(first))
        stop(lambda: child.stdin.write(encode(data)))
        stop(child.stdin.flush)
        os.write(opener, b"\n")
        child.stdin.write(encode(last))
        child.stdin.close()
        whole = subprocess.check_output("cksum", input=encode(first + data + last), text=text)
        assert child.stdout.read() == whole
    os.close(gate), os.close(opener)


@needs_polled_writes
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("options", [{}, {"text": True}, {"bufsize": 0}], ids=str)
def test_dropped_input_does_not_wait_to_send_the_rest_of_a_stopped_write(options):
    with echo(**options) as (child, _):
        data = "x" * 1_000_000
        stop(lambda: child.stdin.write(data if "text" in options else data.encode()))
        child.stdin = None
        gc.collect()
        assert 0 < len(child.stdout.read()) < len(data)


def test_all_of_a_memoryview_is_sent():
    data = memoryview(array.array("f", range(100_000)))
    check = "import sys; sys.exit(len(sys.stdin.buffer.read()) != 400_000)"
    with time_limit(LONG):
        subprocess.run([sys.executable, "-S", "-c", check], input=data, check=True)
