"""What a layout is, what it is given to judge, and the questions that several of them ask."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from launcher.checkpoints.names import STATE, Save

DATA = (*STATE, ".json", ".metadata")
BLANK = "\ufeff \t\r\n"


class Doubt(str):
    """A fault only by a rule of ours. The trainer's commit outweighs it, unless an earlier save meets the rule."""


class Straggler(Doubt):
    """A fault in what the trainer's commit does not wait for. It stands unless the save before has it too."""


@dataclass(frozen=True)
class Listing:
    """One save's contents on all nodes. `paths` are relative to it, and an empty folder's ends in a slash."""

    save: Save
    paths: frozenset[str]
    notes: Mapping[str, Any] = field(default_factory=dict)  # what the layouts' `notes` read in these files
    holders: int = 1  # how many disks have some of it
    copies: Mapping[str, int] = field(default_factory=dict)  # how many have each file, where there are several
    is_file: bool = False
    trainer: str = ""  # Search.trainer

    @cached_property
    def text(self) -> str:
        return "\n".join(self.paths)

    def find(self, pattern: str) -> set[Any]:
        """The paths that match `pattern` whole, or their groups where it has some."""
        return {*re.findall(f"^(?:{pattern})$", self.text, re.MULTILINE)}

    def has(self, pattern: str) -> bool:
        return bool(re.search(f"^(?:{pattern})$", self.text, re.MULTILINE))

    def missing(self, paths: Iterable[str]) -> Iterator[str]:
        return (f"{path} is missing" for path in paths if path not in self.paths)


@dataclass(frozen=True)
class Tracker:
    """A file beside the saves, in which the trainer names its newest: by number, by name or by path."""

    name: str
    by_name: bool = False
    max_bytes: int = 1024  # a longer file of this name is somebody's model

    def read(self, text: str, saves: Mapping[str, int]) -> int | None:
        """The step that it names, if its text is whole. `saves` gives the steps of those that are there."""
        name = text.strip(BLANK).rstrip("/").rpartition("/")[2]
        number = re.fullmatch(r"(?:global_step_?|iter_|checkpoint[-_]|step[-_])?([0-9]{1,18})", name)
        return saves.get(name, int(number[1]) if number else None)

    def write(self, save: Save, old: str) -> str:
        """Its text for `save`, in the form that it had."""
        old = old.strip(BLANK)
        if "/" in old:
            return f"{old.rstrip('/').rpartition('/')[0]}/{save.name}"
        by_name = not old.isdecimal() and (self.by_name or self.read(old, {}) is not None)
        return save.name if by_name else str(save.step)


def data_files(listing: Listing) -> Iterable[str]:
    return (path for path in listing.paths if path.endswith(DATA))


@dataclass(frozen=True)
class Layout:
    name: str
    names: tuple[str, ...]  # of its saves, written as checkpoint_pattern is
    recognises: Callable[[Listing], bool]
    faults: Callable[[Listing], Iterable[str]] = lambda listing: ()
    parts: str = "(?!)"  # the files that every save of one job holds, and that a save is compared by
    excused: str = "(?!)"  # those of them that a committed save may lack
    mark: str = "(?!)"  # a file that the trainer writes last
    tracker: Tracker | None = None
    ranks: Callable[[Listing], int | None] = lambda listing: None  # how many wrote it, where it says so itself
    files: Callable[[Listing], Iterable[str]] = data_files  # those that must be whole
    notes: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)  # readers, by the end of a file's name
    copies: Mapping[str, str] = field(default_factory=dict)  # files beside the saves that copy one of the newest's
    # Saves whose names give no step. From a folder and its entries, each one's step, or None for an unfinished one.
    numbers: Callable[[str, list[str]], Mapping[str, int | None]] = lambda folder, names: {}


def gaps(ranks: Iterable[tuple[str, ...]], what: str) -> Iterator[str]:
    """A fault where ranks, each a tuple of numbers, do not fill a grid that starts at 0."""
    present = {tuple(int(number or 0) for number in rank) for rank in ranks}
    expected = 1
    for axis in zip(*present, strict=True):
        expected *= max(axis) + 1
    if 0 < len(present) < expected:
        yield Straggler(f"only {len(present)} of {expected} ranks have their {what}")
