"""A real network file system: MooseFS, served by one test host and mounted on others."""

import contextlib
import shutil
import sys
import uuid
from pathlib import Path

from tests.bed import wait_until

ROOT = Path(sys.prefix, "file-systems")
ENV = {"LD_LIBRARY_PATH": ":".join(str(path) for path in [*ROOT.glob("lib/*"), *ROOT.glob("usr/lib/*")])}
SOFT, HARD = "mfsioretries=2,mfstimeout=5", "mfsioretries=1000"


class MooseFS:
    def __init__(self, bed):
        (self.server,) = bed.add(1)
        self.path, home = bed.folder / "mount", self.server.etc
        for folder in self.path, home / "master", home / "chunks", home / "disk":
            folder.mkdir()
        shutil.copy(ROOT / "var/lib/mfs/metadata.mfs.empty", home / "master/metadata.mfs")
        (home / "exports").write_text("* / rw,alldirs,admin,maproot=0:0\n")
        (home / "disks").write_text(f"{home}/disk\n")
        daemons = {
            "mfsmaster": f"DATA_PATH={home}/master\nEXPORTS_FILENAME={home}/exports",
            "mfschunkserver": f"DATA_PATH={home}/chunks\nHDD_CONF_FILENAME={home}/disks\nMASTER_HOST={self.server.ip}",
        }
        for name, settings in daemons.items():
            (home / name).write_text(f"WORKING_USER=root\nWORKING_GROUP=root\nNICE_LEVEL=0\n{settings}\n")
            self.server.run(ROOT / "usr/sbin" / name, "-c", home / name, "start", env=ENV)

    def mount(self, host, options):
        """Each host also gets a kernel id of its own, or locks would be trusted across them."""
        (host.etc / "boot_id").write_text(f"{uuid.uuid4()}\n")
        host.run("mount", "--bind", host.etc / "boot_id", "/proc/sys/kernel/random/boot_id")
        host.run(ROOT / "usr/bin/mfsmount", self.path, "-H", self.server.ip, "-o", f"mfsnice=0,{options}", env=ENV)
        write = ["dd", "if=/dev/zero", f"of={self.path}/{host.name}", "count=1", "conv=fsync"]
        wait_until(lambda: host.start(*write).wait() == 0, 60)

    @contextlib.contextmanager
    def outage(self):
        self.server.cut_off()
        try:
            yield
        finally:
            self.server.reconnect()
