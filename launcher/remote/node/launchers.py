"""This job's launcher on this host: finding it, and stopping it."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.remote.node import Place, pause
from launcher.runtime.seat_client import ask, taken_seats

NOT_RUNNING = "not running"
SILENT = "not answering"


def seats(place: Place) -> dict[str, dict[str, Any]]:
    """This job's seats and their answers. A silent one counts if it has our index, since it may well be ours."""
    found = {}
    for name in taken_seats(place.port):
        if answer := ask(name, "status"):
            if _same(answer.get("root"), place.root) and _same(answer.get("conf"), place.conf):
                found[name] = answer
        elif name.endswith(f"/{place.node}") and is_taken(place, name):
            found[name] = {"state": SILENT}
    return found


def is_taken(place: Place, name: str) -> bool:
    return name in taken_seats(place.port)


def own_seat(place: Place) -> tuple[str, dict[str, Any]] | None:
    """One machine can be several nodes, and the list of hosts can have changed under a running job."""
    return min(seats(place).items(), key=lambda item: not item[0].endswith(f"/{place.node}"), default=None)


def status(place: Place) -> dict[str, Any]:
    if found := own_seat(place):
        return found[1]
    return {"state": NOT_RUNNING} | last_words(place) | ({"verdict": _verdict(place)} if place.master else {})


def last_words(place: Place) -> dict[str, Any]:
    """Of the latest launcher, if `up` started it."""
    with contextlib.suppress(OSError, ValueError):
        ended = Path(place.exit_file)
        if not os.path.exists(place.log) or os.path.getmtime(place.log) <= ended.stat().st_mtime:
            said, _, exit_status = ended.read_text(errors="replace").rstrip().rpartition("\n")
            return {"exit_status": int(exit_status), "said": said.strip()}
    return {}


def stop(place: Place, timeout: float, now: bool) -> bool:
    """Whether a launcher was running. It has gone, with all its processes, when this returns."""
    deadline = time.monotonic() + timeout
    asked: set[str] = set()
    was_running = False
    while found := seats(place):
        was_running = True
        for name, answer in found.items():
            # A second request would cut the trainer's grace short, and one that is saving may have had its first.
            if name not in asked and answer["state"] != SILENT and (now or answer["state"] != "draining"):
                asked.add(name)
                for _ in range(2 if now else 1):
                    ask(name, "stop")
        if time.monotonic() > deadline:
            states = ", ".join(answer["state"] for answer in found.values())
            raise LaunchError(f"its launcher has not ended ({states}); look for a process that is stuck in a driver")
        pause(0.05)
    return was_running


def _verdict(place: Place) -> dict[str, Any] | None:
    from launcher.events import read_events

    last: dict[str, Any] = {}
    with contextlib.suppress(LaunchError):
        for event in read_events(Path(place.run_dir)):
            last = event
    return {"status": last["status"], "message": last["message"]} if last.get("event") == "verdict" else None


def _same(path: str | None, other: str | None) -> bool:
    return path == other or bool(path and other and os.path.realpath(path) == os.path.realpath(other))
