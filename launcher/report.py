"""The event log into the story of the latest job."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import ConfigError
from launcher.events import read_events

Event = dict[str, Any]


@dataclass
class AttemptReport:
    number: int
    began: float
    told: int | None  # the step of the checkpoint that the trainer was given
    resumed_from: int | None  # the same, unless it was seen to start lower
    reached: int | None
    resume: str | None = None  # what was seen: confirmed, unconfirmed or started_lower
    first_step: int | None = None  # these three are as the trainer printed them
    last_step: int | None = None
    total: int | None = None
    ended_by: str | None = None  # None while it runs, or if the master was killed
    detail: str | None = None
    status: int | None = None
    node: int | None = None
    first_error: str | None = None
    consequences: list[str] = field(default_factory=list)
    starting_seconds: float = 0.0
    training_seconds: float = 0.0
    redone_seconds: float = 0.0  # training after the last checkpoint, which a restart repeats


@dataclass
class Report:
    began: float
    nodes: int
    status: int | None
    message: str | None
    wall_seconds: float
    training_seconds: float
    training_share: float
    attempts: list[AttemptReport]
    refused: str | None  # why a later launch never began an attempt


class FolderUse(NamedTuple):
    step: int
    mount: str | None  # the mount point that the folder lay under
    finished: bool


def build_report(events: Iterable[Event], now: float | None = None) -> Report | None:
    """`now` is given while the job is known to be running."""
    if not (launches := _launches(_without_going_back(events))):
        return None
    begun = [launch for launch in launches if any(event["event"] == "attempt" for event in launch)] or launches[-1:]
    job, last = _latest_job(begun), launches[-1][-1]
    refused = last["message"] if launches[-1] is not begun[-1] and last["event"] == "verdict" else None
    attempts: list[AttemptReport] = []
    running: float | None = None
    saved = 0.0
    for event in job:
        kind, time = event["event"], event["time"]
        if kind == "attempt":
            step = event["step"]
            attempts.append(
                AttemptReport(event["number"], time, step, step, step, None if step is None else "unconfirmed")
            )
        if kind in ("launch", "attempt"):
            running = None
        if not attempts:
            continue
        attempt = attempts[-1]
        if kind == "running":
            running = saved = time
            attempt.starting_seconds = time - attempt.began
        if running is not None:
            attempt.training_seconds = max(0.0, time - running)
        if kind == "checkpoint":
            attempt.reached, saved = event["step"], time
        if kind in ("progress", "ended") and "resume" in event:
            for name in ("resume", "first_step", "last_step", "total"):
                setattr(attempt, name, event[name])
            attempt.resumed_from = None if attempt.resume == "started_lower" else attempt.told
        if kind == "ended" and event["kind"] == "replanned":
            attempts.pop()
            running = None
        elif kind == "ended":
            attempt.ended_by = event["kind"]
            for name in ("detail", "status", "node", "first_error", "consequences"):
                setattr(attempt, name, event[name])
            if running is not None and event["kind"] != "finished":
                attempt.redone_seconds = max(0.0, time - saved)
            running = None
    verdict = job[-1] if job[-1]["event"] == "verdict" else {}
    end = max(now, job[-1]["time"]) if now and not verdict else job[-1]["time"]
    if running is not None:
        attempts[-1].training_seconds = end - running
    wall, training = end - job[0]["time"], sum(attempt.training_seconds for attempt in attempts)
    share = min(1.0, training / wall) if wall > 0 else 0.0
    status, message = verdict.get("status"), verdict.get("message")
    return Report(job[0]["time"], job[0]["nodes"], status, message, wall, training, share, attempts, refused)


def last_use(run_dir: Path, checkpoint_dir: str) -> FolderUse | None:
    """What the event log knows of the latest job that had a checkpoint in that folder."""
    step = mount = folder = None
    finished = False
    for event in _stored_events(run_dir):
        if "checkpoint_dir" in event:
            folder = event["checkpoint_dir"]
        if folder != checkpoint_dir:
            continue
        if event["event"] in ("attempt", "checkpoint"):
            step, finished = event["step"], False
        mount, finished = event.get("mount", mount), finished or (event["event"] == "verdict" and event["status"] == 0)
    return None if step is None else FolderUse(step, mount, finished)


def ended_launches(run_dir: Path) -> set[str]:
    ends = (event for event in _stored_events(run_dir) if event["event"] == "verdict")
    return {event["launch"] for event in ends if event["status"] is not None}


def _stored_events(run_dir: Path) -> Iterator[Event]:
    """A launch can do without them."""
    with contextlib.suppress(OSError, ConfigError):
        yield from read_events(run_dir)


def _without_going_back(events: Iterable[Event]) -> Iterator[Event]:
    """A clock that was set back would make spans negative."""
    latest = shift = 0.0
    for event in events:
        shift += max(0.0, latest - (event["time"] + shift))
        latest = event["time"] + shift
        yield event | {"time": latest}


def _launches(events: Iterable[Event]) -> list[list[Event]]:
    launches: dict[str, list[Event]] = {}
    for event in events:
        if event["event"] == "launch" or event["launch"] in launches:
            launches.setdefault(event["launch"], []).append(event)
    return list(launches.values())


def _latest_job(launches: list[list[Event]]) -> list[Event]:
    """The last launch, with the unfinished launches that it resumed."""
    job: list[Event] = []
    for launch in reversed(launches):
        if job:
            first = (event for event in job if event["event"] == "attempt")
            begun = next(first, {"number": None})
            resumed = [begun, *takewhile(lambda event: event["number"] == begun["number"], first)][-1].get("step")  # noqa: B023
            finished = launch[-1]["event"] == "verdict" and launch[-1]["status"] == 0
            if finished or resumed is None or launch[0]["checkpoint_dir"] != job[0]["checkpoint_dir"]:
                break
        job = launch + job
    return job
