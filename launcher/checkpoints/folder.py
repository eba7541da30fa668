"""One look at a checkpoint folder, on the union of the nodes' disks, and the choice of a resume point."""

import bisect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoints.disk import serve
from launcher.checkpoints.layouts import generic, layout_of
from launcher.checkpoints.layouts.listing import Layout, Listing
from launcher.checkpoints.names import TRACKER_BY_PREFIX, Step, step_named, tracked_number
from launcher.checkpoints.record import Record
from launcher.errors import LaunchError

AskPeers = Callable[[dict[str, Any]], list[Any]]


@dataclass(frozen=True)
class Resume:
    step: int
    path: Path
    layout: str


class Choice(NamedTuple):
    resume: Resume | None
    skipped: dict[Step, str]  # Newest first, each with its reason.


@dataclass(frozen=True)
class Disks:
    """The folder at `path` on this node, and on every node that has another disk there."""

    path: Path
    ask_peers: AskPeers

    def ask(self, action: str, **arguments: Any) -> list[dict[str, Any]]:
        request = {"action": action, "folder": str(self.path), **arguments}
        answers = [serve(request)]
        if "error" not in answers[0]:
            answers += self.ask_peers(request)
        for answer in answers:
            if "error" in answer:
                raise LaunchError(answer["error"])
        return answers

    def at(self, path: Path) -> "Disks":
        return Disks(path, self.ask_peers)


class Folder:
    """Steps are listed only when asked about, so the cost does not grow with the job's history."""

    def __init__(self, disks: Disks, record: Record) -> None:
        self._disks, self._record = disks, record
        surveys = disks.ask("survey")
        self.has_record = all(survey["has_record"] for survey in surveys)
        self.folders = {name for survey in surveys for name in survey["folders"]}
        self.steps = sorted(filter(None, map(step_named, self.folders)))
        self.trackers: defaultdict[str, list[str]] = defaultdict(list)
        for survey in surveys:
            for name, text in survey["trackers"].items():
                self.trackers[name].append(text)
        self._listings: dict[Step, Listing] = {}

    def tracked(self, tracker: str) -> int | None:
        """The step that this job's trainer last vouched for there."""
        others = {None, *self._record.planted}
        others.update(step.number for step in map(step_named, self._record.spared) if step and self.is_spared(step))
        numbers = {tracked_number(text) for text in self.trackers.get(tracker, ())} - others
        return max((number for number in numbers if number is not None), default=None)

    def is_spared(self, step: Step) -> bool:
        return step.name in self._record.spared and not self.listing(step).paths

    def choose(self, *, above: int = -1) -> Choice:
        skipped: dict[Step, str] = {}
        untracked = []
        for step in reversed(self.steps):
            if step.number <= above:
                break
            if (ceiling := self.ceiling(step)) is not None and step.number > ceiling:
                skipped[step] = f"the tracker is at step {ceiling}, so this save never ended or is an older run's"
                untracked.append(step)
            elif fault := self.fault(step):
                skipped[step] = fault
            else:
                return Choice(self.resume(step), skipped)
        # Rotation may remove the tracker's step just before the tracker moves. A known layout can speak for itself.
        for step in untracked if above < 0 else ():
            if self.layout(step) is not generic.LAYOUT and not self.fault(step):
                return Choice(self.resume(step), {later: why for later, why in skipped.items() if later > step})
        return Choice(None, skipped)

    def resume(self, step: Step) -> Resume:
        return Resume(step.number, self._disks.path / step.name, self.layout(step).name)

    def ceiling(self, step: Step) -> int | None:
        """Where the tracker that governs `step` stands, if there is a valid one."""
        if not self.trackers or self.is_spared(step):
            return None
        if (own := self.tracked(TRACKER_BY_PREFIX.get(step.prefix, ""))) is not None:
            return own
        numbers = [number for number in map(self.tracked, self.trackers) if number is not None]
        return max(numbers) if numbers and self.layout(step) is generic.LAYOUT else None

    def fault(self, step: Step) -> str | None:
        """Why the step's own files cannot be resumed from."""
        listing = self.listing(step)
        if self.is_spared(step):
            return "it is an earlier job's, or was rolled back, and stays only because the YAML loads it"
        if all(path.endswith("/") for path in listing.paths):
            return "it is empty"
        layout, ceiling = self.layout(step), self.ceiling(step)
        if fault := next(layout.faults(listing, ceiling is not None and step.number <= ceiling), None):
            return fault
        files = sorted(layout.files(listing))
        if fault := next(generic.common_faults(listing, files), None):
            return fault
        files = [file for file in files if not generic.may_be_empty(listing, file)]
        answers = self._disks.ask("verify", step=step.name, files=files)
        return next((answer["fault"] for answer in answers if answer["fault"]), None)

    def layout(self, step: Step) -> Layout:
        return layout_of(self.listing(step))

    def listing(self, step: Step) -> Listing:
        if step not in self._listings:
            # A spared step counts again once the trainer has written it anew, so its old files are left out.
            answers = self._disks.ask("list", step=step.name, ignored_stamps=self._record.spared.get(step.name, []))
            self._listings[step] = Listing(
                step,
                paths=frozenset(path for answer in answers for path in answer["paths"]),
                notes={path: note for answer in answers for path, note in answer["notes"].items()},
                holders=sum(bool(answer["paths"]) for answer in answers),
                look_back=lambda: self._before(step),
            )
        return self._listings[step]

    def _before(self, step: Step) -> Listing | None:
        for position in reversed(range(bisect.bisect_left(self.steps, step))):
            earlier = self.steps[position]
            if earlier.prefix == step.prefix and not self.is_spared(earlier):
                return self.listing(earlier)
        return None
