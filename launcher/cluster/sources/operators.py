"""Kubernetes operators that name only the master. The other nodes are learnt as they join."""

from collections.abc import Mapping

from launcher.cluster.sources.listing import Listing, number, read_host
from launcher.errors import ConfigError

# Under these, MASTER_ADDR, RANK and WORLD_SIZE are torchrun's or a batch script's, and count processes.
OTHER_OWNERS = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
MAX_WORLD_DIGITS = 9


def find(environ: Mapping[str, str]) -> Listing | None:
    if environ.get("LWS_LEADER_ADDRESS"):
        size = number(environ, "LWS_GROUP_SIZE")
        return _listing("LeaderWorkerSet", environ, "LWS_LEADER_ADDRESS", size, number(environ, "LWS_WORKER_INDEX"))
    if any(name in environ for name in OTHER_OWNERS):
        return None
    if environ.get("PET_NNODES"):
        return _kubeflow(environ)
    if not (environ.get("MASTER_ADDR") and environ.get("WORLD_SIZE")):
        return None
    index = number(environ, "RANK", "JOB_COMPLETION_INDEX")
    if index is None:
        return None
    # AscendJob counts NPUs in WORLD_SIZE. Volcano's pytorch plugin and the older PyTorchJob count pods.
    world, cards = environ["WORLD_SIZE"].strip(), number(environ, "LOCAL_WORLD_SIZE")
    if not world.isdecimal() or len(world) > MAX_WORLD_DIGITS or int(world) % (cards or 1):
        per_node = f", and a multiple of LOCAL_WORLD_SIZE={cards}" if cards else ""
        raise ConfigError(f"WORLD_SIZE={world[:80]} is not valid; expected a whole number{per_node}")
    count = _count("WORLD_SIZE", str(int(world) // (cards or 1)))
    return _listing("AscendJob" if cards else "MASTER_ADDR and WORLD_SIZE", environ, "MASTER_ADDR", count, index)


def _kubeflow(environ: Mapping[str, str]) -> Listing:
    """Its WORLD_SIZE counts processes, so only PET_NNODES tells the number of pods."""
    sizes = environ["PET_NNODES"]
    master = next((name for name in ("PET_MASTER_ADDR", "MASTER_ADDR") if environ.get(name)), None)
    if len(set(sizes.split(":"))) > 1 or not master:
        raise ConfigError(
            f"this PyTorchJob (PET_NNODES={sizes[:80]}) is elastic or has no master; "
            "give it one Master replica, a fixed number of Workers and no elasticPolicy"
        )
    count = _count("PET_NNODES", sizes.partition(":")[0])
    index = number(environ, "PET_NODE_RANK", "RANK", "JOB_COMPLETION_INDEX")
    return _listing("PyTorchJob", environ, master, count, index)


def _count(name: str, text: str) -> int | None:
    return number({name: text}, name)


def _listing(source: str, environ: Mapping[str, str], master: str, count: int | None, index: int | None) -> Listing:
    if not count or index is None:
        lack = "this pod's rank" if count else "the number of pods"
        raise ConfigError(f"{master} is set, as {source} sets it, but no variable gives {lack}; or use --set hosts=")
    return Listing(source, [read_host(environ[master], master), *[""] * (count - 1)], index)
