"""The event log: one JSON object a line in run_dir, written by the master and read by `report`."""

import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from launcher.errors import ConfigError

FORMAT = 1
FILE = "events.jsonl"


class EventLog:
    """Written by a thread, and never fatal: a full or stalled disk must not stop a job."""

    def __init__(self, run_dir: Path, checkpoint_dir: Path | None, nodes: int) -> None:
        self._path = run_dir / FILE
        self._launch: str | None = None
        self._opening = {"time": time.time(), "nodes": nodes, "checkpoint_dir": checkpoint_dir and str(checkpoint_dir)}
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._closed: Future[None] = Future()
        Thread(target=self._write, daemon=True).start()

    def open(self, launch_id: str) -> None:
        if not self._launch:
            self._launch = launch_id
            self.add("launch", **self._opening)

    def add(self, event: str, **fields: object) -> None:
        self._lines.put(
            json.dumps({"format": FORMAT, "time": time.time(), "launch": self._launch, "event": event} | fields)
        )

    def close(self) -> "Future[None]":
        self._lines.put(None)
        return self._closed

    def _write(self) -> None:
        # A line that a kill or a full disk cut short must not swallow the next.
        start = "\n"
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                lead, start = start, "\n"
                with self._path.open("a") as file:
                    file.write(f"{lead if file.tell() else ''}{line}\n")
                start = ""
        self._closed.set_result(None)


def read_events(run_dir: Path) -> Iterator[dict[str, Any]]:
    path = run_dir / FILE
    if not path.exists():
        raise ConfigError(f"there is no {path}; run this on the job's master, with the job's --conf")
    with path.open(errors="replace") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                continue  # cut short
            if isinstance(event, dict) and "event" in event:
                if event["format"] > FORMAT:
                    raise ConfigError(f"{path} was written by a newer launch-cluster; upgrade this one")
                yield event
