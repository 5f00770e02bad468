"""Streams for the pipes of a `Popen`, whose reads and writes stop and lose no byte.

`io` drops half a line, or half a write, if an error passes through it. So during one of its calls
a stop is put off, and the pipe seems to end or to take everything. Afterwards what was read is put
back, what was not sent is kept for the next write or flush, and the stop is raised.
"""

import codecs
import io
import os
import select
import sys
import time
from collections import deque
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

from ..._tokens.system import Countdown
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function
from .._stoppable import stoppable
from .readiness import is_ready, wait_in_slices, wait_until_ready

if sys.platform == "win32":
    import _winapi
    import msvcrt

_put_off: ContextVar[list[Cancelled] | None] = ContextVar("stopcard.put_off", default=None)


def stoppable_stream(stream: Any) -> Any:
    """Close the unused `stream`, and return a stoppable one with the same layers and settings."""
    binary, raw = getattr(stream, "buffer", stream), _raw(stream)
    if type(raw) is not io.FileIO or (raw.writable() and sys.platform == "win32"):
        return stream  # Windows cannot tell whether a write would block
    buffered, unbuffered, text = _WRITERS if raw.writable() else _READERS
    with stream:
        if binary is raw:
            new = unbuffered(os.dup(raw.fileno()), raw.mode)
        else:
            buffer_size = binary.__sizeof__() - type(binary).__basicsize__
            new = buffered(_Pipe(os.dup(raw.fileno()), raw.mode), buffer_size)
        if binary is stream:
            return new
        settings = "encoding", "errors", "line_buffering", "write_through"
        return text(new, **{name: getattr(stream, name) for name in settings})


def read_ahead(stream: Any) -> bool:
    """Have `stream` hold the rest of its pipe, for `take_unread` too. Return whether it does."""
    if not isinstance(raw := _raw(stream), _Pipe) or raw.closed:
        return False
    raw.has_unread = True
    return raw.read_ahead()


def take_unread(stream: Any) -> bytes:
    """Take what `stream` holds if a read of it was stopped, for a reader of its descriptor."""
    if not getattr(_raw(stream), "has_unread", False) or stream.closed:
        return b""
    undo = _put_off.set([Cancelled()])  # so that the pipe ends here
    try:
        decoded = stream.take_decoded() if isinstance(stream, _TextReader) else b""
        return decoded + bytes(getattr(stream, "buffer", stream).read())
    finally:
        _put_off.reset(undo)


def close_unsent(stream: Any) -> None:
    """Close a child's input without the flush, which could block."""
    if isinstance(raw := _raw(stream), _Pipe):
        raw.kept.clear()
    raw.close()


def _raw(stream: Any) -> Any:
    binary = getattr(stream, "buffer", stream)
    return getattr(binary, "raw", binary)


class _Pipe(io.FileIO):
    def __init__(self, descriptor: int, mode: str) -> None:
        super().__init__(descriptor, mode)
        self.kept = bytearray()  # what a stopped call has put back, or has not sent
        self.has_unread = False  # that `communicate` would miss, through no fault of its caller

    def read(self, size: int | None = -1, /) -> Any:
        if size is None or size < 0:
            return self.readall()
        if self.kept and self.readable():
            data = bytes(self.kept[:size])
            del self.kept[:size]
            return data
        return super().read(size) if size == 0 or self._wait(writing=False) else b""

    def readinto(self, buffer: Any, /) -> int | None:
        view = memoryview(buffer).cast("B")
        if (data := self.read(len(view))) is None:
            return None
        view[: len(data)] = data
        return len(data)

    def readall(self) -> Any:
        has_ended = self.read_ahead()
        data, self.kept = bytes(self.kept), bytearray()
        return data if data or has_ended else None

    def read_ahead(self) -> bool:
        """Keep all that comes. Return False if that is not all, as the pipe is non-blocking."""
        chunk: bytes | None = b""
        while self._wait(writing=False) and (chunk := super().read(65536)):
            self.kept += chunk
        return chunk is not None

    def write(self, data: Any, /) -> Any:
        if not self.kept and not self._calls(writing=True):
            return super().write(data)
        view = memoryview(data).cast("B")
        if self.send_kept() and self._wait(writing=True):
            return super().write(view[: select.PIPE_BUF])  # for which a ready pipe has room
        self.kept += view
        return len(view)

    def send_kept(self) -> bool:
        """Return whether all of it has gone."""
        try:
            while self.kept and self._wait(writing=True):
                del self.kept[: os.write(self.fileno(), self.kept[: select.PIPE_BUF])]
        except BrokenPipeError:  # its writer has had an error for it already
            self.kept.clear()
        return not self.kept

    def put_back(self, result: Any, buffer: Any = b"") -> None:
        """Undo a read that gave `result`: bytes, lines, or a count of the bytes in `buffer`."""
        if isinstance(result, int):
            result = memoryview(buffer).cast("B")[:result]
        self.kept[:0] = b"".join(result) if isinstance(result, list) else result

    def _calls(self, *, writing: bool) -> Calls | None:
        """The `Calls` of a read or a write that may block, or None."""
        if (calls := stoppable()) is None or self.writable() is not writing:
            return None
        return calls if sys.platform == "win32" or os.get_blocking(self.fileno()) else None

    def _wait(self, *, writing: bool) -> bool:
        """Until the pipe is ready. Return False on a stop that is put off, and raise any other."""
        if stops := _put_off.get():
            return False
        if (calls := self._calls(writing=writing)) is None:
            return True
        try:
            calls.check()
            if sys.platform == "win32":
                wait_in_slices(calls, self._peek, None)
            elif not is_ready(self.fileno(), writing=writing):
                wait_until_ready(calls, self.fileno(), None, writing=writing)
        except Cancelled as stop:
            self.has_unread = True
            if stops is None:
                raise
            stops.append(stop)
        return not stops

    if sys.platform == "win32":

        def _peek(self, timeout: float) -> bool:
            """Windows cannot wait for a pipe. The first looks are close, for the sake of speed."""
            handle, pause = msvcrt.get_osfhandle(self.fileno()), 0.00001
            for left in Countdown(timeout).slices(timeout):
                with suppress(OSError):  # the pipe has ended, as the read will find
                    if not _winapi.PeekNamedPipe(handle)[0]:
                        Context().run(time.sleep, min(pause := 2 * pause, left))
                        continue
                return True
            return False


def _whole(method: Function) -> Any:
    """`method`, with a stop put off until it has returned."""

    def call(stream: Any, /, *args: Any) -> Any:
        if _put_off.get() is not None:
            return method(stream, *args)
        stops: list[Cancelled] = []
        undo = _put_off.set(stops)
        try:
            result = method(stream, *args)
        finally:
            _put_off.reset(undo)
        if not stops:
            return result
        if stream.readable():
            _raw(stream).put_back(result, *args)
        raise stops.pop()

    return call


class _Reader(io.BufferedReader):
    read = _whole(io.BufferedReader.read)
    readinto = _whole(io.BufferedReader.readinto)
    readinto1 = _whole(io.BufferedReader.readinto1)
    readline = _whole(io.BufferedReader.readline)
    readlines = _whole(io.BufferedReader.readlines)


class _UnbufferedReader(_Pipe):
    readline = _whole(_Pipe.readline)
    readlines = _whole(_Pipe.readlines)


class _Writing(io.IOBase):
    def __del__(self) -> None:
        with suppress(AttributeError, ValueError):  # the stream has been detached
            _raw(self).kept.clear()  # or a child that never reads would block the collector
        super().__del__()


class _Writer(_Writing, io.BufferedWriter):
    write = _whole(io.BufferedWriter.write)

    @_whole
    def flush(self) -> None:
        super().flush()
        _raw(self).send_kept()


class _UnbufferedWriter(_Writing, _Pipe):
    @_whole
    def write(self, data: Any, /) -> Any:
        sent = super().write(data)
        view = memoryview(data).cast("B")
        while sent is not None and sent < len(view) and os.get_blocking(self.fileno()):
            sent += super().write(view[sent:])
        return sent

    def flush(self) -> None:
        super().flush()
        self.send_kept()


class _TextWriter(_Writing, io.TextIOWrapper):
    pass


class _TextReader(io.TextIOWrapper):
    """Decodes by itself: at a seeming end, `io` would fail on half a character."""

    def __init__(self, buffer: Any, **settings: Any) -> None:
        super().__init__(buffer, **settings)
        self._lines: deque[str] = deque()  # decoded lines, and parts of lines
        self._newline: str | None = None
        self._decoder: Any = None  # made at the first read, so after any `reconfigure`

    def read(self, size: int | None = -1, /) -> str:
        if size is not None and size >= 0:
            return self._gather(size, until=())
        rest = self._decode(self.buffer.read(), final=True)
        return self._take_lines() + rest

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        lines, endings = self._lines, self._newline or ("\n", "\r")
        if size < 0 and lines and lines[0].endswith(endings) and not self.closed:
            return lines.popleft()
        return self._gather(size, until=endings)

    def readlines(self, hint: int | None = -1, /) -> list[str]:  # type: ignore[override]
        lines, room = [], hint if hint is not None and hint > 0 else sys.maxsize
        try:
            for line in self:
                lines.append(line)
                if (room := room - len(line)) < 0:
                    break
        except Cancelled:
            self._lines.extendleft(reversed(lines))
            raise
        return lines

    def reconfigure(self, **settings: Any) -> None:
        if self._decoder and settings.keys() & {"encoding", "errors", "newline"}:
            raise io.UnsupportedOperation("the encoding or newline cannot change after a read")
        super().reconfigure(**settings)
        self._newline = settings.get("newline", self._newline)

    @property
    def newlines(self) -> Any:  # type: ignore[override]
        return None if self._newline else getattr(self._decoder, "newlines", None)

    def take_decoded(self) -> bytes:
        """What has left the buffer and has not been read, as bytes again."""
        if self._decoder is None:
            return b""
        undecoded, state = self._decoder.getstate()
        self._decoder.setstate((b"", state))
        text = self._take_lines() + self._decode(b"", final=True)  # it holds back a last "\r"
        encoded = text.encode(self.encoding, self.errors or "strict") if text else b""
        return encoded + bytes(undecoded)

    def _take_lines(self) -> str:
        lines, self._lines = self._lines, deque()
        return "".join(lines)

    def _gather(self, size: int, *, until: str | tuple[str, ...]) -> str:
        """Read `size` characters, or any number if it is negative, up to an ending in `until`."""
        self._checkClosed()
        parts: list[str] = []
        try:
            while size and (self._lines or self._decode_more()):
                part = self._lines.popleft()
                if 0 < size < len(part):
                    self._lines.appendleft(part[size:])
                    part = part[:size]
                parts.append(part)
                size -= len(part)
                if part.endswith(until):
                    break
        except Cancelled:
            self._lines.extendleft(reversed(parts))
            raise
        return "".join(parts)

    def _decode_more(self) -> bool:
        """Add to the lines, and return False at the end of the pipe."""
        read_some = getattr(self.buffer, "read1", self.buffer.read)
        while not (text := self._decode(data := read_some(8192), final=not data)):
            if not data:
                return False
        encoded = io.BytesIO(text.encode("utf-8", "surrogatepass"))  # `StringIO` would alter "\n"
        self._lines += io.TextIOWrapper(encoded, "utf-8", "surrogatepass", self._newline)
        return True

    def _decode(self, data: Any, *, final: bool) -> str:
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(self.encoding)(self.errors or "strict")
            if self._newline not in ("\n", "\r"):  # it never splits "\r\n"
                translate = self._newline is None
                self._decoder = io.IncrementalNewlineDecoder(self._decoder, translate)
        return str(self._decoder.decode(data, final))


_READERS: tuple[Any, ...] = _Reader, _UnbufferedReader, _TextReader
_WRITERS: tuple[Any, ...] = _Writer, _UnbufferedWriter, _TextWriter
