"""ModelArts, where it gives no host list."""

from collections.abc import Mapping

from launcher.cluster.sources.listing import Listing, number, read_host


def find(environ: Mapping[str, str]) -> Listing | None:
    job, task, count = environ.get("MA_VJ_NAME"), environ.get("MA_TASK_NAME"), number(environ, "MA_NUM_HOSTS")
    if not (job and task and count):
        return None
    hosts = [read_host(f"{job}-{task}-{index}.{job}", "MA_VJ_NAME and MA_TASK_NAME") for index in range(count)]
    return Listing("ModelArts", hosts, number(environ, "VC_TASK_INDEX", "MA_TASK_INDEX"))
