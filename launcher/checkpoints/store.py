"""A job's dealings with its checkpoint folder, from launch to finish.

Nothing changes on disk until an attempt begins. Then steps move oldest first, each by one rename, and the record is
written after them. So wherever the launcher is killed, the same line does the rest, and any other finds the old job's
newest step or stops.
"""

import os
import threading
from dataclasses import replace
from pathlib import Path

from launcher.checkpoints import record as records
from launcher.checkpoints import tidying
from launcher.checkpoints.folder import AskPeers, Choice, Disks, Folder, Resume
from launcher.checkpoints.intent import Intent, is_new_job, some_of
from launcher.checkpoints.names import (
    EXAMPLES,
    NUMBER_TRACKER,
    RECORD,
    Step,
    enclosing_step,
    step_named,
    tracked_number,
)
from launcher.checkpoints.record import Record
from launcher.errors import ConfigError, LaunchError
from launcher.log import logger


def preview(folder: Path) -> Choice:
    """What a resume would take and skip on this node's disk. Changes nothing."""
    disks = _alone(folder)
    return Folder(disks, _load(disks)[0] or Record()).choose()


def already_finished(folder: Path, launch_id: str) -> bool:
    try:
        record, _ = _load(_alone(folder))
    except LaunchError:
        return False
    return record is not None and record.finished and record.launch_id == launch_id


class JobStore:
    """`ask_peers` has each train node with another disk run `serve` on a request, and returns their answers."""

    def __init__(self, folder: Path, ask_peers: AskPeers) -> None:
        self._disks = Disks(Path(os.path.abspath(folder)), ask_peers)
        self._lock = threading.Lock()
        self._intent = Intent("")
        self._record = Record()
        self._saved = ""
        self._trouble = ""
        self._recorded = False  # Whether a sound record tells this folder's history.
        self._begun = False
        self._new_job = False
        self._roll_back: Resume | None = None

    def open(self, intent: Intent) -> int | None:
        """Decide what this launch is. Returns the attempts begun under its id, or None if it has finished."""
        with self._lock:
            found, self._recorded = _load(self._disks)
            self._intent, self._record = intent, found or Record()
            record = self._record
            if record.finished and record.launch_id == intent.launch_id:
                return None
            folder = self._look()
            if intent.resume_from is not None and intent.flag_is_due(found):
                self._roll_back = self._find(folder, intent.resume_from)
            has_progress = record.newest is not None or folder.choose().resume is not None
            has_steps = not all(map(folder.is_spared, folder.steps))
            self._new_job = is_new_job(intent, found, self._disks.path, has_steps=has_steps, has_progress=has_progress)
            if self._recorded and has_progress and not self._new_job:
                if changes := record.changes(intent.description):
                    logger.warning("changed since this job last ran: %s", some_of(changes, limit=30))
                if intent.start_over and not (intent.resume or intent.resume_from):
                    logger.info("the settings say to start over, but this job is unfinished, so it resumes")
            if record.launch_id != intent.launch_id:
                record.launch_id, record.attempts, record.flags_used, record.withdrawn = intent.launch_id, 0, [], []
            return record.attempts

    def begin_attempt(self, number: int, known_step: int | None) -> Resume | None:
        """Make the folder ready, while no trainer runs. `known_step` is the newest that the workers remember."""
        with self._lock:
            if known_step is not None and not self._recorded:
                # The workers show that this launch is under way, and that it is only the record that is lost.
                self._new_job, self._roll_back = False, None
            folder = self._look()
            if self._new_job:
                resume, unwanted = None, folder.steps
            elif resume := self._roll_back:
                inside = resume.path.parent == self._disks.path
                unwanted = [step for step in folder.steps if step.number > resume.step or not inside]
            else:
                self._review(folder)
                resume, skipped = folder.choose()
                self._refuse_to_lose(folder, Choice(resume, skipped), known_step)
                unwanted = sorted(skipped)
                for step in unwanted[-5:]:
                    logger.warning("skipping %s: %s", self._disks.path / step.name, skipped[step])
            if known_step is not None and (self._new_job or self._roll_back):
                self._record.withdrawn = [*self._record.withdrawn, known_step]
            resume, trackers = self._tidy(folder, resume, unwanted)
            self._enter(number, resume)
            self._point(folder, resume, trackers)
            self._commit()
            if resume and not all(answer["fits"] for answer in self._disks.ask("measure", step=resume.path.name)):
                logger.warning("%s has no room for another checkpoint like %s", self._disks.path, resume.path.name)
            return resume

    def newest_step(self) -> int | None:
        """The newest complete step so far, noted in the record. Safe to call while the trainer writes."""
        with self._lock:
            record = self._record
            if self._new_job or self._roll_back:
                return self._roll_back.step if self._roll_back else None
            try:
                folder = self._look()
                self._review(folder)
                resume, _ = folder.choose(above=-1 if record.newest is None else record.newest)
                if resume and (step := step_named(resume.path.name)):
                    record.note(step.number, len(folder.listing(step).paths))
                if self._begun and (record.dump() != self._saved or not folder.has_record):
                    self._save(create=False)
            except LaunchError as error:
                self._complain(error)
            return record.newest

    def finish(self) -> None:
        self.newest_step()
        with self._lock:
            self._record.finished = True
            try:
                self._save()
                # Left behind, our tracker would disown the later steps in a copy of the folder that has no record.
                if self._record.planted and (resume := (folder := self._look()).choose().resume):
                    self._point(folder, resume, tidying.trackers_for_resume(folder, resume))
            except LaunchError as error:
                logger.warning("the job has finished, but its record may not say so: %s", error)

    def _look(self) -> Folder:
        return Folder(self._disks, self._record)

    def _find(self, folder: Folder, wanted: str) -> Resume:
        """The checkpoint that --resume-from names. The user's word outweighs the tracker and the record."""
        disks = self._disks
        if wanted.isdecimal():
            step = next((step for step in folder.steps if step.number == int(wanted)), None)
        elif not (step := step_named(wanted.rstrip("/"))):
            path = Path(os.path.abspath(os.path.expanduser(wanted)))
            if not (found := enclosing_step(path) or enclosing_step(path.resolve())):
                raise ConfigError(f"--resume-from {wanted}: give a step's number, or a folder named like {EXAMPLES}")
            step = found[1]
            if Path(found[0]).resolve() != (disks.path / step.name).resolve():
                disks = disks.at(Path(found[0].parent))
        source = Folder(disks, Record())
        if step is None or step not in source.steps:
            present = some_of([step.name for step in reversed(source.steps)]) or "no step"
            raise ConfigError(f"--resume-from {wanted}: there is no such checkpoint; {disks.path} holds {present}")
        if fault := source.fault(step):
            raise ConfigError(f"--resume-from {wanted}: {disks.path / step.name} is not complete: {fault}")
        return source.resume(step)

    def _review(self, folder: Folder) -> None:
        """Take back the newest step if it only looked whole: it has gained files since, and is torn now."""
        record = self._record
        step = next((step for step in folder.steps if step.number == record.newest), None)
        if step and record.newest_files is not None and folder.ceiling(step) != step.number:
            files = len(folder.listing(step).paths)
            if files > record.newest_files:
                record.note(*((record.earlier, None) if folder.fault(step) else (step.number, files)))

    def _refuse_to_lose(self, folder: Folder, choice: Choice, known_step: int | None) -> None:
        record, path = self._record, self._disks.path
        found = choice.resume.step if choice.resume else -1
        had = -1 if record.newest is None else record.newest
        torn = [f"{step.name}: {why}" for step, why in choice.skipped.items() if not folder.is_spared(step)]
        known = -1 if known_step is None or known_step in record.withdrawn else known_step
        tracked = folder.tracked(NUMBER_TRACKER) or -1
        # What this master saw for itself it may fall back from. What only the workers saw, it is missing.
        if known > (max(found, had) if self._begun else found):
            left = f"only step {found}" if choice.resume else "no usable checkpoint"
            cause = f"the workers remember step {known}, but {path} has {left}"
        elif choice.resume:
            if found < had:
                logger.warning("step %d was complete and is no longer usable; going back to step %d", had, found)
            return
        elif max(had, tracked) >= 0:
            cause = f"this job had completed step {max(had, tracked)}, but {path} has no usable checkpoint now"
        elif len(torn) > (1 if self._recorded else 0):
            # One torn step is a first save that was cut short. With more, the trainer had got past a save.
            cause = f"{path} has checkpoints, but none is complete"
        else:
            return
        details = f" ({some_of(torn, '; ', 3)})" if torn else ""
        raise LaunchError(
            f"{cause}{details}. Stopping, so that no training is lost unasked: restore the checkpoint or mount its"
            " disk, choose one with --resume-from, or start a new job with --fresh"
        )

    def _tidy(
        self, folder: Folder, resume: Resume | None, unwanted: list[Step]
    ) -> tuple[Resume | None, dict[str, str]]:
        """Clear away `unwanted`. Returns the resume point as it now lies, and what the trackers must say."""
        disks, intent = self._disks, self._intent
        initial = set()
        if disks.path.resolve() in map(Path.resolve, intent.spared):
            initial = tidying.initial_steps(folder, self._record, new_job=self._new_job)
        loaded = initial | tidying.loaded_steps(disks.path, folder, intent.spared)
        outside = resume if resume and resume.path.parent != disks.path else None
        if outside and step_named(outside.path.name) in loaded:
            raise ConfigError(f"cannot resume from {outside.path}: the YAML loads its namesake in {disks.path}")
        names = [step.name for step in unwanted if step not in loaded]
        if resume:
            trackers = tidying.trackers_for_resume(folder, resume)
        else:
            trackers = tidying.trackers_for_start(folder, initial, new_job=self._new_job)
            names += [name for name in folder.trackers if name not in trackers]
        if self._new_job and intent.clean:
            if names:
                logger.warning("clean_old_ckpt=1: deleting %s from %s", some_of(names), disks.path)
            disks.ask("delete", names=names)
        elif names:
            logger.warning("moved %s to %s", some_of(names), tidying.set_aside(disks, names))
        if outside:
            # Under its usual name, the trainer's own search finds it, and so does every later attempt.
            tidying.bring_in(disks, outside.path)
            resume = replace(outside, path=disks.path / outside.path.name)
        counted = [resume.path.name] if resume and self._roll_back else []
        self._spare(sorted(loaded.intersection(unwanted)), no_longer=[*names, *counted])
        return resume, trackers

    def _spare(self, steps: list[Step], no_longer: list[str]) -> None:
        spared = self._record.spared
        for name in no_longer:
            spared.pop(name, None)
        for step in steps:
            if step.name not in spared:
                logger.warning("%s does not count as this job's, but stays because the YAML loads it", step.name)
            answers = self._disks.ask("measure", step=step.name)
            spared[step.name] = sorted({stamp for answer in answers for stamp in answer["stamps"]})

    def _enter(self, number: int, resume: Resume | None) -> None:
        record, intent = self._record, self._intent
        record.note(resume.step if resume else None)
        record.attempts, record.finished, record.digests = number + 1, False, record.digest(intent.description)
        if intent.flag and intent.flag not in record.flags_used:
            record.flags_used.append(intent.flag)

    def _point(self, folder: Folder, resume: Resume | None, trackers: dict[str, str]) -> None:
        record = self._record
        present = {tracked_number(text) for name in trackers for text in folder.trackers.get(name, ())}
        if not (resume and trackers and present.issubset(record.planted)):
            record.planted = []
        elif resume.step not in record.planted:
            # Recorded first: taken for the trainer's, this tracker would disown every later step.
            record.planted = [*record.planted, resume.step]
            self._save()
        if resume:
            self._disks.ask("repoint", step=resume.path.name)
        for name, text in trackers.items():
            self._disks.ask("write", name=name, text=text, create=True)

    def _commit(self) -> None:
        try:
            self._save()
        except LaunchError as error:
            # Without its record, a job's checkpoints would pass for an earlier job's, and be removed. A restart
            # loses only its count.
            if not self._begun:
                raise
            self._complain(error)
        self._begun, self._recorded, self._new_job, self._roll_back = True, True, False, None

    def _save(self, *, create: bool = True) -> None:
        text = self._record.dump()
        self._disks.ask("write", name=RECORD, text=text, create=create)
        self._saved = text

    def _complain(self, error: LaunchError) -> None:
        if str(error) != self._trouble:
            self._trouble = str(error)
            logger.warning("%s", error)


def _alone(folder: Path) -> Disks:
    return Disks(Path(os.path.abspath(folder)), lambda request: [])


def _load(disks: Disks) -> tuple[Record | None, bool]:
    """The record, and whether it is sound. Each disk has a copy, so that a master with a new disk finds one."""
    texts = [answer["text"] for answer in disks.ask("read_record") if answer["text"] is not None]
    for text in texts:
        if record := records.parse(text, disks.path):
            return record, True
    return Record() if texts else None, False
