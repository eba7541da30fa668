"""The job's record, which lies in its checkpoint folder so that it outlives every pod."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from launcher.checkpoints.names import RECORD
from launcher.errors import ConfigError
from launcher.log import logger

FORMAT = 1


@dataclass
class Record:
    launch_id: str = ""
    attempts: int = 0
    flags_used: list[str] = field(default_factory=list)
    finished: bool = False

    # Settings may hold secrets, so only their salted digests are kept.
    salt: str = field(default_factory=lambda: os.urandom(8).hex())
    digests: dict[str, str] = field(default_factory=dict)

    newest: int | None = None
    # A save under way can look whole between two files. While that may be so of `newest`, these are how many files it
    # had, and the step that was newest before it.
    newest_files: int | None = None
    earlier: int | None = None
    # Steps that were once reported as complete, and that the job has knowingly gone back from.
    withdrawn: list[int] = field(default_factory=list)

    # Steps that do not count but stay in place because the YAML loads them, with their files' modification times.
    spared: dict[str, list[int]] = field(default_factory=dict)
    # What we wrote in a tracker that the trainer never has. Such a tracker says nothing about later steps.
    planted: list[int] = field(default_factory=list)

    def digest(self, description: Mapping[str, object]) -> dict[str, str]:
        texts = {key: json.dumps([self.salt, key, value], default=str) for key, value in description.items()}
        return {key: hashlib.sha256(text.encode()).hexdigest()[:16] for key, text in texts.items()}

    def changes(self, description: Mapping[str, object]) -> list[str]:
        return sorted({key for key, _ in self.digest(description).items() ^ self.digests.items()})

    def note(self, step: int | None, files: int | None = None) -> None:
        if step != self.newest:
            if self.newest is not None and (step is None or step < self.newest):
                self.withdrawn = [*self.withdrawn, self.newest]
            self.withdrawn = [number for number in self.withdrawn if step is None or number > step]
            self.earlier, self.newest = self.newest, step
        self.newest_files = files

    def dump(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}) + "\n"


def parse(text: str, folder: Path) -> Record | None:
    """None where the text is damaged."""
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise ConfigError(f"{folder / RECORD} was written by a later launch-cluster; upgrade this one")
        record = Record(**{key.name: data[key.name] for key in fields(Record) if key.name in data})
        if _well_typed(record):
            return record
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    logger.warning("%s is damaged, so the checkpoints there are taken for an unfinished job's", folder / RECORD)
    return None


def _well_typed(record: Record) -> bool:
    blank: dict[str, Any] = vars(Record())
    return all(
        isinstance(value, (int, type(None)) if blank[key] is None else type(blank[key]))
        for key, value in vars(record).items()
    )
