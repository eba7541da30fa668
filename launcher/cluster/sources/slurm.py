"""Slurm, with one task a node."""

from collections.abc import Mapping

from launcher.cluster.sources.listing import Listing, number, read_host
from launcher.errors import ConfigError


def find(environ: Mapping[str, str]) -> Listing | None:
    name = next((name for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST") if environ.get(name)), None)
    if not name:
        return None
    import hostlist

    try:
        hosts = [read_host(host, name) for host in hostlist.expand_hostlist(environ[name])]
    except hostlist.BadHostlist as error:
        raise ConfigError(f"{name}={environ[name][:80]} is not a Slurm host list: {error}") from None
    if (number(environ, "SLURM_STEP_NUM_TASKS") or 0) > len(hosts) > 1:
        raise ConfigError("Slurm started several launchers on a node; use `srun --ntasks-per-node=1`")
    return Listing("Slurm", hosts, number(environ, "SLURM_NODEID"))
