"""Why an attempt ended, from what all nodes reported when they cleared it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.cluster import Cluster
from launcher.runtime import causes
from launcher.runtime.policy import EndReason

MOST_CONSEQUENCES = 10


@dataclass(frozen=True)
class Finding:
    detail: str  # what the launcher saw
    status: int
    first_error: str | None
    node: int | None  # where it began
    consequences: list[str]

    @property
    def signature(self) -> str:
        return f"{self.status} {causes.signature(self.first_error or self.detail)}"

    def __str__(self) -> str:
        return self.detail + (f"\nfirst error: {self.first_error}" if self.first_error else "")


def find_root_cause(
    cluster: Cluster, ending: EndReason, reports: Mapping[int, Mapping[str, Any]], losses: Sequence[str]
) -> Finding:
    if ending.kind in ("finished", "evicted", "interrupted"):
        return Finding(ending.detail, ending.status, None, ending.node, [])
    indices = {node.ip: node.index for node in cluster.nodes}
    latest = max((report["received"] for report in reports.values()), default=0.0)
    # Ages are by each node's own clock, and arrivals by ours, so no two clocks are compared.
    error_lines = causes.order(
        causes.ErrorLine(
            **error | {"age": error["age"] + latest - report["received"], "node": indices.get(error["ip"], index)}
        )
        for index, report in reports.items()
        for error in report["errors"]
    )
    seen = [(error_line.node, f"{cluster.nodes[error_line.node]}: {error_line.text}") for error_line in error_lines]
    origins: list[tuple[int | None, str]] = []
    # A dead node or raylet explains whatever the trainer then said, even if we heard from the trainer first.
    origins += [(ending.node if ending.detail == loss else None, loss) for loss in losses]
    origins += [
        (index, f"on {cluster.nodes[index]}, Ray failed: {report['ray_death']}")
        for index, report in sorted(reports.items(), key=lambda item: item[0] != ending.node)
        if report["ray_death"]
    ]
    if origins or seen:
        origins += seen
        node, first = origins[0]
        later = [text for _, text in origins[1 : 1 + MOST_CONSEQUENCES]]
        return Finding(ending.detail, ending.status, None if first == ending.detail else first, node, later)
    last_lines = reports.get(ending.node, {}).get("last_lines", {}) if ending.node is not None else {}
    said = next((line for name, line in last_lines.items() if name in ending.detail and line), None)
    return Finding(ending.detail + (f" after printing: {said}" if said else ""), ending.status, None, ending.node, [])
