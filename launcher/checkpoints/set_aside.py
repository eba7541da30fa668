"""What goes into set-aside/, what comes back from there, and what may be deleted from there."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from launcher.checkpoints.judge import Judge
from launcher.checkpoints.layouts import generic
from launcher.checkpoints.layouts.base import Doubt
from launcher.checkpoints.names import SET_ASIDE, Save
from launcher.checkpoints.operations import Delete, Link, Move, Operation
from launcher.checkpoints.record import Record
from launcher.checkpoints.snapshot import UNNUMBERED, Snapshot


def paths_of(snapshot: Snapshot, saves: list[Save], resume: Save | None) -> list[str]:
    """Their parts that are there, and a critic's later saves, whose actor's were never begun."""
    paths = []
    for save in saves:
        others = (other for other in snapshot.companions(save) if save.name in other.all_saves)
        paths += [*(snapshot.prefix(other) + save.name for other in others), *snapshot.members(save)]
    for other in snapshot.companions(resume) if resume else ():
        paths += [snapshot.prefix(other) + part.name for part in other.saves if resume and part.step > resume.step]
    return list(dict.fromkeys(paths))


def places_for(snapshot: Snapshot, record: Record, paths: Iterable[str]) -> dict[str, str]:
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
    # A place is free again only if its user has emptied it.
    record.unfinished = [path for path in record.unfinished if path not in moves.values()]
    return moves


def bring_in(snapshot: Snapshot, source: Snapshot, save: Save) -> list[Operation]:
    """Under its usual name, the trainer's own search finds it, and so does every later attempt.

    A save from set-aside/ comes back for good, since users empty that. Any other is not ours to move.
    """
    if source.path.resolve().is_relative_to((snapshot.path / SET_ASIDE).resolve()):
        return [Move({str(source.path / path): path for path in source.members(save)})]
    return [Link(path, str(source.path / path)) for path in source.members(save)]


def left_unfinished(judge: Judge, skipped: Mapping[Save, str]) -> Save | None:
    """The save that this job's trainer was writing when it died, where that is beyond doubt."""
    record = judge.snapshot.record
    if record.finished or not skipped:
        return None
    save = max(skipped)
    was_whole = UNNUMBERED < save.step <= max([record.newest or 0, *record.withdrawn])
    fault, listing = judge.fault(save), judge.snapshot.listing(save)
    is_unsure = not fault or (isinstance(fault, Doubt) and judge.layout(save) is generic.LAYOUT)
    # One file is its own commit.
    return None if was_whole or is_unsure or (judge.is_committed(save) and not listing.is_file) else save


def make_room(snapshot: Snapshot, record: Record, like: Save, *, disk_full: bool = False) -> list[Delete]:
    """For another save as large as that one."""
    if not record.unfinished or (not disk_full and snapshot.has_room_for(like)):
        return []
    unfinished, record.unfinished = record.unfinished, []
    return [Delete(unfinished)]
