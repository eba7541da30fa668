"""Slurm, with one task a node."""

from collections.abc import Mapping

from launcher.cluster.sources.listing import Listing, number, read_host
from launcher.errors import ConfigError
from launcher.log import logger


def find(environ: Mapping[str, str]) -> Listing | None:
    name = next((name for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST") if environ.get(name)), None)
    if not name:
        return None
    import hostlist

    try:
        hosts = [read_host(host, name) for host in hostlist.expand_hostlist(environ[name])]
    except hostlist.BadHostlist as error:
        raise ConfigError(f"{name}={environ[name][:80]} is not a Slurm host list: {error}") from None
    tasks = environ.get("SLURM_STEP_NUM_TASKS", "")
    if tasks.isdecimal() and int(tasks) > len(hosts):
        raise ConfigError("Slurm started several launchers on a node; use `srun --ntasks-per-node=1`")
    index = number(environ, "SLURM_NODEID")
    if name == "SLURM_JOB_NODELIST" and index is not None and len(hosts) > 1:
        logger.warning(
            "a batch script runs on only one of its %d nodes; launch with `srun --ntasks-per-node=1 launch-cluster`",
            len(hosts),
        )
    return Listing("Slurm", hosts, index)
