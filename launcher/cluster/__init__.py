"""Who is in the job, and what each node does."""

from launcher.cluster.model import Cluster, Node
from launcher.cluster.sources import find_cluster

__all__ = ["Cluster", "Node", "find_cluster"]
