"""`config get` and `config set`."""

import argparse
import json
import os
from pathlib import Path

from launcher.errors import ConfigError
from launcher.files import write_atomically
from launcher.yaml_edit import Document, Keys, Resolver, dotted, edit, find, locate, lookup, parse_value


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    reader = actions.add_parser("get", help="print one value; a list or a map as JSON")
    reader.add_argument("file", metavar="FILE", type=Path)
    reader.add_argument("path", metavar="PATH", help="a dotted path such as a.b.0.c, or its end if that is unique")
    reader.add_argument("--all", action="store_true", help="print PATH=VALUE for every match")
    reader.add_argument("--resolve", action="store_true", help="work out ${...} as Hydra would from this folder")
    writer = actions.add_parser("set", help="change values, and no other byte of the file")
    writer.add_argument("file", metavar="FILE", type=Path)
    writer.add_argument("changes", metavar="PATH=VALUE", nargs="+", help="+PATH=VALUE adds a key, by its full path")
    writer.add_argument("--all", action="store_true", help="change every key whose path ends with PATH")
    writer.add_argument("--text", action="store_true", help="take each VALUE as text, even 12, true or [a]")


def run(args: argparse.Namespace) -> int:
    document = Document.read(args.file)
    if args.action == "get":
        for keys in find(document, args.path, every=args.all):
            print((f"{dotted(keys)}=" if args.all else "") + _show(document, keys, resolve=args.resolve))
        return 0
    edited = document
    for change in [*args.changes, *args.rest]:
        edited = _change(edited, change, every=args.all, as_text=args.text)
    if edited.text != document.text:
        write_atomically(args.file, edited.text)
    return 0


def _show(document: Document, keys: Keys, *, resolve: bool) -> str:
    value = lookup(document.data, keys)
    if type(value) in (int, float):
        return document.node(keys).text
    if resolve:
        value = Resolver(document.data, Path.cwd(), os.environ).get(keys)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _change(document: Document, change: str, *, every: bool, as_text: bool) -> Document:
    path, equals, text = change.partition("=")
    if not equals or not all(path.lstrip("+").split(".")):
        raise ConfigError(f"{change!r} is not PATH=VALUE, as in trainer.nnodes=2")
    if path.startswith("+"):
        targets = [locate(document.data, path.lstrip("+"))]
    else:
        targets = find(document, path, every=every, hint="; to add it, put + before its full path")
    return edit(document, dict.fromkeys(targets, text if as_text else parse_value(text)))
