"""Keeping users' text as text, on its way through kubectl and the kubelet."""

import re
from typing import Any

import yaml

from launcher.errors import ConfigError

LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
# kubectl reads more as numbers and truths than PyYAML does, such as 1e3, 0o7 and y.
SAFELY_BARE = re.compile(r"(?![yn]$)(--|/)?[a-z][\w./-]*", re.IGNORECASE | re.ASCII)


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style=None if SAFELY_BARE.fullmatch(text) else '"'
    ),
)


def to_yaml(document: object) -> str:
    return yaml.dump(document, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def literal(text: str) -> str:
    """In a container's command, arguments and variables, the kubelet expands $(NAME) and halves $$."""
    return text.replace("$", "$$")


def object_name(text: str, option: str) -> str:
    if len(text) > 253 or not re.fullmatch(rf"{LABEL}(\.{LABEL})*", text):
        raise ConfigError(f"{option} {text[:80]!r}: a Kubernetes name has lower-case letters, digits, - and .")
    return text


def quantity(text: str, option: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?([KMGTP]i|[mkMGTP])?", text):
        raise ConfigError(f"{option} {text[:80]!r}: expected a quantity such as 16, 500m or 64Gi")
    return text
