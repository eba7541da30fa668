"""The plain data that recipes take and give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from launcher.devices import Devices


@dataclass(frozen=True)
class Member:
    """What a node reported on joining. `links` has one entry for each visible chip."""

    devices: Devices
    links: Sequence[Mapping[str, str]] = ()


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # set only where the node has no value
    unset: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()  # must be free before it starts
    ready_url: str | None = None  # answers 200 once it is ready


@dataclass(frozen=True)
class Problem:
    message: str
    fatal: bool = True
    missing: bool = False  # only a path is absent, which proves nothing away from the cluster


class Step(NamedTuple):
    """The checkpoint that an attempt begins with."""

    number: int
    path: Path
