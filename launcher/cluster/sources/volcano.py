"""The `VC_*` variables: Volcano's, those of Huawei's platforms, and our own exports."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path

from launcher.cluster.sources.listing import Listing, number, read_hosts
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
    if not tasks:
        return None
    index = number(environ, "VC_TASK_INDEX", "VK_TASK_INDEX", "MA_TASK_INDEX")
    if (cut := tasks.get("TASK")) and tasks.get("WORKER", [])[: len(cut)] == cut:
        return Listing("VC_WORKER_HOSTS", tasks["WORKER"], index, shared_conf=environ.get("IS_SHARED_CONF") != "0")
    if cut and not any(task in tasks for task in LEADING_TASKS):
        return Listing(origin.format("TASK"), cut, index, shared_conf=True)
    order = sorted(tasks, key=lambda task: (task not in LEADING_TASKS, task))
    hosts = [host for task in order for host in tasks[task]]
    if len(order) > 1 or index is None:
        # Volcano's index counts within a task.
        pod = environ.get("POD_NAME") or environ.get("HOSTNAME") or socket.gethostname()
        index = next((index for index, host in enumerate(hosts) if host.split(".")[0] == pod), None)
    return Listing(" and ".join(map(origin.format, order)), hosts, index)
