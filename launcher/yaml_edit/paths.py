"""Dotted paths, such as `a.b.0.c`, into plain data."""

from collections.abc import Iterable, Iterator
from typing import Any

from launcher.errors import ConfigError
from launcher.yaml_edit.document import Document

Keys = tuple[Any, ...]
MAX_LISTED = 20


def dotted(keys: Keys) -> str:
    return ".".join(map(_spelling, keys))


def lookup(data: Any, keys: Iterable[Any], default: Any = None) -> Any:
    for key in keys:
        if key not in _keys_of(data):
            return default
        data = data[key]
    return data


def leaves(data: Any) -> Iterator[tuple[Keys, Any]]:
    """Every scalar and empty collection."""
    return ((keys, value) for keys, value in _walk(data) if keys and not _keys_of(value))


def flatten(data: Any) -> dict[str, Any]:
    return {dotted(keys): value for keys, value in leaves(data)}


def locate(data: Any, path: str) -> Keys:
    """The keys of a full path, which need not exist yet."""
    if found := next(_matches(data, path), None):
        return found
    head, _, last = path.rpartition(".")
    parent = locate(data, head) if head else ()
    is_index = isinstance(lookup(data, parent), list) and last.isdecimal()
    return (*parent, int(last) if is_index else last)


def find(document: Document, path: str, *, every: bool = False, hint: str = "") -> list[Keys]:
    """The value whose path is `path`, else the only one whose path ends so; with `every`, all of them."""
    found = [] if every else list(_matches(document.data, path))
    found = found or [keys + tail for keys, value in _walk(document.data) for tail in _matches(value, path)]
    if not found:
        raise ConfigError(f"{document.name} has no {path}{_suggestion(document.data, path)}{hint}")
    if len(found) > 1 and not every:
        lines = [f"  {dotted(keys)}  ({document.place(keys)})" for keys in found[:MAX_LISTED]]
        lines += ["  ..."] if len(found) > MAX_LISTED else []
        raise ConfigError("\n".join([f"{path} matches {len(found)} keys; give more of its path, or --all:", *lines]))
    return found


def _matches(data: Any, path: str) -> Iterator[Keys]:
    """Compares spellings instead of splitting the path, since a key may hold a dot."""
    for key in _keys_of(data):
        name = _spelling(key)
        if path == name:
            yield (key,)
        elif path.startswith(name + "."):
            yield from ((key, *tail) for tail in _matches(data[key], path[len(name) + 1 :]))


def _walk(data: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    yield keys, data
    for key in _keys_of(data):
        yield from _walk(data[key], (*keys, key))


def _keys_of(data: Any) -> dict[Any, Any] | range:
    return data if isinstance(data, dict) else range(len(data) if isinstance(data, list) else 0)


def _spelling(key: Any) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _suggestion(data: Any, path: str) -> str:
    import difflib

    by_name = {_spelling(keys[-1]): keys for keys, _ in _walk(data) if keys}
    close = difflib.get_close_matches(path.rpartition(".")[2], by_name, n=1)
    return f" (the nearest is {dotted(by_name[close[0]])})" if close else ""
