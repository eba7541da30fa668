"""Reading this node's log."""

import contextlib
import os
import time
from typing import Any, BinaryIO

from launcher.remote.node import Place, pause, send
from launcher.remote.node.launchers import is_taken, last_words, own_seat, status

CHUNK = 1 << 18
LAST_WORDS_TIMEOUT = 2.0


def read_log(place: Place, offset: int = 0, tail: int | None = None, follow: bool = False) -> dict[str, Any]:
    """Sends the log from `offset`, or its last `tail` lines, and with `follow` goes on until the launcher has gone.

    An `offset` below 0 sends nothing.
    """
    running = own_seat(place) if follow else None
    if tail is not None:
        with contextlib.suppress(FileNotFoundError), open(place.log, "rb") as file:
            offset = _start_of_tail(file, tail)
    while running and is_taken(place, running[0]):
        offset = _send_from(place.log, offset)
        pause(0.1 if offset >= 0 else 0.3)
    deadline = time.monotonic() + LAST_WORDS_TIMEOUT
    while follow and not last_words(place) and time.monotonic() < deadline and os.path.exists(place.log):
        pause(0.05)
    _send_from(place.log, offset)
    return {"exists": os.path.exists(place.log)} | (status(place) if follow else {})


def _send_from(path: str, offset: int) -> int:
    """Opened anew each time, since it can be rotated, and NFS shows new lines only then."""
    if offset < 0:
        return offset
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(offset if offset <= size else 0)
        while file.tell() < size and (chunk := file.read(CHUNK)):
            send(chunk)
        return file.tell()
    return 0


def _start_of_tail(file: BinaryIO, lines: int) -> int:
    position = file.seek(0, os.SEEK_END)
    if not lines:
        return position
    position = max(0, position - 1)  # the last line's own newline
    while position:
        start = file.seek(max(0, position - CHUNK))
        pieces = file.read(position - start).rsplit(b"\n", lines)
        if len(pieces) > lines:
            return start + len(pieces[0]) + 1
        lines, position = lines - len(pieces) + 1, start
    return 0
