"""What a layout is given to judge, and the questions that several of them ask."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.checkpoints.names import Step

WEIGHTS = (".safetensors", ".distcp", ".bin", ".pt")
DATA = (*WEIGHTS, ".pth", ".json", ".metadata")


@dataclass(frozen=True)
class Listing:
    """One step's contents on all nodes. `paths` are relative to it, and an empty folder's ends in a slash."""

    step: Step
    paths: frozenset[str]
    notes: Mapping[str, Any]
    holders: int
    look_back: Callable[[], "Listing | None"]

    @cached_property
    def before(self) -> "Listing | None":
        """The save before this one, which shows what a whole one holds where the names do not."""
        return self.look_back()

    @cached_property
    def text(self) -> str:
        return "\n".join(self.paths)

    def find(self, pattern: str) -> set[Any]:
        """The paths that match `pattern` whole, or their groups where it has some."""
        return {*re.findall(f"^(?:{pattern})$", self.text, re.MULTILINE)}

    def has(self, pattern: str) -> bool:
        return bool(re.search(f"^(?:{pattern})$", self.text, re.MULTILINE))

    def lacking(self, pattern: str) -> Iterator[str]:
        """A fault for each match of `pattern` that the save before has and this one has not."""
        if self.before:
            for part in sorted(self.before.find(pattern) - self.find(pattern)):
                yield f"{part} is missing, which {self.before.step.name} has"

    def missing(self, paths: Iterable[str]) -> Iterator[str]:
        return (f"{path} is missing" for path in paths if path not in self.paths)


def data_files(listing: Listing) -> Iterable[str]:
    return (path for path in listing.paths if path.endswith(DATA))


@dataclass(frozen=True)
class Layout:
    """`faults` is told whether the trainer's tracker vouches for the step. `files` are those that must be whole."""

    name: str
    recognises: Callable[[Listing], bool]
    faults: Callable[[Listing, bool], Iterator[str]]
    files: Callable[[Listing], Iterable[str]] = data_files


def gaps(ranks: Iterable[tuple[str, ...]], what: str) -> Iterator[str]:
    """A fault where ranks, each a tuple of numbers, do not fill a grid that starts at 0."""
    present = {tuple(int(number or 0) for number in rank) for rank in ranks}
    expected = 1
    for axis in zip(*present, strict=True):
        expected *= max(axis) + 1
    if 0 < len(present) < expected:
        yield f"only {len(present)} of {expected} ranks have their {what}"
