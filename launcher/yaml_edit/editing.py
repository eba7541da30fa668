"""Changing values by splicing the text, and parsing it again to prove each change."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.errors import ConfigError
from launcher.yaml_edit.document import Document, Node
from launcher.yaml_edit.paths import Keys, dotted, lookup
from launcher.yaml_edit.values import Typed, render

QUOTES = ("'", '"')
BLOCK_SCALARS = ("|", ">")
REST_OF_LINE = re.compile(r"[^\r\n]*")
COLON = re.compile(r"\s*:")
BLOCK_HEADER = re.compile(r"(?:[ \t]*[&!]\S*)*(?:[ \t]*[|>][-+0-9]*)?([ \t]+#[^\r\n]*)?")
ABSENT = object()


class Splice(NamedTuple):
    start: int
    end: int
    text: str
    unshares: bool = False  # gives an alias or a merged key a value of its own


def edit(document: Document, changes: Mapping[Keys, Any]) -> Document:
    """The document with each path set, or added with the maps above it."""
    changes = {keys: _keep_quoted(document, keys, value) for keys, value in changes.items()}
    seen = {document.text}
    while pending := [keys for keys, value in changes.items() if not _holds(document, keys, value)]:
        splices = [_splice(document, keys, changes[keys]) for keys in pending]
        # Anchors go first: their aliases may then need no change.
        text = _apply(document, [splice for splice in splices if not splice.unshares] or splices)
        refusal = f"{document.place(pending[0])}: cannot set {dotted(pending[0])} as the file is written"
        if text in seen or len(seen) > 2 * len(changes):
            raise ConfigError(f"{refusal}; edit it by hand")
        seen.add(text)
        try:
            document = Document(text, document.name)
        except ConfigError as error:
            raise ConfigError(f"{refusal}, since it would then read: {error}") from None
    return document


def _keep_quoted(document: Document, keys: Keys, value: Any) -> Any:
    """A number typed over quoted text is text too, as with a version."""
    is_quoted = lookup(document.data, keys) is not None and document.node(keys).style in QUOTES
    return value.text if isinstance(value, Typed) and is_quoted else value


def _holds(document: Document, keys: Keys, value: Any) -> bool:
    # Spellings are compared because 1 == 1.0 == True.
    return repr(lookup(document.data, keys, ABSENT)) == repr(value.data if isinstance(value, Typed) else value)


def _apply(document: Document, splices: list[Splice]) -> str:
    """Splices that touch an earlier one are left for the next round."""
    pieces, position = [document.text.removesuffix(document.body)], 0
    for number, splice in enumerate(sorted(splices, key=lambda splice: splice.start)):
        if splice.start > position or not number:
            pieces += [document.body[position : splice.start], splice.text]
            position = splice.end
    return "".join(pieces) + document.body[position:]


def _splice(document: Document, keys: Keys, value: Any) -> Splice:
    text, node = document.body, document.root
    for depth, key in enumerate(keys):
        changed = _changed(document, keys, depth, node.data, value)
        if node.target and isinstance(node.data, dict):
            alias, entry = text[node.start : node.end], render({key: changed})
            return Splice(node.start, node.end, f"{{<<: {alias}, {entry[1:]}", unshares=True)
        if node.target or (node.data is None and node.parent):
            return _replace(text, node, _with(node.data, key, changed))
        if key not in node.children or node.children[key].parent is not node:
            return _append(text, node, key, changed)._replace(unshares=key in node.children)
        node = node.children[key]
    return _replace(text, node, value)


def _changed(document: Document, keys: Keys, depth: int, data: Any, value: Any) -> Any:
    """What `data[keys[depth]]` becomes. Raises if `data` can hold no such key."""
    key, parent = keys[depth], dotted(keys[:depth]) or "the file"
    if isinstance(data, list) and key not in range(len(data) + 1):
        raise ConfigError(f"{document.place(keys)}: {parent} is a list of {len(data)}, so it can have no item {key}")
    if not isinstance(data, dict | list | None):
        raise ConfigError(f"{document.place(keys)}: {parent} is a single value, so it can have no key {key}")
    if depth + 1 == len(keys):
        return value
    child = lookup(data, [key])
    return _with(child, keys[depth + 1], _changed(document, keys, depth + 1, child, value))


def _with(data: Any, key: Any, value: Any) -> Any:
    return [*data[:key], value, *data[key + 1 :]] if isinstance(data, list) else {**(data or {}), key: value}


def _replace(text: str, node: Node, value: Any) -> Splice:
    in_flow = bool(node.parent and node.parent.style == "flow")
    new = render(value, quote=node.style if node.style in QUOTES else "", in_flow=in_flow)
    new = f"&{node.anchor} {new}" if node.anchor else new
    colon = COLON.match(text, node.key.end) if node.key else None
    if node.style in ("block", *BLOCK_SCALARS):
        start = colon.end() if colon else node.start
        header = BLOCK_HEADER.match(text, start)
        comment = (header and header[1]) or ""
        last = node.start + len(text[node.start : node.end].rstrip())
        return Splice(start, _end_of_line(text, last), (" " if colon else "") + new + comment)
    if node.start < node.end:
        return Splice(node.start, node.end, new, unshares=bool(node.target))
    if node.key and not colon:
        return Splice(node.key.end, node.key.end, f": {new}")
    start = colon.end() if colon else node.start
    return Splice(start, start, f" {new}")


def _append(text: str, node: Node, key: Any, value: Any) -> Splice:
    is_list = isinstance(node.data, list)
    if node.style == "flow":
        entry = render([value] if is_list else {key: value})[1:-1]
        position = node.written[-1].end if node.written else node.end - 1
        return Splice(position, position, f", {entry}" if node.written else entry)
    newline = "\r\n" if "\r\n" in text else "\n"
    entry = " " * node.indent + ("- " if is_list else f"{render(key, in_flow=True)}: ") + render(value)
    last = node
    while last.style == "block":
        last = last.written[-1]
    if last.style in BLOCK_SCALARS or not node.written:
        # These end after their last line break.
        lead = newline if text[: node.end][-1:] not in ("", "\n") else ""
        if lead and node.written and not is_list:
            # A line break here would become part of the scalar.
            start = node.written[-2].start
            return Splice(start, start, entry.lstrip() + newline + " " * node.indent)
        return Splice(node.end, node.end, lead + entry + newline)
    position = _end_of_line(text, node.end)
    return Splice(position, position, newline + entry)


def _end_of_line(text: str, position: int) -> int:
    rest = REST_OF_LINE.match(text, position)
    return rest.end() if rest else position
