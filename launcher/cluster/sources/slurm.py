"""Slurm, with one task a node."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product

from launcher.cluster.sources.listing import MAX_NODES, Listing, number, read_host
from launcher.errors import ConfigError
from launcher.log import logger


def find(environ: Mapping[str, str]) -> Listing | None:
    name = next((name for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST") if environ.get(name)), None)
    if not name:
        return None
    try:
        hosts = [read_host(host, name) for host in expand(environ[name])]
    except ValueError as error:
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


def expand(text: str) -> list[str]:
    """`npu[08-10,12],big` into its names, in order. The library for this has no wheel."""
    if not re.fullmatch(r"(?:[^][]|\[[^][]*\])*", text):
        raise ValueError("its brackets do not pair up")
    patterns = (re.split(r"[][]", pattern) for pattern in re.findall(r"(?:[^][,]|\[[^]]*\])+", text))
    choices = ([_few(_numbers(part)) if n % 2 else [part] for n, part in enumerate(parts)] for parts in patterns)
    return _few("".join(name) for parts in choices for name in product(*parts))


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        if not found or (last := int(found[2] or found[1])) < int(found[1]):
            raise ValueError(f"{span[:20]!r} is no range")
        yield from (str(value).zfill(len(found[1])) for value in range(int(found[1]), last + 1))


def _few(names: Iterable[str]) -> list[str]:
    if len(taken := list(islice(names, MAX_NODES + 1))) > MAX_NODES:
        raise ValueError(f"it has over {MAX_NODES} names")
    return taken
