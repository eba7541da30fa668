"""The cluster as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Node:
    index: int
    host: str  # as the source spells it; empty where a scheduler names only the master
    roles: tuple[str, ...]  # "train", "infer" or both
    ip: str | None = None

    @property
    def address(self) -> str:
        """The best that is known, which before a launch may be a name or a placeholder."""
        return self.ip or self.host or f"node-{self.index}"

    def __str__(self) -> str:
        name = self.host or self.ip
        return f"node {self.index} ({name})" if name else f"node {self.index}"


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    master_index: int = 0
    infer_master_index: int | None = None
    this_index: int | None = None
    source: str = ""
    shared_conf: bool = True

    @property
    def master(self) -> Node:
        return self.nodes[self.master_index]

    @property
    def this(self) -> Node:
        assert self.this_index is not None
        return self.nodes[self.this_index]

    @cached_property
    def train_nodes(self) -> tuple[Node, ...]:
        """In rank order, so the master comes first."""
        return (self.master, *(node for node in self.nodes if "train" in node.roles and node is not self.master))

    @cached_property
    def infer_nodes(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if "infer" in node.roles)

    def with_ips(self, ips: Sequence[str | None]) -> "Cluster":
        return replace(self, nodes=tuple(replace(node, ip=ip) for node, ip in zip(self.nodes, ips, strict=True)))


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
