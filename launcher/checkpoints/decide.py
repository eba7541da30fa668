"""What a launch does to the checkpoint folder before an attempt: a snapshot in, operations out.

Saves move oldest first, each by one rename, and the record is written after them. So wherever the launcher is killed,
the same command finishes the work, and any other finds the old job's newest save or stops.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from launcher.checkpoints import refusals, trackers
from launcher.checkpoints.judge import Choice, Judge
from launcher.checkpoints.layouts import generic, megatron
from launcher.checkpoints.layouts.base import Doubt
from launcher.checkpoints.names import KEPT, SET_ASIDE, Save, some_of
from launcher.checkpoints.operations import Delete, Link, Move, Operation, Write
from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.record import Record
from launcher.checkpoints.snapshot import MAIN_NAMES, UNNUMBERED, Snapshot
from launcher.checkpoints.unknown import unknown_saves
from launcher.errors import ConfigError, LaunchError

INITIAL = "it holds the initial weights"


@dataclass(frozen=True)
class Resume:
    step: int
    path: Path
    layout: str
    entries: tuple[str, ...] = ()  # the names in it
    epoch_steps: int | None = None  # where the trainer has printed that


@dataclass(frozen=True)
class Situation:
    """What the launch knows, beyond the folder and its settings."""

    recorded: bool = False  # a sound record tells this folder's history
    begun: bool = False  # this master has begun an attempt
    new_job: bool = False
    roll_back: tuple[Snapshot, Save] | None = None
    known_step: int | None = None  # the newest that the workers remember
    rejected: Mapping[str, str] = field(default_factory=dict)  # saves that the trainer has shown to be no good
    fall_back: bool = False  # the rejected save may yet be whole, and comes back if the one before fares no better
    disk_full: bool = False


@dataclass
class Decision:
    record: Record
    save: Save | None = None
    resume: Resume | None = None
    skipped: dict[Save, str] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusal: LaunchError | None = None  # then nothing is to be done


def decide(snapshot: Snapshot, options: ResumeOptions, situation: Situation) -> Decision:
    decision = Decision(deepcopy(snapshot.record))
    initial = _initial_saves(snapshot, options, new_job=situation.new_job)
    judge = Judge(snapshot, {**situation.rejected, **{save.path: INITIAL for save in initial}})
    unknown = unknown_saves(snapshot)
    try:
        refusals.require_one_series(snapshot)
        source, unwanted = _choose(decision, judge, options, situation, unknown)
        _clear_away(decision, judge, options, situation, source, unwanted, initial)
    except LaunchError as error:
        return Decision(snapshot.record, skipped=decision.skipped, refusal=error)
    record = decision.record
    if situation.new_job or situation.roll_back or record.finished or not record.searched:
        record.foreign = sorted({*snapshot.all_saves} - {save.path for save in snapshot.saves})
        record.unknown, record.searched = unknown, True
    if situation.known_step is not None and (situation.new_job or situation.roll_back):
        record.withdrawn = [*record.withdrawn, situation.known_step]
    record.note(decision.save.step if decision.save else None)
    if decision.save:
        record.shapes[str(decision.save.step)] = source.shape(decision.save)
    record.pattern, record.resumed, record.first_seen = snapshot.search.pattern, record.newest, None
    return decision


def recover(
    snapshot: Snapshot, *, end_fallback: bool, rejected: Mapping[str, str] | None = None
) -> tuple[Record, list[Operation]]:
    """Bring back the save that the trainer removed before it had a newer one, or that an older one replaced in vain."""
    record = deepcopy(snapshot.record)
    moves: dict[str, str] = {}
    texts: dict[str, str] = {}
    step = None
    if end_fallback and record.passed_over is not None:
        step, moves, texts = record.passed_over, record.undo_moves, record.undo_trackers
        record.end_fallback()
    elif save := _whole_kept_save(snapshot):
        step, moves = record.resumed, {f"{KEPT}/{path}": path for path in parts_of(snapshot, save)}
    cleanup: list[Operation] = [Delete([KEPT])] if KEPT in snapshot.entries else []
    is_rejected = any(path in (rejected or {}) for path in moves.values())
    if step is None or is_rejected or Judge(snapshot, rejected).choose(above=step - 1).save:
        return record, cleanup
    record.note(step)
    in_the_way = _set_aside(snapshot, moves.values())
    return record, [Move(in_the_way), Move(moves), *(Write(path, text) for path, text in texts.items()), *cleanup]


def review(judge: Judge, record: Record) -> None:
    """Take back the newest step if it only looked whole: it has gained files since, and is incomplete now."""
    save = next((save for save in reversed(judge.snapshot.saves) if save.step == record.newest), None)
    if save and record.newest_files is not None and judge.tracked(save) != save.step:
        files = len(judge.snapshot.listing(save).paths)
        if files > record.newest_files:
            record.note(*((record.earlier, None) if judge.fault(save) else (save.step, files)))
            record.shapes |= {str(save.step): judge.shape(save)} if record.newest == save.step else {}


def parts_of(snapshot: Snapshot, save: Save) -> list[str]:
    return [
        *(f"{os.path.relpath(other.path, snapshot.path)}/{save.name}" for other in snapshot.companions(save)),
        save.path,
    ]


def make_room(snapshot: Snapshot, record: Record, like: str, *, disk_full: bool = False) -> list[Operation]:
    """For another save as large as the one at `like`."""
    if not record.unfinished or (not disk_full and snapshot.has_room_for(like)):
        return []
    unfinished, record.unfinished = record.unfinished, []
    return [Delete(unfinished)]


def _whole_kept_save(snapshot: Snapshot) -> Save | None:
    if KEPT not in snapshot.entries:
        return None
    judge = Judge(snapshot.at(KEPT, deep=True))
    return next((save for save in judge.snapshot.saves if isinstance(judge.fault(save), Doubt | None)), None)


def _choose(
    decision: Decision, judge: Judge, options: ResumeOptions, situation: Situation, unknown: Mapping[str, int]
) -> tuple[Judge, list[Save]]:
    """Sets the save to resume from. Returns the judge of the folder that it lies in, and the saves that must go."""
    snapshot = judge.snapshot
    if situation.new_job:
        decision.record.unfinished = []
        return judge, snapshot.saves
    if situation.roll_back:
        source, save = situation.roll_back
        decision.save = save
        if source.path != snapshot.path:
            return Judge(source), snapshot.saves
        return judge, [other for other in snapshot.saves if other.step > save.step or other.step == UNNUMBERED]
    review(judge, decision.record)
    decision.save, decision.skipped = choice = judge.choose()
    refusals.require_known_saves(snapshot, options, decision.save, unknown, recorded=situation.recorded)
    incomplete = {save: why for save, why in choice.skipped.items() if why != INITIAL and not judge.is_protected(save)}
    lost = refusals.refuse_to_lose(
        judge,
        decision.record,
        Choice(choice.save, incomplete),
        situation.known_step,
        recorded=situation.recorded,
        begun=situation.begun,
    )
    decision.warnings += [f"skipping {snapshot.path / save.path}: {why}" for save, why in [*incomplete.items()][:5]]
    decision.warnings += [lost] if lost and not situation.fall_back else []
    rejected = [save for save in snapshot.saves if save.path in situation.rejected]
    return judge, sorted({*choice.skipped, *rejected})


def _clear_away(
    decision: Decision,
    judge: Judge,
    options: ResumeOptions,
    situation: Situation,
    source: Judge,
    unwanted: list[Save],
    initial: set[Save],
) -> None:
    """Leave the folder so that a trainer's own search finds the resume point, and old and new shards never mix."""
    snapshot, record, save = judge.snapshot, decision.record, decision.save
    loaded = initial | _loaded_saves(snapshot, options.protected)
    gone = [one for one in unwanted if one not in loaded]
    pointing = trackers.point(judge, save, source) if save else trackers.reset(judge, initial, situation.new_job)
    paths = [*(path for one in gone for path in _present_parts(snapshot, one)), *pointing.unwanted]
    paths += _orphaned_parts(snapshot, save, gone)
    moves: dict[str, str] = {}
    # A subfolder's saves may be anybody's, until this launcher has seen a job write there or is told where they are.
    is_ours = record.searched or snapshot.search.pattern or snapshot.search.folders
    if (
        situation.new_job
        and options.clean
        and all(is_ours or (not one.folder and one.pattern in MAIN_NAMES) for one in gone)
    ):
        decision.operations.append(Delete(paths))
        decision.warnings += [f"clean_old_ckpt=1: deleting {some_of(paths)} from {snapshot.path}"] * bool(paths)
    elif moves := _set_aside(snapshot, paths):
        decision.operations.append(Move(moves))
        decision.warnings.append(f"moved {some_of(paths)} to {snapshot.path / os.path.dirname(moves[paths[-1]])}")
    if save and source is not judge:
        if save.path in {one.path for one in loaded}:
            raise ConfigError(f"cannot resume from {source.snapshot.path / save.path}: the job loads its namesake here")
        decision.operations.append(_bring_in(snapshot, source.snapshot, save))
    decision.operations += pointing.operations
    record.own_trackers = []
    _protect(decision, snapshot, loaded.intersection(unwanted) - {*_named(snapshot, options.initial)}, no_longer=paths)
    if save:
        if situation.roll_back:
            record.protected.pop(save.path, None)
        names = {path.partition("/")[0] for path in source.snapshot.listing(save).paths}
        decision.resume = Resume(save.step, snapshot.path / save.path, source.layout(save).name, tuple(sorted(names)))
    cut = _left_unfinished(judge, decision.skipped, situation)
    record.unfinished += [moves[path] for path in (parts_of(snapshot, cut) if cut else ()) if path in moves]
    if situation.fall_back:
        _remember_undo(snapshot, record, moves, situation.rejected)
    if like := save or cut:
        room = make_room(snapshot, record, like.path, disk_full=situation.disk_full)
        decision.operations += room
        decision.warnings += [f"to make room in {snapshot.path}: {one}, which this job left unfinished" for one in room]


def _left_unfinished(judge: Judge, skipped: Mapping[Save, str], situation: Situation) -> Save | None:
    """The save that this job's trainer was writing when it died."""
    record = judge.snapshot.record
    if not situation.recorded or record.finished or not skipped:
        return None
    save = max(skipped)
    was_whole = UNNUMBERED < save.step <= max([record.newest or 0, *record.withdrawn])
    fault = judge.fault(save)
    is_unsure = not fault or (isinstance(fault, Doubt) and judge.layout(save) is generic.LAYOUT)
    is_tracked = (judge.tracked(save) or 0) >= save.step > UNNUMBERED
    return None if was_whole or is_unsure or is_tracked or save.path in situation.rejected else save


def _remember_undo(snapshot: Snapshot, record: Record, moves: Mapping[str, str], rejected: Iterable[str]) -> None:
    save = snapshot.all_saves[next(iter(rejected))]
    record.undo_moves |= {moves[path]: path for path in parts_of(snapshot, save) if path in moves}
    if record.passed_over is None:
        record.passed_over = save.step
        record.undo_trackers = {path: texts[0] for path, texts in snapshot.trackers.items()}


def _present_parts(snapshot: Snapshot, save: Save) -> list[str]:
    present = [save.name in other.all_saves for other in snapshot.companions(save)]
    return [path for path, is_there in zip(parts_of(snapshot, save), [*present, True], strict=True) if is_there]


def _orphaned_parts(snapshot: Snapshot, resume: Save | None, gone: list[Save]) -> list[str]:
    """A critic's later saves, whose actor's were never begun."""
    names = {save.name for save in gone}
    return [
        f"{os.path.relpath(other.path, snapshot.path)}/{part.name}"
        for other in (snapshot.companions(resume) if resume else ())
        for part in other.saves
        if resume and part.step > resume.step and part.name not in names
    ]


def _set_aside(snapshot: Snapshot, paths: Iterable[str]) -> dict[str, str]:
    """Where each goes: the same place on every node, over no earlier one, and on the disk that it is on."""
    groups = defaultdict(list)
    for path in paths:
        root, name = os.path.split(path) if path.startswith("../") else ("", path)
        groups[root].append(name)
    moves: dict[str, str] = {}
    for root, below in groups.items():
        aside = snapshot.at(os.path.join(root, SET_ASIDE))
        taken = {*aside.entries, *aside.all_saves}
        number = ""
        if any(path.partition("/")[0] in taken for path in below):
            number = str(max((int(name) for name in taken if name.isdecimal()), default=1) + 1)
        moves |= {os.path.join(root, path): os.path.join(root, SET_ASIDE, number, path) for path in below}
    return moves


def _bring_in(snapshot: Snapshot, source: Snapshot, save: Save) -> Operation:
    """Under its usual name, the trainer's own search finds it, and so does every later attempt.

    A save from set-aside/ comes back for good, since users empty that. Any other is not ours to move.
    """
    path = source.path / save.path
    if source.path.resolve().is_relative_to((snapshot.path / SET_ASIDE).resolve()):
        return Move({str(path): save.path})
    return Link(save.path, str(path))


def _protect(decision: Decision, snapshot: Snapshot, saves: Iterable[Save], no_longer: Iterable[str]) -> None:
    protected = decision.record.protected
    for path in no_longer:
        protected.pop(path, None)
    for save in sorted(saves):
        if save.path not in protected:
            decision.warnings.append(f"{save.path} does not count as this job's, but stays because the job loads it")
        protected[save.path] = sorted({*snapshot.stamps(save).values()})


def _loaded_saves(snapshot: Snapshot, paths: Iterable[Path]) -> set[Save]:
    """Those that the job loads something from, by whichever link."""
    spellings = [spelling for path in paths for spelling in (Path(os.path.abspath(path)), path.resolve())]
    return _named(snapshot, {part for spelling in spellings for part in (spelling, *spelling.parents)})


def _named(snapshot: Snapshot, paths: Iterable[Path]) -> set[Save]:
    root = snapshot.path.resolve()
    places = {os.path.relpath(path.parent.resolve() / path.name, root) for path in paths}
    return {save for save in snapshot.saves if save.path in places}


def _initial_saves(snapshot: Snapshot, options: ResumeOptions, *, new_job: bool) -> set[Save]:
    """Where Megatron loads the very folder that it saves in, it begins with whatever the tracker names."""
    if named := _named(snapshot, options.initial):
        return named
    if snapshot.path.resolve() not in map(Path.resolve, options.protected):
        return set()
    saves = [save for save in snapshot.saves if save.pattern in megatron.LAYOUT.names]
    tracked = {megatron.TRACKER.read(text, {}) for text in snapshot.trackers.get(megatron.TRACKER.name, ())}
    return {*filter(Judge(snapshot).is_protected, saves)} or {
        save for save in saves if new_job and save.step in tracked
    }
