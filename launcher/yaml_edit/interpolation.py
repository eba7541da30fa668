"""The part of Hydra's `${...}` that the launcher needs in order to read a job's file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError
from launcher.yaml_edit.document import CHARACTERS_A_VALUE, MAX_DEPTH, MAX_VALUES
from launcher.yaml_edit.paths import Keys, dotted, lookup
from launcher.yaml_edit.values import Typed, parse_value

OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
BRACE = re.compile(r"[{}]")
ABSENT = object()


class UnresolvedError(ConfigError):
    """A `${...}` whose value cannot be known here."""


class _MissingError(UnresolvedError):
    """A `${...}` that names no key."""


def escape(text: str) -> str:
    """Text that Hydra reads back unchanged."""
    return OPENING.sub(lambda found: found[1] * 2 + "\\${", text)


class Resolver:
    """Resolves paths, `hydra:runtime.cwd`, `oc.env` and `oc.select`, only where it is asked to."""

    def __init__(self, data: Any, cwd: Path, environ: Mapping[str, str]) -> None:
        self.data = data
        self.cwd = cwd
        self.environ = environ
        self.depth = 0
        self.work = 0

    def get(self, keys: Keys, default: Any = None) -> Any:
        """The value at `keys`, with all that it holds resolved. Raises UnresolvedError."""
        self.depth = self.work = 0
        try:
            place, value = self._select(keys)
            return default if value is ABSENT else self._whole(place, value)
        except UnresolvedError as error:
            raise UnresolvedError(f"cannot resolve {dotted(keys)}: {error}") from None

    def _whole(self, keys: Keys, value: Any) -> Any:
        self._descend(value)
        keys, value = self._follow(keys, value)
        if isinstance(value, dict):
            value = {key: self._whole((*keys, key), item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [self._whole((*keys, index), item) for index, item in enumerate(value)]
        self.depth -= 1
        return value.text if isinstance(value, Typed) else value

    def _select(self, path: Keys) -> tuple[Keys, Any]:
        """Walks `path`, through any `${map}` on the way."""
        keys: Keys = ()
        value = self.data
        for key in path:
            keys, value = self._follow(keys, value)
            if isinstance(key, str) and key.isdecimal() and lookup(value, [key], ABSENT) is ABSENT:
                key = int(key)
            keys, value = (*keys, key), lookup(value, [key], ABSENT)
        return keys, value

    def _follow(self, keys: Keys, value: Any) -> tuple[Keys, Any]:
        """What a value stands for, and where that lies. Finished text is Typed, so it is never read again."""
        if not isinstance(value, str) or "${" not in value:
            return keys, value
        self._descend(value)
        pieces: list[str] = []
        position = 0
        while opening := OPENING.search(value, position):
            pieces += [value[position : opening.start()], "\\" * (len(opening[1]) // 2)]
            if len(opening[1]) % 2:
                pieces.append("${")
                position = opening.end()
                continue
            position = _closing(value, opening.end())
            found = self._evaluate(keys, value[opening.end() : position - 1])
            if opening.end() == 2 and position == len(value):
                self.depth -= 1
                return found
            pieces.append(str(self._whole(*found)))
        self.depth -= 1
        return keys, _finished("".join(pieces) + value[position:])

    def _evaluate(self, keys: Keys, source: str) -> tuple[Keys, Any]:
        name, _, arguments = source.strip().partition(":")
        first, comma, default = (part.strip() for part in arguments.partition(","))
        if not arguments or "${" in name:
            return self._reference(keys, source.strip())
        if (name, first) == ("hydra", "runtime.cwd"):
            return keys, _finished(str(self.cwd))
        depth = self.depth
        if name == "oc.env":
            variable = str(self._whole(keys, first))
            if variable in self.environ:
                return keys, _finished(self.environ[variable])
            if not comma:
                raise UnresolvedError(f"the variable {variable} is not set")
        elif name == "oc.select":
            try:
                return self._reference(keys, first)
            except _MissingError:
                self.depth = depth
        else:
            raise UnresolvedError(f"only the trainer can work out ${{{source}}}")
        value = parse_value(default or "null")
        if isinstance(value, Typed):
            value = str(value.data) if name == "oc.env" else value.data
        return self._follow(keys, value)

    def _reference(self, keys: Keys, source: str) -> tuple[Keys, Any]:
        path = str(self._whole(keys, source))
        ups = len(path) - len(path.lstrip("."))
        place, value = self._select((*keys[: -ups or 0], *re.findall(r"[^.\[\]]+", path)))
        if value is ABSENT:
            raise _MissingError(f"${{{path}}} names no key")
        return self._follow(place, value)

    def _descend(self, value: Any) -> None:
        self.depth += 1
        text = value.text if isinstance(value, Typed) else value
        self.work += 1 + (len(text) // CHARACTERS_A_VALUE if isinstance(text, str) else 0)
        if self.depth > 2 * MAX_DEPTH:
            raise UnresolvedError(f"it refers to itself, or goes more than {2 * MAX_DEPTH} deep")
        if self.work > MAX_VALUES:
            raise UnresolvedError(f"it expands to more than {MAX_VALUES:,} values, the limit")


def _finished(text: str) -> Typed:
    return Typed(text, text)


def _closing(text: str, position: int) -> int:
    """Just past the brace that closes the one before `position`."""
    depth = 1
    for brace in BRACE.finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise UnresolvedError(f"the ${{ in {text[:80]!r} is never closed")
