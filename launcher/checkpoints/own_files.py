"""The launcher's files in a checkpoint folder: the record, and the links to a save. At times they lie beside it."""

from pathlib import Path

from launcher.checkpoints.layouts import accelerate
from launcher.checkpoints.names import KEPT, RECORD, SET_ASIDE, Save, outside
from launcher.checkpoints.operations import Delete, Leave, Protect, Return, Write
from launcher.checkpoints.record import Record
from launcher.checkpoints.snapshot import Disks, Snapshot


class OwnFiles:
    def __init__(self, disks: Disks) -> None:
        self.is_outside = False
        self.protects = False  # a save, by links to its files
        self.trainer_wants_empty = False  # it has refused a folder that was not empty
        self._disks = disks
        self._saved = ""

    @property
    def home(self) -> Path:
        return outside(self._disks.path) if self.is_outside else Path()

    def must_be_outside(self, snapshot: Snapshot) -> bool:
        """Many scripts refuse an output folder that is not empty, and some trainers rotate all that is in theirs."""
        entries = (path.partition("/")[0] for path in (*snapshot.entries, *snapshot.all_saves))
        theirs = [name for name in entries if name != SET_ASIDE and not name.startswith(".launch-cluster")]
        # Users look for set-aside/ where it was, so it goes out only for a trainer that has refused it.
        may_leave = self.trainer_wants_empty or SET_ASIDE not in snapshot.entries
        return (
            (not theirs and snapshot.record.newest is None and may_leave)
            or snapshot.search.exclusive
            or (bool(theirs) and accelerate.rotates_everything(snapshot.path.name, theirs))
        )

    def move_out(self) -> None:
        self._disks.apply(Leave())
        self.is_outside = True

    def move_in(self) -> None:
        self._disks.apply(Return())
        self.is_outside = False

    def is_saved(self, record: Record) -> bool:
        return record.dump() == self._saved

    def save(self, record: Record, *, create: bool = True) -> None:
        text = record.dump()
        self._disks.apply(Write(str(self.home / RECORD), text, create))
        self._saved = text

    def protect(self, snapshot: Snapshot, save: Save) -> None:
        is_overwritten = snapshot.listing(save).is_file and str(save.step) not in save.name
        parts = (path for path in snapshot.parts(save) if not path.startswith("../"))
        self._disks.apply(*(Protect(path, copy=is_overwritten) for path in parts))
        self.protects = True

    def unprotect(self) -> None:
        if self.protects:
            self._disks.apply(Delete([KEPT, str(self.home / KEPT)]))
            self.protects = False
