"""Bringing back a save that the trainer removed before it had a newer one, or that an older one replaced in vain."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from launcher.checkpoints import set_aside
from launcher.checkpoints.judge import Judge
from launcher.checkpoints.layouts.base import Doubt
from launcher.checkpoints.names import KEPT, Save
from launcher.checkpoints.operations import Delete, Move, Operation, Write
from launcher.checkpoints.record import Record
from launcher.checkpoints.snapshot import Snapshot


@dataclass
class Recovery:
    record: Record
    operations: list[Operation] = field(default_factory=list)
    path: str | None = None  # of the save that comes back


def recover(snapshot: Snapshot, rejected: Mapping[str, str], *, end_fallback: bool) -> Recovery:
    record = deepcopy(snapshot.record)
    moves: dict[str, str] = {}
    texts: dict[str, str] = {}
    step = None
    if end_fallback and record.passed_over is not None:
        step, moves, texts = record.passed_over, record.undo_moves, record.undo_trackers
        record.end_fallback()
    elif KEPT in snapshot.entries and (save := _whole_save(kept := snapshot.at(KEPT, deep=True))):
        step, moves = record.resumed, {f"{KEPT}/{path}": path for path in {*snapshot.parts(save), *kept.members(save)}}
        moves = dict(sorted(moves.items(), key=lambda move: move[1] == save.path))
    cleanup: list[Operation] = [Delete([KEPT])] if KEPT in snapshot.entries else []
    if (
        step is None
        or not moves
        or {*moves.values()} & {*rejected}
        or Judge(snapshot, rejected).choose(above=step - 1).save
    ):
        return Recovery(record, cleanup)
    record.note(step)
    in_the_way = set_aside.places_for(snapshot, record, _present(snapshot, moves.values()))
    operations = [*map(Move, filter(None, (in_the_way, moves))), *map(Write, texts, texts.values()), *cleanup]
    return Recovery(record, operations, [*moves.values()][-1])


def remember_undo(snapshot: Snapshot, record: Record, save: Save, moves: Mapping[str, str]) -> None:
    """Of setting `save` aside, to try the one before."""
    record.undo_moves = {moves[path]: path for path in snapshot.parts(save) if path in moves} | record.undo_moves
    if record.passed_over is None:
        record.passed_over = save.step
        record.undo_trackers = {path: texts[0] for path, texts in snapshot.trackers.items()}


def _whole_save(kept: Snapshot) -> Save | None:
    judge = Judge(kept)
    return next((save for save in kept.saves if isinstance(judge.fault(save), Doubt | None)), None)


def _present(snapshot: Snapshot, paths: Iterable[str]) -> list[str]:
    present = {*set_aside.paths_of(snapshot, [*snapshot.all_saves.values()], None)}
    return [path for path in paths if path in present]
