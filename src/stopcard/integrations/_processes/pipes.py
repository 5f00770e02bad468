"""`Popen.communicate` in steps: it cannot be woken, and drops input when resumed."""

import errno
import os
import selectors
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from subprocess import Popen
from typing import IO, Any

from stopcard import SystemClock

from ..._tokens.system import Bell

_SLICE = 0.01  # the longest wait between two looks at the token and the child


class Pipes(ABC):
    """Sends a child its input, and keeps its output."""

    def __init__(self) -> None:
        self._streams: list[IO[Any]] = []
        self._chunks: dict[object, list[bytes]] = {}
        self._unsent = memoryview(b"")

    def attach(self, process: Popen[Any], input: Any) -> None:
        self._streams = [each for each in (process.stdin, process.stdout, process.stderr) if each]
        for stream in (process.stdout, process.stderr):
            if stream is not None:
                self._chunks[stream] = []
                self._start(stream)
        if process.stdin is not None:
            if input:
                self._unsent = memoryview(_encoded(input, process.stdin)).cast("B")
            self._start(process.stdin)

    @abstractmethod
    def _start(self, stream: IO[Any]) -> None:
        """Have `_move` called for `stream` until it returns False, and then close it."""

    @abstractmethod
    def _wait(self, seconds: float) -> bool:
        """Let data move for at most `seconds`. Return whether something happened."""

    @property
    def busy(self) -> bool:
        return not all(stream.closed for stream in self._streams)

    def pump(self, seconds: float) -> Iterator[None]:
        """Move data for `seconds`, and yield at least once in each slice."""
        end, pause = _now() + seconds, 0.0
        while True:
            moved = self._wait(max(0, min(pause, end - _now())))
            # An exit tends to come right after the start, a signal or the end of the output.
            pause = 0 if moved else min(pause + 0.001, _SLICE)
            yield
            if _now() >= end:
                return

    def _move(self, stream: IO[Any]) -> bool:
        """Read or write once. Return whether there is more to come."""
        if stream in self._chunks:
            self._chunks[stream].append(chunk := os.read(stream.fileno(), 65536))
            return bool(chunk)
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(stream.fileno(), self._unsent) :]
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for it
                raise
            return False
        return bool(self._unsent)

    def received(self, stream: IO[Any] | None) -> bytes:
        return b"".join(self._chunks.get(stream, ()))

    def result(self, stream: IO[Any] | None) -> str | bytes | None:
        if stream is None:
            return None
        if codec := _codec(stream):
            return self.received(stream).decode(*codec).replace("\r\n", "\n").replace("\r", "\n")
        return self.received(stream)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


class PolledPipes(Pipes):
    def __init__(self) -> None:
        super().__init__()
        self._selector = selectors.PollSelector()

    def _start(self, stream: IO[Any]) -> None:
        if stream in self._chunks:
            self._selector.register(stream, selectors.EVENT_READ, stream)
        else:
            os.set_blocking(stream.fileno(), False)
            self._selector.register(stream, selectors.EVENT_WRITE, stream)

    def _wait(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if not self._move(key.data):
                self._selector.unregister(key.data)
                key.data.close()
        return bool(ready)

    def close(self) -> None:
        self._selector.close()
        super().close()


class ThreadedPipes(Pipes):
    """For Windows, which cannot poll a pipe, nor close one while a thread is blocked in it."""

    def __init__(self) -> None:
        super().__init__()
        self._bell = Bell()
        self._handed_over: list[IO[Any]] = []
        self._errors: list[Exception] = []
        self._closed = False

    def _start(self, stream: IO[Any]) -> None:
        threading.Thread(
            target=self._serve, args=[stream], name="stopcard-pipe", daemon=True
        ).start()
        self._handed_over.append(stream)

    def _serve(self, stream: IO[Any]) -> None:
        with stream:
            try:
                while not self._closed and self._move(stream):
                    pass
            except Exception as error:
                self._errors.append(error)
        self._bell.ring()

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._errors)

    def _wait(self, seconds: float) -> bool:
        if self._errors:
            raise self._errors.pop()
        return self._bell.wait(int(seconds * 1e9))

    def close(self) -> None:
        self._closed = True
        for stream in self._streams:
            if stream not in self._handed_over:
                stream.close()


def _now() -> float:
    return SystemClock().now_ns() / 1e9


def _encoded(input: Any, stdin: IO[Any]) -> Any:
    codec = _codec(stdin)
    if isinstance(input, str) != bool(codec):
        wanted = "str in text mode" if codec else "bytes, unless text=True"
        raise TypeError(f"input must be {wanted}, not {type(input).__name__}")
    return input.replace("\n", os.linesep).encode(*codec) if codec else input


def _codec(stream: Any) -> tuple[str, str] | None:
    return (stream.encoding, stream.errors) if hasattr(stream, "encoding") else None
