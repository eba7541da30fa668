"""The event log: one JSON object a line in run_dir, written by the master."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import msgspec

from launcher.errors import ConfigError
from launcher.monitoring.events import FORMAT, Event, NodeNews, StoredEvent
from launcher.outage import outlast
from launcher.protocol.request import convert, encode

FILE = "events.jsonl"
TAIL_BYTES = 1 << 17
KINDS: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(StoredEvent)}


class EventLog:
    """A reader for the monitor."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE
        self._may_be_cut = True  # a line that a kill or a full disk cut short must not swallow the next

    def __call__(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            if event.launch:  # else its master has not begun, and may be a stray one
                outlast(lambda: self._append(encode(event)))

    def _append(self, line: bytes) -> None:
        lead, self._may_be_cut = b"\n" * self._may_be_cut, True
        with self._path.open("ab") as file:
            file.write((lead if file.tell() else b"") + line + b"\n")
        self._may_be_cut = False


def read_events(run_dir: Path) -> Iterator[Event]:
    path = run_dir / FILE
    if not path.exists():
        raise ConfigError(f"there is no {path}; run this on the job's master, with the job's --conf")
    with path.open("rb") as file:
        yield from _parse(file, path)


def last_event(run_dir: Path) -> Event | None:
    with contextlib.suppress(OSError, ConfigError), (run_dir / FILE).open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
        return last_of_job(_parse(reversed(file.readlines()), run_dir / FILE))
    return None


def last_of_job(newest_first: Iterable[Event]) -> Event | None:
    """News of nodes does not count, since a master that was cut off may add some after the job's end."""
    return next((event for event in newest_first if not isinstance(event, NodeNews)), None)


def _parse(lines: Iterable[bytes], path: Path) -> Iterator[Event]:
    decode = msgspec.json.Decoder(StoredEvent).decode
    for line in lines:
        try:
            event: Event | None = decode(line)
        except (msgspec.DecodeError, UnicodeError):
            event = None
        if event and event.format <= FORMAT:
            yield event
        else:
            yield from _parse_slowly(line, path)


def _parse_slowly(line: bytes, path: Path) -> Iterator[Event]:
    """Only the standard library reads NaN, and file names that are not UTF-8."""
    # The line may be cut short, or of a kind that a later version added.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        fields = json.loads(line.decode())
        if fields["format"] > FORMAT:
            raise ConfigError(f"{path} was written by a newer launch-cluster; upgrade this one")
        yield convert(fields, KINDS[fields["event"]])
