"""One look at a checkpoint folder, on the union of the nodes' disks. It changes nothing."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.checkpoints import operations
from launcher.checkpoints.disk import serve
from launcher.checkpoints.layouts import NAMES, recognise
from launcher.checkpoints.layouts.base import Listing
from launcher.checkpoints.layouts.deepspeed import COMPANIONS
from launcher.checkpoints.names import RUN_FOLDER, STATE, Save, Search
from launcher.checkpoints.record import Record
from launcher.errors import LaunchError

AskPeers = Callable[[dict[str, Any]], list[Any]]
# At the top of the folder these are the job's saves, whatever else is there, and they count as one series.
MAIN_NAMES = ("global_step_{step}", "iter_{step}", "checkpoint-{step}", "global_step{step}")
UNNUMBERED = -1


@dataclass(frozen=True)
class Disks:
    """The folder at `path` on this node, and on every node that has another disk there."""

    path: Path
    ask_peers: AskPeers = lambda request: []

    def ask(self, action: str, **arguments: Any) -> list[dict[str, Any]]:
        request = {"action": action, "folder": str(self.path), **arguments}
        answers = [serve(request)]
        if "error" not in answers[0]:
            answers += self.ask_peers(request)
        for answer in answers:
            if "error" in answer:
                raise LaunchError(answer["error"])
        return answers

    def apply(self, *changes: operations.Operation) -> None:
        """Each is done on every disk before the next begins."""
        for change in changes:
            self.ask("apply", **operations.encode(change))


class Snapshot:
    """A save's files are read only when asked about, and once, so the cost does not grow with the job's history."""

    def __init__(self, disks: Disks, search: Search, record: Record) -> None:
        self.path, self.search, self.record, self._disks = disks.path, search, record, disks
        surveys = disks.ask("survey", pattern=search.pattern, folders=search.folders)
        self.disk_count = len(surveys)
        self.has_record = all(survey["has_record"] for survey in surveys)
        # What stands beside the saves, each with whether it is a folder, and where the links among them lead.
        self.entries: dict[str, bool] = _union(survey["entries"] for survey in surveys)
        self.links: dict[str, str] = _union(survey["links"] for survey in surveys)
        self.trackers: defaultdict[str, list[str]] = defaultdict(list)
        for survey in surveys:
            for path, text in survey["trackers"].items():
                self.trackers[path].append(text)
        found = (save for survey in reversed(surveys) for save in survey["saves"])
        self.all_saves = {path: Save(UNNUMBERED if step is None else step, path, form) for step, path, form in found}
        self._listings: dict[str, Listing] = {}
        self._others: dict[tuple[str, bool], Snapshot] = {}

    @cached_property
    def saves(self) -> list[Save]:
        """The job's own, oldest first. Of two at one step, a numbered name comes later than `last.ckpt`."""
        saves = (save for series in self.series for save in series)
        return sorted(saves, key=lambda save: (save.step, not save.name.startswith("last"), _natural(save.path)))

    @cached_property
    def series(self) -> list[list[Save]]:
        """The likeliest series. Run folders, as ms-swift and Lightning make at each start, continue one series."""
        groups = defaultdict(list)
        foreign = {*self.record.foreign}
        for save in self.all_saves.values():
            if save.path not in foreign:
                form = MAIN_NAMES[0] if save.pattern in MAIN_NAMES else save.pattern
                groups[RUN_FOLDER.sub("*", save.folder), form].append(save)
        if len(groups) < 2:
            return list(groups.values())
        ranks = {key: self._rank(*key, max(saves)) for key, saves in groups.items()}
        return [saves for key, saves in groups.items() if ranks[key] == max(ranks.values())]

    def _rank(self, folder: str, form: str, newest: Save) -> tuple[bool | int, ...]:
        if self.search.folders and form == MAIN_NAMES[0]:
            return (True,)
        listing = self.listing(newest)
        has_weights = any(path.endswith(STATE) for path in listing.paths)
        order = NAMES.index(form) if form in NAMES else 0
        depth = len(Path(folder).parts)
        return not folder and form == MAIN_NAMES[0], bool(recognise(listing)), has_weights, -depth, -order

    def listing(self, save: Save) -> Listing:
        if save.path not in self._listings:
            # A protected save counts again once the trainer has written it anew, so its old files are left out.
            answers = self._disks.ask("list", save=save.path, ignored_stamps=self.record.protected.get(save.path, []))
            self._listings[save.path] = Listing(
                save,
                paths=frozenset(path for answer in answers for path in answer["paths"]),
                notes=_union(answer["notes"] for answer in answers),
                holders=sum(bool(answer["paths"]) for answer in answers),
                is_file=any(answer["is_file"] for answer in answers),
                trainer=self.search.trainer,
            )
        return self._listings[save.path]

    def verify(self, save: Save, files: list[str]) -> tuple[str | None, list[str]]:
        """What is wrong with the first file that is cut short, and which are empty."""
        answers = self._disks.ask("verify", root=save.folder if self.listing(save).is_file else save.path, files=files)
        fault = next((answer["fault"] for answer in answers if answer["fault"]), None)
        return fault, [file for answer in answers for file in answer["empty"]]

    def stamps(self, save: Save) -> dict[str, int]:
        """Its files' modification times. Of a name that several nodes hold, each node's."""
        answers = enumerate(self._disks.ask("measure", save=save.path))
        return {f"{disk}/{path}": stamp for disk, answer in answers for path, stamp in answer["stamps"].items()}

    def has_room_for(self, path: str) -> bool:
        return all(answer["fits"] for answer in self._disks.ask("measure", save=path))

    def other_files(self, wanted: str) -> dict[str, int]:
        companions = [
            os.path.relpath(other.path, self.path) for save in self.saves[-1:] for other in self.companions(save)
        ]
        answers = self._disks.ask("other_files", saves=[*self.all_saves, *companions], wanted=wanted)
        return _union(answer["stamps"] for answer in answers)

    def companions(self, save: Save) -> list["Snapshot"]:
        """The folders that hold the rest of `save`."""
        parent, _, name = save.folder.rpartition("/")
        others = [self.at(folder) for folder in self.search.companions]
        if name in COMPANIONS and (other := self.at(os.path.join(parent, COMPANIONS[name]))).all_saves:
            others.append(other)
        return others

    def at(self, path: str | Path, *, deep: bool = False) -> "Snapshot":
        """Another folder on the same disks, with no record."""
        if (key := (str(path), deep)) not in self._others:
            disks = Disks(Path(os.path.normpath(self.path / path)), self._disks.ask_peers)
            search = Search(self.search.pattern, self.search.folders if deep else ("",), trainer=self.search.trainer)
            self._others[key] = Snapshot(disks, search, Record())
        return self._others[key]


def _union(maps: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for one in maps for key, value in one.items()}


def _natural(path: str) -> str:
    """Sorts v9 before v10."""
    return "/".join(part.zfill(64) for part in path.split("/"))
