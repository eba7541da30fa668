"""The `VC_*` variables: Volcano's, those of Huawei's platforms, and our own exports."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path

from launcher.cluster.sources.listing import Listing, literal_ip, number, read_hosts
from launcher.errors import ConfigError
from launcher.files import read_config

MOUNT = Path("/etc/volcano")
LEADING_TASKS = ("MASTER", "HEAD", "CHIEF")


def find(environ: Mapping[str, str], mount: Path = MOUNT) -> Listing | None:
    tasks = {
        match[1]: read_hosts(text, name)
        for name, text in environ.items()
        if (match := re.fullmatch(r"VC_(\w+)_HOSTS", name)) and text.strip()
    }
    origin = "VC_{}_HOSTS"
    if not tasks:
        tasks = {path.stem.upper(): read_hosts(read_config(path), str(path)) for path in mount.glob("*.host")}
        origin = f"{mount} (task {{}})"
    if not any(tasks.values()):
        return None
    index = number(environ, "VC_TASK_INDEX", "VK_TASK_INDEX", "MA_TASK_INDEX")
    if (cut := tasks.get("TASK")) and tasks.get("WORKER", [])[: len(cut)] == cut:
        return Listing("VC_WORKER_HOSTS", tasks["WORKER"], index, shared_conf=environ.get("IS_SHARED_CONF") != "0")
    if cut and tasks.keys() <= {"TASK", "WORKER"}:
        return Listing(origin.format("TASK"), cut, index, shared_conf=True)
    order = sorted(tasks, key=lambda task: (task not in LEADING_TASKS, task))
    if len(order) > 1 or index is None:
        index = _find_pod([tasks[task] for task in order], index, environ)
    return Listing(" and ".join(map(origin.format, order)), [host for task in order for host in tasks[task]], index)


def _find_pod(tasks: list[list[str]], index_in_task: int | None, environ: Mapping[str, str]) -> int | None:
    """Volcano's index counts within a task, and no variable says which task that is."""
    hosts = [host for task in tasks for host in task]
    pods = [host.split(".")[0] for host in hosts]
    for name in (environ.get("POD_NAME"), environ.get("HOSTNAME"), socket.gethostname()):
        if name in pods:
            return pods.index(name)
    if index_in_task is None:
        return None
    candidates = [task[index_in_task] for task in tasks if index_in_task < len(task)]
    if len(candidates) == 1:
        return hosts.index(candidates[0])
    if "KUBERNETES_SERVICE_HOST" in environ and not all(map(literal_ip, candidates)):
        raise ConfigError(
            f"this pod could be {' or '.join(candidates)}, and its host name says neither, as under hostNetwork; "
            "give its container the variable POD_NAME, with valueFrom: {fieldRef: {fieldPath: metadata.name}}"
        )
    return None
