"""Which cards of which node serve each data-parallel rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from launcher.errors import ConfigError

# Whether an instance of `dp` ranks may begin on a node in use that has room for `room`. The first rule that places
# every instance wins: a node each as long as there are enough, then sharing, and only then splitting to fill gaps.
SHARING_RULES: tuple[Callable[[int, int], bool], ...] = (
    lambda room, dp: False,
    lambda room, dp: room >= dp,
    lambda room, dp: True,
)


@dataclass(frozen=True)
class Server:
    """One `vllm serve`: an instance's ranks on one node. The one with rank 0 answers HTTP for the instance."""

    instance: int  # prefill instances count first
    node: int
    slot: int  # its place among the node's servers
    first_rank: int
    ranks: int
    cards: tuple[int, ...]

    @property
    def command_name(self) -> str:
        return f"infer-{self.slot}" if self.slot else "infer"


def place(instances: int, tp: int, dp: int, cards: Mapping[int, Sequence[int]]) -> list[Server]:
    """`cards` gives each node's, in node order. A rank's `tp` cards lie on one node. Raises ConfigError."""
    room = sum(len(offered) // tp for offered in cards.values())
    if room < instances * dp:
        raise ConfigError(_shortage(instances, tp, dp, cards, room))
    return next(filter(None, (_fill(instances, tp, dp, cards, rule) for rule in SHARING_RULES)))


def _fill(
    instances: int, tp: int, dp: int, cards: Mapping[int, Sequence[int]], may_share: Callable[[int, int], bool]
) -> list[Server] | None:
    servers: list[Server] = []
    instance = rank = 0
    for node, free in cards.items():
        slot = 0
        while len(free) >= tp and (not slot or may_share(len(free) // tp, dp)):
            ranks = min(dp - rank, len(free) // tp)
            servers.append(Server(instance, node, slot, rank, ranks, tuple(free[: ranks * tp])))
            free, slot = free[ranks * tp :], slot + 1
            instance, rank = divmod(instance * dp + rank + ranks, dp)
            if instance == instances:
                return servers
    return None


def _shortage(instances: int, tp: int, dp: int, cards: Mapping[int, Sequence[int]], room: int) -> str:
    most = max(map(len, cards.values()), default=0)
    if tp > most:
        return (
            f"tensor_parallel_size is {tp}, but an inference node has at most {most} card(s), and one rank cannot "
            "span nodes; lower it and raise data_parallel_size"
        )
    nodes = -(-instances * dp // (most // tp))
    return (
        f"{instances} inference instance(s) of tp {tp} x dp {dp} need {instances * tp * dp} cards on {nodes} nodes, "
        f"but the {len(cards)} inference node(s) have room for {room * tp}; add nodes and raise master_train_index, "
        "or make the instances fewer or smaller"
    )
