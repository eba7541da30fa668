"""Kubernetes operators that name only the master. The other nodes are learnt as they join."""

from collections.abc import Mapping

from launcher.cluster.sources.listing import Listing, number, read_host
from launcher.errors import ConfigError


def find(environ: Mapping[str, str]) -> Listing | None:
    master = "PET_MASTER_ADDR" if environ.get("PET_MASTER_ADDR") else "MASTER_ADDR"
    if environ.get("LWS_LEADER_ADDRESS"):
        source, master = "LeaderWorkerSet", "LWS_LEADER_ADDRESS"
        count, index = number(environ, "LWS_GROUP_SIZE"), number(environ, "LWS_WORKER_INDEX")
    elif not environ.get(master):
        return None
    elif sizes := environ.get("PET_NNODES"):
        if len(set(sizes.split(":"))) > 1:
            raise ConfigError(f"PET_NNODES={sizes} is elastic; this launcher needs a fixed number of nodes")
        source, count = "PyTorchJob", number({"PET_NNODES": sizes.partition(":")[0]}, "PET_NNODES")
        index = number(environ, "PET_NODE_RANK", "RANK")
    elif "KUBERNETES_SERVICE_HOST" in environ or "," in environ.get("LOCAL_RANK", "") or "LOCAL_RANK" not in environ:
        # AscendJob counts NPUs in WORLD_SIZE. The test above leaves out a worker of torchrun, which has these too.
        cards = number(environ, "LOCAL_WORLD_SIZE")
        source = "AscendJob" if cards else "MASTER_ADDR and WORLD_SIZE"
        count, index = (number(environ, "WORLD_SIZE") or 0) // (cards or 1), number(environ, "RANK")
    else:
        return None
    if not count or index is None:
        return None
    return Listing(source, [read_host(environ[master], master), *[""] * (count - 1)], index)
