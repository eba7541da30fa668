"""Telling a checkpoint folder whose disk is not mounted from a new one."""

import os
import re
from pathlib import Path

from launcher.checkpoints.names import Search
from launcher.checkpoints.record import Record
from launcher.checkpoints.snapshot import Disks, Snapshot


def mount_point(folder: Path) -> str:
    """The kernel's list has bind mounts too, which a comparison of devices would miss."""
    real = Path(os.path.realpath(folder))
    lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    points = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in lines)
    return max((point for point in points if real.is_relative_to(point)), key=len, default="/")


def is_unmounted(folder: Path, earlier_mount: str | None) -> bool:
    return bool(earlier_mount) and len(mount_point(folder)) < len(earlier_mount or "")


def is_bare(folder: Path, search: Search) -> bool:
    snapshot = Snapshot(Disks(folder), search, Record())
    return not (snapshot.has_record or snapshot.all_saves)
