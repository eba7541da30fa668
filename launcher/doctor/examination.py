"""Asking the nodes: each about itself, then each about its peers."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.cluster import Cluster, Node
from launcher.errors import LaunchError
from launcher.job import Job
from launcher.recipes.base import must_exist
from launcher.relocation import Relocation
from launcher.remote.hosts import side_by_side

# Beyond these, every pair would take long and tell nothing new.
NEIGHBOURS = 32

Ask = Callable[..., Any]


@dataclass
class Examination:
    job: Job
    cluster: Cluster
    relocation: Relocation
    facts: dict[Node, dict[str, Any]] = field(default_factory=dict)
    calls: dict[Node, list[tuple[Node, int]]] = field(default_factory=dict)
    unreachable: dict[Node, LaunchError] = field(default_factory=dict)

    def folders(self, node: Node) -> dict[str, str]:
        """Those that the node writes in, by their keys."""
        saves = self.job.checkpoint_dir if "train" in node.roles else None
        paths = {"run_dir": self.job.settings.run_dir, "checkpoint_dir": saves}
        return {key: str(self.relocation.there(path)) for key, path in paths.items() if path}

    def ports(self, node: Node) -> dict[int, str]:
        settings, keys = self.job.settings, []
        if node is self.cluster.master:
            keys += ["port", "master_port"] + ["ray_port"] * self.job.uses_ray
            keys += ["dashboard_port"] * (self.job.uses_ray and settings.dashboard)
        if self.job.infer and "infer" in node.roles:
            keys += ["infer_port"] + ["proxy_port"] * (node is self.cluster.infer_nodes[0])
        return {getattr(settings, key): key for key in keys}

    def inputs(self, node: Node) -> list[str]:
        job = self.job
        paths = [path for path in job.infer_paths if path != job.checkpoint_dir] if "infer" in node.roles else []
        if "train" in node.roles:
            paths += [must_exist(keys, path) for keys, path in job.recipe.inputs()]
        return [str(self.relocation.there(path)) for path in dict.fromkeys(paths)]

    def run(self, ask: Ask, nodes: Sequence[Node]) -> None:
        """`ask(node, op, **args)` calls a function of `probes` there."""
        nonce = secrets.token_hex(6) if len(nodes) > 1 else None
        self._gather(lambda node: self._examine(ask, node, nonce), nodes)
        self._gather(lambda node: _clock(ask, node), list(self.facts))
        self._gather(lambda node: self._look_at_peers(ask, node, nonce), list(self.facts))

    def _gather(self, work: Callable[[Node], dict[str, Any]], nodes: Iterable[Node]) -> None:
        for node, outcome in sorted(side_by_side(work, nodes), key=lambda pair: pair[0].index):
            if isinstance(outcome, LaunchError):
                self.unreachable[node] = outcome
                self.facts.pop(node, None)
            else:
                self.facts.setdefault(node, {}).update(outcome)

    def _examine(self, ask: Ask, node: Node, nonce: str | None) -> Any:
        folders = self.folders(node)
        return ask(
            node,
            "examine",
            env_scripts=self.job.settings.env_scripts,
            ports=list(self.ports(node)),
            folders=list(folders.values()),
            inputs=self.inputs(node),
            checkpoint_dir=folders.get("checkpoint_dir") if node is self.cluster.master else None,
            nonce=nonce,
        )

    def _look_at_peers(self, ask: Ask, node: Node, nonce: str | None) -> Any:
        nodes, master = self.cluster.nodes, self.cluster.master
        following = (nodes[(node.index + step) % len(nodes)] for step in range(1, min(NEIGHBOURS + 1, len(nodes))))
        peers = [peer for peer in dict.fromkeys([master, *following]) if peer is not node and peer.host]
        if nonce:
            calls = [(peer, port) for peer in peers if peer in self.facts for port in self.facts[peer]["listening"]]
        else:
            calls = [(peer, self.job.settings.port) for peer in peers if peer not in self.unreachable]
        self.calls[node] = calls
        marks = self.facts[master]["folders"].values() if master in self.facts else ()
        return ask(
            node,
            "look_at_peers",
            names=[one.host for one in nodes if one.host],
            calls=[(peer.host, port, nonce and f"{nonce}-{peer.index}") for peer, port in calls],
            marks=[folder["mark"] for folder in marks if folder["mark"]],
        )


def _clock(ask: Ask, node: Node) -> dict[str, Any]:
    """How far its clock is ahead of ours, give or take `doubt`."""
    before = time.time()
    theirs = ask(node, "tell_time")
    after = time.time()
    return {"ahead": theirs - (before + after) / 2, "doubt": (after - before) / 2}
