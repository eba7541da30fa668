"""YAML text into plain data, and into a tree that remembers where each value is written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import ConfigError
from launcher.files import read_config

MAX_DEPTH = 64
MAX_VALUES = 250_000
# A long text counts as several values, or aliases could repeat it without bound.
CHARACTERS_A_VALUE = 64

BOM = "\ufeff"
TAG = "tag:yaml.org,2002:"
TYPED_TAGS = {TAG + name for name in ("null", "bool", "int", "float")}
# Hydra reads 1e-6 as a number, where YAML 1.1 wants 1.0e-6.
EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+")
Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Node:
    """A value and its place in the text, from its anchor to its last character."""

    start: int
    end: int
    line: int
    data: Any = None
    text: str = ""
    style: str = ""  # a quote, | or > for a scalar; "block" or "flow" for a collection
    anchor: str | None = None
    target: "Node | None" = None  # what an alias stands for
    indent: int = 0  # the column of a block collection's keys or dashes
    written: "list[Node]" = field(default_factory=list)  # items, or keys and values in turn
    children: "dict[Any, Node]" = field(default_factory=dict)  # by key or index, merged keys included
    key: "Node | None" = None
    parent: "Node | None" = None
    size: int = 1
    height: int = 0


class Document:
    """One parsed YAML file. `name` is what errors call it."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.text = text
        self.body = text.removeprefix(BOM)
        self.root = _Parser(self.body, name).parse()
        self.data: Any = self.root.data

    @classmethod
    def read(cls, path: Path) -> "Document":
        return cls(read_config(path, exact=True), str(path))

    def node(self, keys: Iterable[Any]) -> Node:
        """Where the value at `keys` is written, or the nearest value above it."""
        node = self.root
        for key in keys:
            if key not in node.children:
                break
            node = node.children[key]
        return node.target or node

    def place(self, keys: Iterable[Any]) -> str:
        """`file:line`, for a message about the value at `keys`."""
        node = self.node(keys)
        return f"{self.name}:{(node.key or node).line}"


def load_yaml(path: Path) -> Any:
    """A YAML file as dicts, lists and scalars, or None if it is empty. Raises ConfigError."""
    return Document.read(path).data


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self.anchors: dict[str, Node] = {}
        self.size = 0

    def parse(self) -> Node:
        try:
            self.loader = Loader(self.text)
            roots = [self._node(0) for event in iter(self.loader.get_event, None) if _starts_document(event)]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except (yaml.YAMLError, UnicodeError):
            found = yaml.reader.Reader.NON_PRINTABLE.search(self.text)
            line = self.text.count("\n", 0, found.start() if found else 0) + 1
            raise self._error(line, "YAML allows no control character here; remove it") from None
        roots = [root for root in roots if root.end > root.start]
        if len(roots) > 1:
            raise self._error(roots[1].line, "a second YAML document starts here; keep one in a file")
        end = len(self.text)
        return roots[0] if roots else Node(end, end, 1)

    def _node(self, depth: int) -> Node:
        event = self.loader.get_event()
        node = Node(event.start_mark.index, event.end_mark.index, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            self._alias(node, str(event.anchor))
        elif isinstance(event, yaml.ScalarEvent):
            self._scalar(node, event)
        self.size += node.size
        if self.size > MAX_VALUES:
            raise self._error(node.line, f"more than {MAX_VALUES:,} values once aliases are expanded, the limit")
        if depth + node.height > MAX_DEPTH:
            raise self._error(node.line, f"values are nested more than {MAX_DEPTH} deep, the limit")
        if isinstance(event, yaml.CollectionStartEvent):
            self._collection(node, event, depth)
        if event.anchor and not node.target:
            node.anchor = event.anchor
            self.anchors[event.anchor] = node
        return node

    def _alias(self, node: Node, anchor: str) -> None:
        if anchor not in self.anchors:
            raise self._error(node.line, f"*{anchor} names no finished &{anchor} above it; quote it if it is text")
        node.target = target = self.anchors[anchor]
        node.data, node.children, node.size, node.height = target.data, target.children, target.size, target.height

    def _scalar(self, node: Node, event: yaml.ScalarEvent) -> None:
        node.data = node.text = event.value
        node.style = event.style or ""
        node.size += len(node.text) // CHARACTERS_A_VALUE
        tag = event.tag or self.loader.resolve(yaml.ScalarNode, node.text, event.implicit)
        if not (event.tag or node.style) and EXPONENT.fullmatch(node.text):
            tag = TAG + "float"
        if tag in TYPED_TAGS:
            try:
                node.data = self.loader.yaml_constructors[tag](self.loader, yaml.ScalarNode(tag, node.text))
            except (ValueError, LookupError, OverflowError):
                kind = tag.removeprefix(TAG)
                raise self._error(node.line, f"{node.text[:40]!r} is no {kind}; quote it if it is text") from None

    def _collection(self, node: Node, event: Any, depth: int) -> None:
        node.style = "flow" if event.flow_style else "block"
        while not self.loader.check_event(yaml.MappingEndEvent, yaml.SequenceEndEvent):
            child = self._node(depth + 1)
            child.parent = node
            node.written.append(child)
            node.size += child.size
            node.height = max(node.height, child.height + 1)
        closing = self.loader.get_event()
        node.indent = event.end_mark.column
        if isinstance(event, yaml.MappingStartEvent):
            node.children = self._entries(node.written)
            node.data = {key: child.data for key, child in node.children.items()}
        else:
            # A list that is level with its key is marked after its first dash, any other before it.
            node.indent -= not self.text.startswith("-", node.end)
            node.children = dict(enumerate(node.written))
            node.data = [child.data for child in node.written]
        node.end = closing.end_mark.index if event.flow_style else node.written[-1].end

    def _entries(self, written: list[Node]) -> dict[Any, Node]:
        merged: dict[Any, Node] = {}
        own: dict[Any, Node] = {}
        for key, value in zip(written[::2], written[1::2], strict=True):
            value.key = key
            if isinstance(key.data, dict | list):
                raise self._error(key.line, "a key cannot be a list or a map; quote a value that starts with { or [")
            if key.text == "<<" and not key.style:
                for source in value.children.values() if isinstance(value.data, list) else [value]:
                    if not isinstance(source.data, dict):
                        raise self._error(key.line, "<< merges only maps")
                    merged.update({name: child for name, child in source.children.items() if name not in merged})
            elif key.data in own and own[key.data].data != value.data:
                first = own[key.data].key or key
                raise self._error(key.line, f"{key.text} is also set on line {first.line}; remove one of the two")
            else:
                own[key.data] = value
        return merged | own

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        mark, opening = error.problem_mark, error.context_mark
        line = mark.line + 1 if mark else 1
        message = f"this is not valid YAML: {error.problem}"
        if opening and opening.line + 1 != line:
            message += f" ({error.context} from line {opening.line + 1})"
        if mark and self.text.startswith("\t", mark.index):
            message += "; indent with spaces, not tabs"
        return self._error(line, message)

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.name}:{line}: {message}")


def _starts_document(event: yaml.Event) -> bool:
    return isinstance(event, yaml.DocumentStartEvent)
