"""A job's dealings with its checkpoint folder, from launch to finish. Nothing changes until an attempt begins."""

import os
import re
import threading
from dataclasses import replace
from pathlib import Path

from launcher.checkpoints import trackers
from launcher.checkpoints.decide import Decision, Resume, Situation, decide, review
from launcher.checkpoints.disk import NewestSave
from launcher.checkpoints.fallback import Death, Fallback, missed_file
from launcher.checkpoints.judge import Judge
from launcher.checkpoints.names import KEPT, Save
from launcher.checkpoints.operations import Delete
from launcher.checkpoints.options import ResumeOptions, is_new_job
from launcher.checkpoints.own_files import OwnFiles
from launcher.checkpoints.record import Record
from launcher.checkpoints.recovery import recover
from launcher.checkpoints.roll_back import find_save, last_good_save, links_to_keep
from launcher.checkpoints.room import Room, lack_of_room, measure_room
from launcher.checkpoints.set_aside import make_room
from launcher.checkpoints.snapshot import AskPeers, Disks, Snapshot, series_of
from launcher.checkpoints.stored_record import load_record
from launcher.checkpoints.unknown import unknown_saves
from launcher.checkpoints.watch import Seen, Watch
from launcher.errors import LaunchError
from launcher.log import logger
from launcher.wording import some_of

MOST_SERIES = 200
NOT_EMPTY = re.compile("not empty|non-?empty|already exists", re.IGNORECASE)
DISK_FULL = re.compile("No space left on device|Disk quota exceeded")


def preview(folder: Path, options: ResumeOptions | None = None) -> Decision:
    """What a launch would do, as far as this node's disk shows. Changes nothing."""
    store = JobStore(folder, lambda request: [])
    store.open(options or ResumeOptions(os.urandom(6).hex()), quiet=True)
    return store.preview()


class JobStore:
    """`ask_peers` has each train node with another disk serve a request, and returns their answers."""

    def __init__(self, folder: Path, ask_peers: AskPeers) -> None:
        self.record = Record()
        self.workers = ""  # for the record
        self.path = Path(os.path.abspath(folder))
        self._disks = Disks(self.path, ask_peers)
        self.own_files = OwnFiles(self._disks)
        self._full_in_a_row = 0
        self._mutex = threading.RLock()
        self._options = ResumeOptions("")
        self._situation = Situation()
        self._fallback = Fallback()
        self._undo_fallback = True
        self._watch: Watch | None = None
        self._seen = Seen(None)
        self._last_warning = ""

    @property
    def keeps_filling_its_disk(self) -> bool:
        """After the first time, what could be cleaned up has been."""
        return self._full_in_a_row > 1

    def newest_request(self) -> NewestSave:
        return NewestSave(self.path, self._options.search.pattern, self._options.search.folders)

    def room(self) -> Room:
        with self._mutex:
            return measure_room(self._disks, self._look())

    def open(self, options: ResumeOptions, *, quiet: bool = False, is_ours: bool = False) -> int | None:
        """Decide what this launch is. Returns the attempts begun under its id, or None if it has finished.

        `is_ours` says that its trainer is running already, and made all the saves that are there.
        """
        with self._mutex:
            found, recorded = load_record(self._disks)
            record = self.record = found or Record()
            if record.finished and record.launch_id == options.launch_id:
                return None
            if quiet and not options.search.pattern:
                options = replace(options, search=replace(options.search, pattern=record.pattern))
            self._options, snapshot = options, self._look(options)
            is_due = options.resume_from is not None and options.flag_is_due(found)
            roll_back = find_save(snapshot, options.resume_from or "") if is_due else None
            judge = Judge(snapshot)
            # Only a job that the settings would end needs this, and it may mean reading every save.
            is_asked = options.start_over or (recorded and not quiet)
            has_progress = record.newest is not None or (is_asked and judge.choose().save is not None)
            has_saves = not all(map(judge.is_protected, snapshot.saves)) or KEPT in snapshot.entries
            new_job = not is_ours and is_new_job(
                options, found, self.path, has_saves=has_saves, has_progress=has_progress
            )
            # With nothing of an earlier job to clear away, there is still what only looks like its saves to heed.
            new_job &= has_saves or options.fresh or options.start_over or found is not None
            self._situation = Situation(recorded=recorded, new_job=new_job, roll_back=roll_back)
            changes = record.changes(options.description)
            if recorded and has_progress and not new_job and not quiet:
                if changes:
                    logger.warning("changed since this job last ran: %s", some_of(changes, limit=30))
                if options.start_over and not (options.resume or options.resume_from):
                    logger.info("the settings say to start over, but this job is unfinished, so it resumes")
            if changes or new_job:
                record.total = record.epoch_steps = None
            if record.launch_id != options.launch_id:
                record.launch_id, record.attempts, record.flags_used, record.withdrawn = options.launch_id, 0, [], []
            return record.attempts

    def learn(self, options: ResumeOptions) -> None:
        """Of a trainer that was seen only once it ran."""
        with self._mutex:
            self._options = options

    def preview(self) -> Decision:
        """Where a save must first be brought back, only that is shown."""
        with self._mutex:
            snapshot = self._look_anew()
            recovery, situation = recover(snapshot, {}, end_fallback=self._undo_fallback), self._situation
            if recovery.path and not (situation.new_job or situation.roll_back):
                resume = Resume(recovery.record.newest or 0, snapshot.path / recovery.path, "brought back")
                return Decision(recovery.record, resume=resume, operations=recovery.operations)
            return decide(snapshot, self._options, situation)

    def would_change(self) -> bool:
        """Whether an attempt that is under way would have begun otherwise, had the present options been known."""
        decision, told = self.preview(), self._watch.resume if self._watch else None
        is_idle = all(isinstance(operation, Delete) and not operation.paths for operation in decision.operations)
        return bool(decision.refusal) or decision.save != told or not (is_idle or self._watch)

    def begin_attempt(self, number: int, known_step: int | None) -> Resume | None:
        """Make the folder ready, while no trainer runs. `known_step` is the newest that the workers remember."""
        with self._mutex:
            if known_step is not None and not self._situation.recorded:
                # The workers show that this launch is under way, and that it is only the record that is lost.
                self._situation = replace(self._situation, new_job=False, roll_back=None)
            situation = self._situation = replace(self._situation, known_step=known_step)
            decision = self._settle()
            # On a full disk, links to the save would hold the room that the trainer's rotation frees.
            self._enter(number, decision.save, protect=not situation.disk_full)
            return decision.resume and replace(decision.resume, epoch_steps=self.record.epoch_steps)

    def adopt_attempt(self, number: int) -> None:
        """For one that began from nothing before its folder was known."""
        with self._mutex:
            self.record.note(None)
            if not self.record.searched:
                unknown = unknown_saves(self._look())
                self.record.unknown, self.record.searched = {path: save.stamp for path, save in unknown.items()}, True
            self._enter(number, None, protect=False)

    def look(self) -> Seen:
        """Safe to call while the trainer writes."""
        with self._mutex:
            situation = self._situation
            if situation.new_job or situation.roll_back:
                return Seen(situation.roll_back[1].step if situation.roll_back else None)
            try:
                self._follow(self._look())
            except LaunchError as error:
                self._warn_once(error)
            return replace(self._seen, step=self.record.newest)

    def note_resumed(self) -> None:
        """The trainer's output has shown it."""
        with self._mutex:
            self._seen = replace(self._seen, resumed=True)
            self._fallback = self._fallback.after_progress()
            self.record.end_fallback()
            try:
                self.own_files.unprotect()
            except LaunchError as error:
                self._warn_once(error)

    def note_failure(self, error: str, signature: str, *, stepped: bool, reached: int | None = None) -> None:
        """The trainer failed or hung. `stepped` says that it had printed a step.

        `reached` is the last step that was printed by the latest attempt that began from nothing.
        """
        with self._mutex:
            self._situation = replace(self._situation, disk_full=bool(DISK_FULL.search(error)))
            self._full_in_a_row = self._full_in_a_row + 1 if self._situation.disk_full else 0
            self.own_files.trainer_wants_empty |= bool(NOT_EMPTY.search(error))
            save = self._watch.resume if self._watch else None
            if stepped or self._seen.saved or not save:
                self._fallback = self._fallback.after_progress()
                return
            snapshot = self._look()
            rejected = {save.path: f"attempts from it keep dying before their first step: {error}"}
            has_older = bool((older := Judge(snapshot, rejected).choose().save) and older.step < save.step)
            if not has_older and (name := missed_file(snapshot, save, error, reached)):
                self.record.note(None)
                self._situation = replace(self._situation, rejected={save.path: f"the trainer misses {name} in it"})
                return
            self._fallback, move = self._fallback.after(
                Death(save.step, save.name, error, signature), has_older=has_older
            )
            self._undo_fallback = move == "undo"
            if move == "back":
                self._situation = replace(self._situation, rejected=rejected, fall_back=True)

    def roll_back_below(self, step: int) -> int | None:
        """As --resume-from would."""
        with self._mutex:
            save = last_good_save(snapshot := self._look(), step)
            if not save or (save.step == step and save == (self._watch and self._watch.resume)):
                return None
            self._situation = replace(self._situation, roll_back=find_save(snapshot, str(save.step)))
            return save.step

    def keep_below(self, step: int) -> Path | None:
        """Put the save that a rollback would choose out of reach of the trainer's rotation. Returns its place."""
        with self._mutex:
            self._disks.apply(*(links := links_to_keep(self._look(), step, self.own_files.home)))
            return next((self.path / one.place for one in links if (self.path / one.place).exists()), None)

    def undo_attempt(self) -> None:
        """After a trainer that began below the resume point: set its saves aside, and bring back what it removed."""
        with self._mutex:
            assert self._watch
            snapshot, told = self._look(), self._watch.resume
            new = {save.path: "the trainer saved it after starting too low" for save in self._watch.new_saves(snapshot)}
            if told:
                new.pop(told.path, None)
                self.record.note(told.step)
            self._watch, self._situation = None, replace(self._situation, rejected=new, known_step=None)
            self._settle()
            self._commit()

    def finish(self, *, complete: bool = True) -> None:
        """A job that is not `complete` is resumed by the next launch, whatever the settings say."""
        self.look()
        with self._mutex:
            self.record.finished = complete
            self.record.end_fallback()
            try:
                self.own_files.move_in()
                self.own_files.unprotect()
                self.own_files.save(self.record)
                judge = Judge(self._look())
                if (save := judge.choose().save) and judge.tracked(save) is None and judge.snapshot.trackers:
                    self._disks.apply(*trackers.point(judge, save).operations)
            except LaunchError as error:
                logger.warning("the job has finished, but its record may not say so: %s", error)

    def close(self, *, all_stopped: bool = True) -> None:
        """At the end of a launch, when no trainer runs: leave every save under its own name."""
        with self._mutex:
            if self._situation.begun:
                try:
                    self._undo_fallback = True
                    self._recover()
                    self.record.workers *= not all_stopped
                    self.own_files.save(self.record, create=False)
                except LaunchError as error:
                    self._warn_once(error)

    def _look(self, options: ResumeOptions | None = None) -> Snapshot:
        return Snapshot(self._disks, (options or self._options).search, self.record)

    def _look_anew(self) -> Snapshot:
        """A foreign save that the trainer has written anew is the job's."""
        snapshot, foreign = self._look(), self.record.foreign
        saves = [save for save in snapshot.all_saves.values() if save.path in foreign]
        self.record.foreign = {
            save.path: foreign[save.path] for save in saves if snapshot.last_written(save) == foreign[save.path]
        }
        return snapshot

    def _recover(self) -> Snapshot:
        self.own_files.move_in()
        snapshot = self._look_anew()
        recovery = recover(snapshot, self._situation.rejected, end_fallback=self._undo_fallback)
        self._disks.apply(*recovery.operations)
        if recovery.path:
            logger.warning("%s is back in %s", recovery.path, self.path)
        self.record, self.own_files.protects, self._undo_fallback = recovery.record, False, False
        return self._look()

    def _settle(self) -> Decision:
        decision = decide(self._recover(), self._options, self._situation)
        if decision.refusal:
            raise decision.refusal
        for warning in decision.warnings:
            logger.warning("%s", warning)
        self._disks.apply(*decision.operations)
        self.record = decision.record
        return decision

    def _enter(self, number: int, save: Save | None, *, protect: bool) -> None:
        record, options = self.record, self._options
        record.is_changed = bool(record.changes(options.description))
        record.attempts, record.finished, record.digests = number + 1, False, record.digest(options.description)
        record.workers = self.workers
        if options.flag and options.flag not in record.flags_used:
            record.flags_used.append(options.flag)
        self._commit()
        snapshot = self._look()
        self._watch, self._seen = Watch(snapshot, save), Seen(record.newest)
        if save:
            self._say_if_short_of_room(snapshot, save)
        if save and protect:
            self.own_files.protect(snapshot, save)
        if self.own_files.must_be_outside(snapshot):
            self.own_files.move_out()

    def _follow(self, snapshot: Snapshot) -> None:
        record, watch, seen, judge = self.record, self._watch, self._seen, Judge(snapshot)
        if not watch or seen.lower:
            return
        if not seen.resumed and (lower := watch.lower_save(snapshot)):
            self._seen = replace(seen, lower=snapshot.path / lower.path)
            return
        if new := watch.new_saves(snapshot):
            record.first_seen = new[0].step if record.first_seen is None else record.first_seen
            if watch.went_on_past(record.newest, new[-1]):
                record.shapes = {}  # the recorded save does not show what a whole one holds
        review(judge, record)
        # A file that keeps its name may not tell its step.
        has_one_name = watch.resume and watch.resume.name == watch.resume.pattern
        is_rewritten = bool(watch.resume and not seen.resumed and watch.was_rewritten(snapshot, watch.resume))
        if has_one_name and is_rewritten:
            self._seen = seen = replace(seen, saved=True)
        if save := judge.choose(above=-1 if record.newest is None else record.newest).save:
            record.note(save.step, len(snapshot.listing(save).paths))
            self._full_in_a_row = 0
            record.shapes[str(save.step)] = judge.shape(save)
            record.written = sorted({*record.written, series_of(save)})[-MOST_SERIES:]
            record.end_fallback()
            is_proof = bool(watch.resume) and not seen.saved and (has_one_name or not is_rewritten)
            if watch.resume and not (seen.saved or seen.resumed or is_proof):
                logger.warning("the trainer saved step %d again, so it may not have resumed", watch.resume.step)
            self._seen = replace(seen, saved=True, resumed=seen.resumed or is_proof)
            self.own_files.unprotect()
            for room in make_room(snapshot, record, save):
                logger.warning("to make room in %s: %s, which this job left unfinished", snapshot.path, room)
                self._disks.apply(Delete([str(self.own_files.home / path) for path in room.paths]))
            self._say_if_short_of_room(snapshot, save)
        if self.own_files.is_outside and not self.own_files.must_be_outside(snapshot):
            self.own_files.move_in()
        if not self.own_files.is_saved(record) or not snapshot.has_record:
            self.own_files.save(self.record, create=False)

    def _say_if_short_of_room(self, snapshot: Snapshot, save: Save) -> None:
        self._seen = replace(self._seen, lack_of_room=lack_of_room(snapshot, save))
        if warning := self._seen.lack_of_room:
            self._warn_once(warning)

    def _commit(self) -> None:
        try:
            self.own_files.save(self.record)
        except LaunchError as error:
            # Without its record, a job's checkpoints would pass for an earlier job's, and be removed. A restart
            # loses only its count.
            if not self._situation.begun:
                raise
            self._warn_once(error)
        self._situation = Situation(recorded=True, begun=True)

    def _warn_once(self, error: object) -> None:
        if str(error) != self._last_warning:
            self._last_warning = str(error)
            logger.warning("%s", error)
