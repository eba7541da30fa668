"""Every change that the launcher makes to a checkpoint folder. Paths count from that folder.

Each may be repeated, or run by two nodes at once on a disk that they share.
"""

import contextlib
import errno
import functools
import itertools
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from launcher.checkpoints.names import KEPT, LOCK, RECORD, SET_ASIDE, TRASH, outside
from launcher.checkpoints.presence import is_there
from launcher.files import write_atomically, write_if_changed
from launcher.wording import some_of

# A larger copy would hold up a restart. And such a save is slow enough for us to stop a trainer that overwrites it.
MOST_COPIED = 1 << 30


class Move(Struct, frozen=True, tag=True):
    """One rename each, in order, and over nothing."""

    targets: Mapping[str, str]

    def run(self, folder: Path) -> None:
        for source, target in self.targets.items():
            if is_there(folder / source) and not is_there(folder / target):
                (folder / target).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    _rename(folder / source, folder / target)

    def __str__(self) -> str:
        places = dict.fromkeys(f"{os.path.dirname(target) or '.'}/" for target in self.targets.values())
        return f"move {some_of([*self.targets])} to {some_of([*places])}"


class Delete(Struct, frozen=True, tag=True):
    """A save loses its name before any file, so a kill leaves no half of one under that name."""

    paths: Sequence[str]

    def run(self, folder: Path) -> None:
        for path in self.paths:
            with contextlib.suppress(FileNotFoundError):
                (folder / path).rename((folder / path).with_name(f"{TRASH}{os.urandom(6).hex()}"))
        for parent in {folder, *((folder / path).parent for path in self.paths)}:
            for trash in parent.glob(f"{TRASH}*"):
                if trash.is_dir() and not trash.is_symlink():
                    shutil.rmtree(trash, ignore_errors=True)
                else:
                    trash.unlink(missing_ok=True)

    def __str__(self) -> str:
        return f"delete {some_of([*self.paths])}"


class Write(Struct, frozen=True, tag=True):
    path: str
    text: str
    create: bool = True  # the folder too

    def run(self, folder: Path) -> None:
        path = folder / self.path
        if self.create:
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.is_dir():
            write_if_changed(path, self.text.encode())

    def __str__(self) -> str:
        return f"write {self.text.strip()[:40]!r} in {self.path}"


class Copy(Struct, frozen=True, tag=True):
    """Of a small file."""

    source: str
    target: str

    def run(self, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            write_if_changed(folder / self.target, (folder / self.source).read_bytes())

    def __str__(self) -> str:
        return f"copy {self.source} to {self.target}"


class Link(Struct, frozen=True, tag=True):
    """A symbolic link, on the nodes that have its target. It replaces another link."""

    path: str
    target: str

    def run(self, folder: Path) -> None:
        link = folder / self.path
        if os.path.isabs(self.target):
            link.parent.mkdir(parents=True, exist_ok=True)
        if (link.parent / self.target).exists() and (link.is_symlink() or not link.exists()):
            draft = link.with_name(f".{link.name}.{os.urandom(6).hex()}")
            draft.symlink_to(self.target)
            draft.replace(link)

    def __str__(self) -> str:
        return f"link {self.path} to {self.target}"


class Protect(Struct, frozen=True, tag=True):
    """Hard links that outlive the trainer's rotation, or copies on a disk that has none.

    A file that the trainer would overwrite needs a copy too.
    """

    path: str
    copy: bool
    place: str = ""  # in place of the hidden folder

    def run(self, folder: Path) -> None:
        source, target = folder / self.path, folder / (self.place or f"{KEPT}/{self.path}")
        if source.is_symlink() or not source.exists() or target.exists():
            return

        @functools.cache
        def may_copy() -> bool:
            return bool(self.place) or sum(one.lstat().st_size for one in [source, *source.rglob("*")]) <= MOST_COPIED

        def duplicate(file: str | Path, twin: str | Path) -> None:
            try:
                (shutil.copy2 if self.copy else os.link)(file, twin)
            except OSError as error:
                if self.copy or isinstance(error, FileExistsError) or not may_copy():
                    raise
                shutil.copyfile(file, twin)

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True, copy_function=duplicate)
            else:
                duplicate(source, target)
        except FileExistsError:
            pass
        except OSError:  # The resume itself can do without.
            shutil.rmtree(folder / (self.place or KEPT), ignore_errors=True)


class Leave(Struct, frozen=True, tag=True):
    """Take the launcher's files out of the trainer's sight."""

    def run(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            outside(folder).mkdir(exist_ok=True)
            _carry(folder, outside(folder))


class Return(Struct, frozen=True, tag=True):
    """Bring the launcher's files back, without the drafts of them that a killed master left."""

    def run(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            for home, name in itertools.product((folder, outside(folder)), (f".{RECORD}", LOCK)):
                for draft in home.glob(f"{name}.*"):
                    draft.unlink()
        if outside(folder).is_dir():
            folder.mkdir(exist_ok=True)
            if (folder / RECORD).exists():  # written since a full disk kept the other out
                (outside(folder) / RECORD).unlink(missing_ok=True)
            _carry(outside(folder), folder)
            with contextlib.suppress(OSError):
                outside(folder).rmdir()


def _rename(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV or SET_ASIDE not in target.parts:
            raise
        # It lies in a subfolder that is another disk, and is too large to cross.
        source.with_name(SET_ASIDE).mkdir(exist_ok=True)
        source.rename(source.with_name(SET_ASIDE) / f"{source.name}-{os.urandom(3).hex()}")


def _carry(source: Path, target: Path) -> None:
    for name in (RECORD, KEPT, SET_ASIDE):
        try:
            (source / name).rename(target / name)
        except OSError as error:
            # Where the folder is a mount point, only the record is small enough to cross.
            if error.errno == errno.EXDEV and name == RECORD:
                with contextlib.suppress(OSError):
                    write_atomically(target / name, (source / name).read_bytes())
                    (source / name).unlink()


Operation = Move | Delete | Write | Copy | Link | Protect | Leave | Return
