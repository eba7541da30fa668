"""Leaving the folder so that a trainer's own search finds the resume step, and old and new shards never mix."""

import os
from collections.abc import Iterable
from pathlib import Path

from launcher.checkpoints.folder import Disks, Folder, Resume
from launcher.checkpoints.layouts import generic
from launcher.checkpoints.names import (
    NAME_TRACKER,
    NUMBER_TRACKER,
    RELEASE,
    SET_ASIDE,
    TRACKER_BY_PREFIX,
    Step,
    step_named,
    tracked_number,
)
from launcher.checkpoints.record import Record


def loaded_steps(root: Path, folder: Folder, paths: Iterable[Path]) -> set[Step]:
    """The steps that the YAML loads something from, by whichever link."""
    spellings = [spelling for path in paths for spelling in (Path(os.path.abspath(path)), path.resolve())]
    parts = {part for spelling in spellings for part in (spelling, *spelling.parents)}
    names = {part.name for part in parts if part.parent.resolve() == root.resolve()}
    return {step for step in folder.steps if step.name in names}


def initial_steps(folder: Folder, record: Record, *, new_job: bool) -> set[Step]:
    """The initial weights where Megatron is told to load the very folder that it saves in, and follows its tracker."""
    steps = [step for step in folder.steps if step.prefix == "iter_"]
    tracked = {*map(tracked_number, folder.trackers.get(NUMBER_TRACKER, ()))} if new_job else set()
    return {step for step in steps if step.name in record.spared} or {step for step in steps if step.number in tracked}


def set_aside(disks: Disks, names: list[str]) -> Path:
    """Move `names` below set-aside/, to the same place on every node and over no earlier step."""
    taken = Folder(disks.at(disks.path / SET_ASIDE), Record()).folders
    into = Path(SET_ASIDE)
    if taken.intersection(names):
        into /= str(max((int(name) for name in taken if name.isdecimal()), default=1) + 1)
    disks.ask("move", names=names, into=str(into))
    return disks.path / into


def bring_in(disks: Disks, step: Path) -> None:
    """A step from set-aside/ comes back for good, since users empty that. Any other is not ours to move."""
    if step.parent.resolve().is_relative_to((disks.path / SET_ASIDE).resolve()):
        disks.at(step.parent).ask("move", names=[step.name], into=str(disks.path))
    else:
        disks.ask("link", target=str(step))


def trackers_for_resume(folder: Folder, resume: Resume) -> dict[str, str]:
    """What each tracker must say. A home-made trainer's keeps its form: a number, a name or a path."""
    step = step_named(resume.path.name)
    own = TRACKER_BY_PREFIX.get(step.prefix) if step else None
    usual = {NUMBER_TRACKER: str(resume.step), NAME_TRACKER: resume.path.name}
    texts = {}
    if resume.layout == generic.LAYOUT.name:
        for name, (text, *_) in folder.trackers.items():
            if not text or text == RELEASE:
                texts[name] = usual[name]
            elif text.isdecimal():
                texts[name] = str(resume.step)
            elif step_named(Path(text).name):
                texts[name] = str(Path(text).with_name(resume.path.name))
    return texts if not own or (texts and own not in folder.trackers) else {own: usual[own], **texts}


def trackers_for_start(folder: Folder, initial: Iterable[Step], *, new_job: bool) -> dict[str, str]:
    """The trackers that stay when there is nothing to resume: those that lead to the user's initial weights."""
    texts = {}
    for name, (text, *_) in folder.trackers.items():
        # DeepSpeed allows any tag, and one that is no step of ours is not ours to drop.
        if not new_job and text in folder.folders and not step_named(text):
            texts[name] = text
    if RELEASE in folder.folders and NUMBER_TRACKER in folder.trackers:
        texts[NUMBER_TRACKER] = RELEASE
    if numbers := [step.number for step in initial]:
        texts[NUMBER_TRACKER] = str(max(numbers))
    return texts
