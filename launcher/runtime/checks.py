"""What the master makes of the nodes' answers to `prepare`, before an attempt starts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.cluster import Cluster
from launcher.cluster.network import name_nodes
from launcher.errors import ConfigError, LaunchError
from launcher.plan import Member

FIRST_RAY_WITH_TOKENS = (2, 52)

Facts = Sequence[Mapping[str, Any]]


def has_tokens(ray_version: str) -> bool:
    return tuple(map(int, ray_version.split(".")[:2])) >= FIRST_RAY_WITH_TOKENS


def require_same_versions(cluster: Cluster, facts: Facts, *, guarded: bool) -> None:
    """Ray's nodes must match down to the patch level, and no retry would change that."""
    masters = facts[cluster.master_index]["versions"]
    for node in cluster.train_nodes:
        for name, version in facts[node.index]["versions"].items():
            if version != masters[name]:
                raise LaunchError(
                    f"{node} has {name} {version}, but the master has {masters[name]}; install the same on every node"
                )
    if guarded and masters and not has_tokens(masters["Ray"]):
        raise ConfigError(
            f"Ray {masters['Ray']} has no authentication, so anyone who can reach it can run code on the cluster; "
            "upgrade to Ray 2.52 or later, or accept that with RAY_AUTH_MODE=disabled on every node"
        )


def unseen_paths(cluster: Cluster, facts: Facts) -> Iterator[str]:
    for path in dict.fromkeys(path for fact in facts for path in fact["missing"]):
        blind = name_nodes(node for node in cluster.nodes if path in facts[node.index]["missing"])
        yield f"{blind} cannot see {path}, which inference needs; mount it there"


def unhealthy_chips(cluster: Cluster, members: Sequence[Member]) -> Iterator[str]:
    for node, member in zip(cluster.nodes, members, strict=True):
        if unhealthy := member.devices.unhealthy:
            yield f"{node}: " + ", ".join(f"{chip} is {chip.health}" for chip in unhealthy)


def oddities(cluster: Cluster, members: Sequence[Member], facts: Facts) -> Iterator[str]:
    counts = [members[node.index].devices.count for node in cluster.train_nodes]
    usual = Counter(counts).most_common(1)[0][0]
    if odd := name_nodes(node for node, count in zip(cluster.train_nodes, counts, strict=True) if count != usual):
        yield f"most train nodes have {usual} devices, but not {odd}"
    if cramped := name_nodes(node for node in cluster.nodes if facts[node.index]["small_shm"] is not None):
        yield (
            f"/dev/shm is under 1 GiB on {cramped}, which slows Ray and can crash data loaders; "
            "enlarge it (docker run --shm-size, or an emptyDir with medium: Memory)"
        )
