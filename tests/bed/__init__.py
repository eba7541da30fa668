"""Test hosts: real processes in namespaces of their own, on one bridge with no route out.

    with Bed(folder, hosts=3) as bed:
        run = bed[0].start("launch-cluster", "--conf", "base.conf")
        assert run.wait() == 0, run.output

Each host has its own network, host name, process ids, /etc/hosts, /tmp, /dev/shm and HOME. All see `folder`, at the
same path, as they would a shared disk. Everything ends with the bed, or with the process that made it.
"""

from tests.bed.hosts import Bed, Host, permitted
from tests.bed.runs import Run, wait_until

__all__ = ["Bed", "Host", "Run", "permitted", "wait_until"]
