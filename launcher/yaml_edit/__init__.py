"""Reading YAML as Hydra reads it, and editing it by path with every other byte left alone."""

from launcher.yaml_edit.document import Document, load_yaml
from launcher.yaml_edit.editing import edit
from launcher.yaml_edit.interpolation import Resolver, UnresolvedError, escape
from launcher.yaml_edit.paths import Keys, dotted, find, flatten, leaves, locate, lookup
from launcher.yaml_edit.values import Typed, parse_value, render

__all__ = [
    "Document",
    "Keys",
    "Resolver",
    "Typed",
    "UnresolvedError",
    "dotted",
    "edit",
    "escape",
    "find",
    "flatten",
    "leaves",
    "load_yaml",
    "locate",
    "lookup",
    "parse_value",
    "render",
]
