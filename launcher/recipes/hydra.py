"""Hydra's side of a train YAML: the files it inherits from, and overrides on the command line."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError
from launcher.recipes.shell_syntax import UNKNOWN
from launcher.yaml_edit import Document, Keys, Typed, dotted, locate, lookup, parse_value

MAX_INHERITED_FILES = 500
MAX_INHERITANCE_DEPTH = 16
OVERRIDE = re.compile(r"\+{0,2}(\w+(?:\.\w+)+)=(.*)", re.DOTALL)
CONFIG_FLAG = re.compile(r"(--config-name|-cn)(=|$)")
GLOBAL_PACKAGE = re.compile(r"^#\s*@package\s+_global_\s*$", re.MULTILINE)


def config_flags(copy: Path, original: Path) -> list[str]:
    """--config-path makes the copy win; --config-dir keeps the groups beside the original."""
    return [f"--config-path={copy.parent}", f"--config-dir={original.parent}", f"--config-name={copy.stem}"]


def named_file(config_path: str | None, config_name: str | None, script_folder: Path) -> Path | None:
    """The file that --config-path and --config-name lead to. A relative path counts from the script."""
    if not config_name or config_path is None:
        return None
    return Path(os.path.normpath(script_folder / config_path / f"{config_name.removesuffix('.yaml')}.yaml"))


def search_path(document: Document, cwd: Path, environ: Mapping[str, str]) -> list[Path]:
    """Where Hydra looks for what the file inherits. A package is found without importing it."""
    folders = [Path(document.name).parent]
    entries = lookup(document.data, ["hydra", "searchpath"])
    for entry in map(str, entries if isinstance(entries, list) else ()):
        top, *inner = re.split(r"[./]", entry.removeprefix("pkg://"))
        if entry.startswith("pkg://") and top.isidentifier():
            packages = [cwd / place / top for place in environ.get("PYTHONPATH", "").split(":")]
            packages += map(Path, getattr(find_spec(top), "submodule_search_locations", None) or ())
            folders += [package.joinpath(*inner) for package in packages]
        else:
            folders.append(cwd / entry.removeprefix("file://"))
    return folders


def compose(document: Document, folders: Sequence[Path]) -> tuple[Any, dict[str, Document]]:
    """The file over what its `defaults` name, and those files by name. Any that are not here are left out."""
    inherited: dict[str, Document] = {}
    budget = MAX_INHERITED_FILES

    def layers(current: Document, group: str, package: Keys, depth: int) -> Iterator[Any]:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_INHERITANCE_DEPTH:
            limits = f"{MAX_INHERITED_FILES} files or {MAX_INHERITANCE_DEPTH} levels"
            raise ConfigError(f"{document.name}: its `defaults` go round in a circle, or past {limits}")
        for name, place in _defaults(current.data):
            if name == "_self_":
                yield _nest(package, current.data or {})
                continue
            name = os.path.join(group, name.removesuffix(".yaml")).lstrip("/")
            if file := next(filter(os.path.isfile, (folder / f"{name}.yaml" for folder in folders)), None):
                parent = inherited[name] = inherited.get(name) or Document.read(file)
                is_global = "_global_" in place or GLOBAL_PACKAGE.search(parent.body)
                inner = tuple(key for key in place if key not in ("_global_", "_here_"))
                inner = (inner if "_global_" in place else ()) if is_global else package + inner
                yield from layers(parent, os.path.dirname(name), inner, depth + 1)

    data: Any = {}
    for layer in layers(document, "", (), 0):
        data = merge(data, layer)
    return data, inherited


def has_last_word(document: Document) -> bool:
    """Whether the file's own values win over those it inherits."""
    return _defaults(document.data)[-1][0] == "_self_"


def merge(base: Any, over: Any) -> Any:
    if isinstance(base, list) and isinstance(over, dict) and all(key in range(len(base)) for key in over):
        return [merge(item, over[index]) if index in over else item for index, item in enumerate(base)]
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value) for key, value in over.items()}
    return over


def read_overrides(data: Any, words: Sequence[str]) -> dict[Keys, Any]:
    overrides = {}
    for found in filter(None, map(OVERRIDE.fullmatch, words)):
        value = "${shell:value}" if UNKNOWN in found[2] else parse_value(found[2])
        overrides[locate(data, found[1])] = value.data if isinstance(value, Typed) else value
    return overrides


def apply_overrides(data: Any, overrides: dict[Keys, Any]) -> Any:
    for keys, value in overrides.items():
        data = merge(data, _nest(keys, value))
    return data


def override(keys: Keys, value: Any, *, exists: bool) -> str:
    return f"{'' if exists else '++'}{dotted(keys)}={_spell(value)}"


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"/[\w/.-]*|resume_path", value, re.ASCII):
        return value
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), value) + "'"


def _defaults(data: Any) -> list[tuple[str, Keys]]:
    """Each entry's file, and the package that it is merged into."""
    listed = lookup(data, ["defaults"])
    entries: list[tuple[str, Keys]] = []
    for entry in listed if isinstance(listed, list) else ():
        for spelling, options in entry.items() if isinstance(entry, dict) else [(entry, "")]:
            group, _, package = str(spelling).rpartition(" ")[2].partition("@")
            for option in options if isinstance(options, list) else [options] * (options is not None):
                name = f"{group}/{option}" if option else group
                entries.append((name, tuple(re.findall(r"[^./]+", package or os.path.dirname(name)))))
    return entries if ("_self_", ()) in entries else [*entries, ("_self_", ())]


def _nest(keys: Keys, value: Any) -> Any:
    for key in reversed(keys):
        value = {key: value}
    return value
