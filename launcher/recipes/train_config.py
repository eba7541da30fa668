"""What the trainer will be configured with: its YAML, and over that its command line."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError
from launcher.recipes import hydra
from launcher.recipes.shell_syntax import UNKNOWN
from launcher.yaml_edit import Document, Keys, Resolver, UnresolvedError, dotted, leaves, lookup

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
ARGUMENT_END = re.compile(r"--[A-Za-z]|[\d&]?[<>]")
MAX_PATH = 4096


class TrainConfig:
    """`words` are the trainer's arguments, and `cwd` is where it runs."""

    def __init__(self, file: Path | None, words: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> None:
        self.file = file
        self.words = words
        self.cwd = cwd
        self.environ = environ = {name: value for name, value in environ.items() if value != UNKNOWN}
        self.document = read_map(file) if file else None
        self.data: Any = {}
        self.inherited: dict[str, Document] = {}
        if self.document:
            self.data, self.inherited = hydra.compose(self.document, hydra.search_path(self.document, cwd, environ))
        self.overrides = hydra.read_overrides(self.data, words)
        self.data = hydra.apply_overrides(self.data, self.overrides)

    def assume(self, defaults: Mapping[str, Any]) -> None:
        """Put a trainer's own defaults beneath what the user wrote."""
        self.data = hydra.merge(defaults, self.data)

    def raw(self, *keys: Any) -> Any:
        return lookup(self.data, keys)

    def get(self, *keys: Any) -> Any:
        """The resolved value; None if there is none, or only the trainer can work it out."""
        try:
            return Resolver(self.data, self.cwd, self.environ).get(keys)
        except UnresolvedError:
            return None

    def path(self, *keys: Any) -> Path | None:
        value = self.get(*keys)
        return self.absolute(value) if isinstance(value, str) else None

    def absolute(self, text: str) -> Path | None:
        path = self.cwd / os.path.expanduser(text.replace(UNKNOWN, ""))
        if text in ("", "???") or "://" in text or len(text) >= MAX_PATH or UNKNOWN in f"{text}{path}":
            return None
        # After a link, `..` leads to the parent of its target.
        return Path(os.path.realpath(path) if ".." in path.parts else os.path.abspath(path))

    def flag(self, *names: str) -> str | None:
        """The value of the last `--name VALUE` or `--name=VALUE`. It is empty for a flag that has none."""
        if not (places := self.flag_places(*names)):
            return None
        first, *rest = (self.words[place] for place in places[-1])
        return rest[0] if rest else first.partition("=")[2]

    def flag_places(self, *names: str) -> list[range]:
        """The words of each use. A dash and an underscore are alike."""
        wanted, found = {name.replace("_", "-") for name in names}, []
        for place, word in enumerate(self.words):
            name, equals, _ = word.partition("=")
            if name.replace("_", "-") in wanted:
                following = (not ARGUMENT_END.match(after) for after in self.words[place + 1 :])
                found.append(range(place, place + 1 + (0 if equals else len([*takewhile(bool, following)]))))
        return found

    def is_written(self, keys: Keys) -> bool:
        """Whether the user gave this value in the file itself or on the command line."""
        return keys in self.overrides or bool(self.document and lookup(self.document.data, keys) is not None)

    def name(self, *keys: Any) -> str:
        """A value's path and where to find it, for a message."""
        in_file = self.document and keys not in self.overrides
        return f"{dotted(keys)} ({self.document.place(keys) if self.document and in_file else 'on the command line'})"

    def paths(self, *, but: Keys = ()) -> list[Path]:
        """Every value and argument, taken as a path."""
        texts = [word.rpartition("=")[2] for word in self.words if not hydra.OVERRIDE.match(word)]
        places = [keys for keys, value in leaves(self.data) if "/" in str(value)]
        found = [*map(self.absolute, texts), *(self.path(*keys) for keys in places if keys != but)]
        return [path for path in found if path]


def command_place(words: Sequence[str], program: str, *subcommands: str) -> int | None:
    """Where the arguments of `program`, a regular expression for a command, module or script, begin."""
    for place, word in enumerate(words, 1):
        if re.fullmatch(rf"(.*/)?({program})", word) and (not subcommands or [*words, ""][place] in subcommands):
            return place + bool(subcommands)
    return None


def read_map(file: Path) -> Document:
    document = Document.read(file)
    if not isinstance(document.data, dict):
        raise ConfigError(f"{file} must hold `key: value` lines, with a space after each colon")
    return document


def is_hub_name(text: str, cwd: Path) -> bool:
    return bool(HUB_NAME.fullmatch(text)) and not os.path.exists(cwd / text)


def is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
