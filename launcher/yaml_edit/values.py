"""Values as a user types them, and as one line of YAML."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import yaml

from launcher.errors import ConfigError
from launcher.yaml_edit.document import EXPONENT, TAG, Document

# Not YAML's whole list: `no`, `007` and `12:30` are meant as text.
NUMBER_OR_WORD = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false|null|True|False")
PLAIN_IN_FLOW = re.compile(r"(?!\.\.\.)[\w/.][\w/.+@=-]*")
PLAIN_IN_BLOCK = re.compile(r"(?!\.\.\.)[\w/.$]([\w/.+@=${},-]|[: ](?=[\w/.$]))*")


@dataclass(frozen=True)
class Typed:
    """A number or boolean with its spelling, so that 1e-6 is written as it was typed."""

    text: str
    data: Any


def parse_value(text: str) -> Any:
    """A number, boolean, null, flow list, flow map or quoted text. Anything else is text as it stands."""
    is_word = NUMBER_OR_WORD.fullmatch(text)
    if not is_word and text[:1] + text[-1:] not in ("[]", "{}", "''", '""'):
        return text
    try:
        root = Document(text, "value").root
    except ConfigError:
        return text
    is_braced_text = isinstance(root.data, dict) and any(not value.end > value.start for value in root.written)
    if root.end < len(text) or root.style == "block" or is_braced_text:
        return text
    return Typed(text, root.data) if is_word and root.data is not None else root.data


def render(value: Any, *, quote: str = "", in_flow: bool = False) -> str:
    """One line that reads back as `value`, under PyYAML and under Hydra. `quote` is the kind to prefer."""
    if isinstance(value, Typed):
        return value.text
    if isinstance(value, dict):
        entries = (f"{render(key, in_flow=True)}: {render(item, in_flow=True)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(render(item, in_flow=True) for item in value) + "]"
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if not quote and _can_be_plain(value, in_flow):
        return value
    if quote == "'" and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")


def _can_be_plain(text: str, in_flow: bool) -> bool:
    if not (PLAIN_IN_FLOW if in_flow else PLAIN_IN_BLOCK).fullmatch(text) or EXPONENT.fullmatch(text):
        return False
    resolver: Any = yaml.resolver.Resolver()
    return bool(resolver.resolve(yaml.ScalarNode, text, (True, False)) == TAG + "str")
