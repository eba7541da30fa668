"""What a launch asks of the checkpoint folder, and whether that makes it a new job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher.checkpoints.record import Record
from launcher.errors import ConfigError


@dataclass(frozen=True)
class Intent:
    launch_id: str
    description: Mapping[str, object] = field(default_factory=dict, repr=False)
    start_over: bool = False
    clean: bool = False
    fresh: bool = False
    resume: bool = False
    resume_from: str | None = None
    spared: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.fresh and (self.resume or self.resume_from is not None):
            raise ConfigError("--fresh starts a new job, so it cannot go with --resume or --resume-from")

    @property
    def flag(self) -> str | None:
        """The flag that acts only once under a launch id."""
        if self.resume_from is not None:
            return f"--resume-from {self.resume_from}"
        return "--fresh" if self.fresh else None

    def flag_is_due(self, record: Record | None) -> bool:
        used = record.flags_used if record and record.launch_id == self.launch_id else []
        return self.flag is not None and self.flag not in used


def is_new_job(intent: Intent, record: Record | None, folder: Path, *, has_steps: bool, has_progress: bool) -> bool:
    """`has_steps` counts torn steps too; `has_progress` says that the job has, or had, a complete one."""
    if intent.flag or intent.resume:
        return intent.fresh and intent.flag_is_due(record)
    if record is None or record.finished:
        return intent.start_over or not has_steps
    if not intent.start_over:
        return False
    if not has_steps and record.launch_id != intent.launch_id:
        return True
    if has_progress and (changes := record.changes(intent.description)):
        raise ConfigError(
            f"{folder} holds an unfinished job's checkpoints. The settings say to start over, but that job had other"
            f" settings ({some_of(changes)}). Add --fresh to start a new job, or --resume to continue that one"
        )
    return False


def some_of(items: list[str], separator: str = ", ", limit: int = 10) -> str:
    return separator.join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
