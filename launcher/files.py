"""Reading users' text files, and replacing files so that no reader sees half of one."""

import contextlib
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from launcher.errors import ConfigError
from launcher.outage import outlast

MAX_CONFIG_BYTES = 4 << 20


def read_config(path: Path, *, exact: bool = False) -> str:
    """A configuration file's text. `exact` keeps the byte order mark and line ends, for editing."""

    def read() -> str:
        with path.open(encoding="utf-8" if exact else "utf-8-sig", newline="" if exact else None) as file:
            return file.read(MAX_CONFIG_BYTES + 1)

    try:
        text = outlast(read)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for a configuration file")
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, as UTF-16 does; save the file as UTF-8")
    return text


def write_atomically(path: Path, text: str | bytes, *, mode: int = 0o666) -> None:
    """Replace `path`, or what it links to, keeping its permissions. `mode` is for a new file."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode)
            file.write(text.encode() if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_if_changed(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    """Leaving a right file alone lets a job resume on a full disk."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == data:
            return
    write_atomically(path, data, mode=mode)


def write_generated(files: Mapping[Path, str], links: Mapping[Path, Path]) -> None:
    """An attempt's files, which several nodes may write on one disk."""
    for path in {*files, *links}:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        write_if_changed(path, text.encode(), mode=0o600)
    for path, target in links.items():
        with contextlib.suppress(FileExistsError):
            path.symlink_to(target)


def write_all(descriptor: int, data: bytes) -> None:
    """With no buffer and no lock, however little each write takes."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def wide_character_hint(text: str) -> str:
    """A Chinese input method types these in place of ASCII punctuation, and they look nearly the same."""
    for character in text:
        if (
            plain := "." if character == "。" else unicodedata.normalize("NFKC", character)
        ) != character and plain.isascii():
            return f"; it has the full-width character `{character}`, so type `{plain}` there"
    return ""
