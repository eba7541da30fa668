"""Commands' output: copied to the console and the node's log, and watched for signs of life."""

import contextlib
import fcntl
import logging
import logging.handlers
import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from launcher import log
from launcher.errors import ConfigError
from launcher.files import write_all

CHUNK = 1 << 20
TAIL_BYTES = 1 << 17
REMEMBERED_LINES = 10_000
# What differs between repeats of one message: its time of day, and Ray's counts.
STAMPS = re.compile(
    rb"\d{4}[-/]\d\d[-/]\d\d|(?<![\d:\[<])\d\d:\d\d:\d\d(?:[.,]\d+)?|(?<=^\[)\d\d:\d\d:\d\d"
    rb"|\[repeated \d+x across cluster\].*|autoscaler \+\w+"
)


class NodeLog:
    """The file that holds all that this node prints. Neither a full disk nor a closed console stops a job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.secret = b""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}; set run_dir to a writable folder") from None

    def copy(self, data: bytes, console: int | None) -> None:
        for target in filter(None, (self._file, console)):
            with contextlib.suppress(OSError):
                write_all(target, data)

    def write(self, text: str) -> None:
        self.copy(text.encode(errors="replace"), None)

    @contextlib.contextmanager
    def taking_messages(self) -> Iterator[None]:
        """Our own messages go through a queue, since a stalled disk or console must not stall heartbeats."""
        to_file = logging.StreamHandler(self)
        to_file.setFormatter(log.Formatter())
        messages: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        direct = [*log.logger.handlers, to_file]
        listener = logging.handlers.QueueListener(messages, *direct)
        log.logger.handlers = [logging.handlers.QueueHandler(messages)]
        logging.raiseExceptions = False
        listener.start()
        try:
            yield
        finally:
            listener.stop()
            log.logger.handlers = direct


class Stream:
    """One pipe from one command, pumped by a thread of its own."""

    def __init__(self, pipe: int, node_log: NodeLog, console: int | None) -> None:
        self.last_new_line = time.monotonic()
        self._tail: deque[tuple[float, bytes, int]] = deque()  # each chunk with the stream's length after it
        self._seen: dict[int, None] = {}
        self._unfinished = b""
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, CHUNK)
        self.pump = threading.Thread(target=self._pump, args=(pipe, node_log, console), daemon=True)
        self.pump.start()

    def tail(self) -> list[tuple[float, str]]:
        """The latest lines, each with its age in seconds."""
        now = time.monotonic()
        lines: list[tuple[float, str]] = []
        unfinished = b""
        for when, chunk, _ in [*self._tail.copy(), (now, b"\n", 0)]:
            *whole, unfinished = (unfinished + chunk).split(b"\n")
            lines += ((now - when, line.decode(errors="replace")) for line in whole)
        return lines

    def since(self, offset: int) -> tuple[list[tuple[float, bytes]], bool, int]:
        """What is still held of the output after `offset`, whether that is all of it, and the next offset."""
        new = [entry for entry in self._tail.copy() if entry[2] > offset]
        # Only the end of a large chunk is held, so nothing joins on to it.
        gaps = [place for place in range(1, len(new)) if new[place][2] - len(new[place][1]) != new[place - 1][2]]
        new = new[gaps[-1] :] if gaps else new
        is_whole = not new or new[0][2] - len(new[0][1]) == offset
        return [(when, chunk) for when, chunk, _ in new], is_whole, new[-1][2] if new else offset

    def _pump(self, pipe: int, node_log: NodeLog, console: int | None) -> None:
        held = length = 0
        while chunk := os.read(pipe, CHUNK):
            if node_log.secret:
                chunk = chunk.replace(node_log.secret, b"<token>")
            now = time.monotonic()
            length += len(chunk)
            self._tail.append((now, chunk[-TAIL_BYTES:], length))
            held += len(self._tail[-1][1])
            while held - len(self._tail[0][1]) >= TAIL_BYTES or len(self._tail) > 2000:
                held -= len(self._tail.popleft()[1])
            self._look_for_news(chunk, now)
            node_log.copy(chunk, console)
        os.close(pipe)

    def _look_for_news(self, chunk: bytes, now: float) -> None:
        """A flood is only sampled: once a line is new, the next tenth of a second can tell us nothing more."""
        recent = self._unfinished + chunk[-4096:]
        cut = max(recent.rfind(b"\n"), recent.rfind(b"\r")) + 1
        self._unfinished = recent[cut:][-4096:]
        if now - self.last_new_line < 0.1 and self._seen:
            return
        lines = recent[:cut].splitlines()
        if len(chunk) > 4096 and lines[1:]:
            del lines[0]  # cut short
        for line in lines:
            if (key := hash(STAMPS.sub(b"", line).strip())) not in self._seen:
                self._seen[key] = None
                self.last_new_line = now
        while len(self._seen) > REMEMBERED_LINES:
            del self._seen[next(iter(self._seen))]
