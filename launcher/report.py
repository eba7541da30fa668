"""The event log into the story of the latest job."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Event = dict[str, Any]


@dataclass
class AttemptReport:
    number: int
    began: float
    resumed_from: int | None
    reached: int | None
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


def build_report(events: Iterable[Event], now: float | None = None) -> Report | None:
    """`now` is given while the job is known to be running."""
    if not (launches := _launches(events)):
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
            attempts.append(AttemptReport(event["number"], time, event["step"], event["step"]))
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
        if kind == "ended":
            attempt.ended_by = event["kind"]
            for name in ("detail", "status", "node", "first_error", "consequences"):
                setattr(attempt, name, event[name])
            if running is not None and event["kind"] != "finished":
                attempt.redone_seconds = max(0.0, time - saved)
            running = None
    verdict = job[-1] if job[-1]["event"] == "verdict" else {}
    end = now if now and not verdict else job[-1]["time"]
    if running is not None:
        attempts[-1].training_seconds = end - running
    wall, training = end - job[0]["time"], sum(attempt.training_seconds for attempt in attempts)
    share = min(1.0, training / wall) if wall > 0 else 0.0
    status, message = verdict.get("status"), verdict.get("message")
    return Report(job[0]["time"], job[0]["nodes"], status, message, wall, training, share, attempts, refused)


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
            resumed = next((event["step"] for event in job if event["event"] == "attempt"), None)
            finished = launch[-1]["event"] == "verdict" and launch[-1]["status"] == 0
            if finished or resumed is None or launch[0]["checkpoint_dir"] != job[0]["checkpoint_dir"]:
                break
        job = launch + job
    return job
