"""The placed servers of one cluster, with their addresses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.cluster import Cluster, Node
from launcher.cluster.model import endpoint
from launcher.devices import Devices
from launcher.errors import ConfigError
from launcher.recipes.inference.config import InferConfig
from launcher.recipes.inference.placement import Server, place
from launcher.settings import Settings

USUAL_CARDS = 8


@dataclass(frozen=True)
class Fleet:
    settings: Settings
    cluster: Cluster
    config: InferConfig
    servers: Sequence[Server]

    @cached_property
    def heads(self) -> list[Server]:
        """Each instance's first server, by instance."""
        return [server for server in self.servers if not server.first_rank]

    @cached_property
    def is_packed(self) -> bool:
        return any(server.slot for server in self.servers)

    @property
    def proxy_node(self) -> Node:
        return self.cluster.infer_nodes[0]

    @property
    def proxy_url(self) -> str:
        return f"http://{endpoint(self.proxy_node.address, self.settings.proxy_port)}"

    def role(self, server: Server) -> str:
        return "prefill" if server.instance < self.config.prefills else "decode"

    def host(self, server: Server) -> str:
        return self.cluster.nodes[server.node].address

    def port(self, server: Server) -> int:
        return self.settings.infer_port + server.slot

    def url(self, server: Server) -> str:
        return f"http://{endpoint(self.host(server), self.port(server))}"

    def urls(self, role: str) -> list[str]:
        return [self.url(head) for head in self.heads if self.role(head) == role]


def place_fleet(settings: Settings, config: InferConfig, cluster: Cluster, devices: Sequence[Devices]) -> Fleet:
    """`devices` are by node. Raises ConfigError if the instances do not fit."""
    if not cluster.infer_nodes:
        raise ConfigError(
            f"work_mode={settings.work_mode} has no inference node: those are the nodes below the train master, "
            "so raise master_train_index, or flag a train node as the infer master in hosts.conf"
        )
    config = _sized(config, cluster, devices[cluster.infer_nodes[0].index])
    cards = {}
    for node in cluster.infer_nodes:
        offer = shared_cards if "train" in node.roles else _offered
        cards[node.index] = offer(settings, config, cluster, devices[node.index])
    return Fleet(settings, cluster, config, _place(config, cards))


def shared_cards(settings: Settings, config: InferConfig, cluster: Cluster, devices: Devices) -> tuple[int, ...]:
    """The last cards of a node that also trains, or all of them if the instances do not fit.

    The node decides alone, before Ray starts, so it takes its peers to be like itself.
    """
    config = _sized(config, cluster, devices)
    offered = _offered(settings, config, cluster, devices)
    try:
        servers = _place(config, {node.index: offered for node in cluster.infer_nodes})
    except ConfigError:
        return offered
    taken = sum(len(server.cards) for server in servers if "train" in cluster.nodes[server.node].roles)
    cards = devices.visible or offered
    return cards[len(cards) - taken :]


def _place(config: InferConfig, cards: dict[int, tuple[int, ...]]) -> list[Server]:
    return place(config.prefills + config.decodes, config.tp, config.dp, cards)


def _sized(config: InferConfig, cluster: Cluster, devices: Devices) -> InferConfig:
    """With an infer_cmd and no infer YAML, each node is one instance."""
    return config if config.document else replace(config, prefills=len(cluster.infer_nodes), tp=devices.count or 1)


def _offered(settings: Settings, config: InferConfig, cluster: Cluster, devices: Devices) -> tuple[int, ...]:
    """A host with only CPUs is taken to have whatever the instances need."""
    ranks = -(-(config.prefills + config.decodes) * config.dp // len(cluster.infer_nodes))
    assumed = settings.cards_per_node or max(USUAL_CARDS, min(ranks * config.tp, 1024))
    return (devices.visible if devices.visible or devices.chips else tuple(range(assumed)))[: config.cards_per_node]
