"""All that is done to one node's copy of the checkpoint folder, as requests that can travel between nodes.

Each may be repeated, or run by two nodes at once on a disk that they share. A trainer may be writing meanwhile.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.checkpoints.damage import fault_in
from launcher.checkpoints.names import NAME_TRACKER, RECORD, TRACKERS, step_named
from launcher.files import write_atomically

TRASH = ".launch-cluster.deleting."
LITTER = (".nfs", ".fuse_hidden", "._", ".DS_Store")
FULL = (errno.ENOSPC, errno.EDQUOT)
MAX_DEPTH = 16
MAX_TRACKER_BYTES = 1024


def serve(request: Mapping[str, Any]) -> dict[str, Any]:
    """Perform one request. A failure comes back as {"error": message}, for the master to raise."""
    arguments = dict(request)
    action, folder = ACTIONS[arguments.pop("action")], Path(arguments.pop("folder"))
    try:
        return action(folder, **arguments) or {}
    except OSError as error:
        fix = "; free some space there (set-aside/ may hold some) and launch again" if error.errno in FULL else ""
        return {"error": f"{socket.gethostname()}: cannot use {error.filename or folder}: {error.strerror}{fix}"}


def _survey(folder: Path) -> dict[str, Any]:
    # Trackers come first, so that whatever they vouch for is in the listing.
    trackers = {name: text for name in TRACKERS if (text := _text(folder / name, MAX_TRACKER_BYTES)) is not None}
    return {
        # A long file named `latest` is somebody's model.
        "trackers": {n: text.strip() for n, text in trackers.items() if n != NAME_TRACKER or _is_short(folder / n)},
        "folders": [entry.name for entry in _entries(folder) if entry.is_dir()],
        "has_record": (folder / RECORD).exists(),
    }


def _is_short(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size <= MAX_TRACKER_BYTES
    return True


def _read_record(folder: Path) -> dict[str, Any]:
    return {"text": _text(folder / RECORD)}


def _list(folder: Path, step: str, ignored_stamps: list[int]) -> dict[str, Any]:
    """A step's files, its empty folders (ending in a slash), and what its index files say."""
    root = f"{folder}/{step}/"
    paths = list(_walk(root))
    if ignored := {*ignored_stamps}:
        paths = [path for path in paths if _stamp(root + path) not in ignored]
    indexes = (path for path in paths if path.endswith((".index.json", ".metadata", "trainer_state.json")))
    return {"paths": paths, "notes": {path: _note(root + path) for path in indexes}}


def _verify(folder: Path, step: str, files: list[str]) -> dict[str, Any]:
    root = f"{folder}/{step}/"
    for file in files:
        # On a disk that is not shared, a file that is absent here was listed by another node.
        if (fault := fault_in(root + file)) and os.path.lexists(root + file):
            return {"fault": f"{file} {fault}"}
    return {"fault": None}


def _measure(folder: Path, step: str) -> dict[str, Any]:
    """The modification times of a step's files, and whether another of its size would fit."""
    root = f"{folder}/{step}/"
    stats = [os.stat(root + path) for path in _walk(root) if os.path.exists(root + path)]
    return {
        "stamps": sorted({stat.st_mtime_ns for stat in stats}),
        "fits": not stats or sum(stat.st_size for stat in stats) <= shutil.disk_usage(folder).free,
    }


def _move(folder: Path, names: list[str], into: str) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            (folder / into).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                (folder / name).rename(folder / into / name)


def _delete(folder: Path, names: list[str]) -> None:
    """A step loses its name before any file, so a kill leaves no half of one under that name."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            (folder / name).rename(folder / f"{TRASH}{os.urandom(6).hex()}")
    for entry in _entries(folder):
        if entry.name.startswith(TRASH):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)
            else:
                Path(entry).unlink(missing_ok=True)


def _link(folder: Path, target: str) -> None:
    if os.path.isdir(target):
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / Path(target).name).symlink_to(target)


def _repoint(folder: Path, step: str) -> None:
    """Some trainers keep `latest` as a link to a step."""
    link = folder / NAME_TRACKER
    if link.is_symlink() and step_named((target := link.readlink()).name) and target.name != step:
        draft = folder / f".{NAME_TRACKER}.{os.urandom(6).hex()}"
        draft.symlink_to(step)
        draft.replace(link)


def _write(folder: Path, name: str, text: str, create: bool) -> None:
    # Leaving a right file alone lets a job resume on a full disk.
    if create:
        folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if (folder / name).read_bytes().strip() == text.strip().encode():
            return
    if folder.is_dir():
        write_atomically(folder / name, text)


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except FileNotFoundError:
        return []


def _walk(root: str, below: str = "") -> Iterator[str]:
    entries = [entry for entry in _entries(root + below) if not entry.name.startswith(LITTER)]
    if below and not entries:
        yield below
    for entry in entries:
        if not entry.is_dir():
            yield below + entry.name
        elif below.count("/") < MAX_DEPTH and not (entry.is_symlink() and _leads_back(entry.path)):
            yield from _walk(root, f"{below}{entry.name}/")


def _leads_back(link: str) -> bool:
    return Path(link).parent.resolve().is_relative_to(Path(link).resolve())


def _text(path: Path, limit: int = -1) -> str | None:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(limit)
    except (FileNotFoundError, IsADirectoryError):
        return None


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return None


def _note(path: str) -> Any:
    """The shards that an index names, or the step that a trainer's state gives. None where it does not say."""
    try:
        content = Path(path).read_bytes()
        if path.endswith(".metadata"):
            # This is a pickle, which must not be loaded; the names stand in it as plain text.
            return sorted(name.decode() for name in {*re.findall(rb"__\d+_\d+\.distcp", content)})
        data = json.loads(content)
        return sorted({*map(str, data["weight_map"].values())}) if path.endswith(".index.json") else data["global_step"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


ACTIONS: dict[str, Callable[..., dict[str, Any] | None]] = {
    "survey": _survey,
    "read_record": _read_record,
    "list": _list,
    "verify": _verify,
    "measure": _measure,
    "move": _move,
    "delete": _delete,
    "link": _link,
    "repoint": _repoint,
    "write": _write,
}
