"""Real sshd on test hosts, and a client that knows them.

    desk, *hosts = bed.add(4)
    Keys(bed).connect(desk, hosts)
    desk.run("ssh", hosts[0].ip, "hostname")

Each host gets an account of its own making, so this machine's ~/.ssh and /etc/ssh are neither read nor changed.
"""

import shutil
import subprocess

from tests.bed.hosts import HOME

SSHD = "/usr/sbin/sshd"
PASSWD = f"root:*:0:0::{HOME}:/bin/sh\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
# These mounts are the host's alone.
OWN_ACCOUNT = f"""
set -e
printf %s "$1" > /tmp/passwd
mount --bind /tmp/passwd /etc/passwd
mount -t tmpfs tmpfs /etc/ssh
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /etc/profile.d
mkdir -p /run/sshd {HOME}/.ssh
"""


def installed():
    return bool(shutil.which(SSHD) and shutil.which("ssh"))


def make_key(path, kind="ed25519", passphrase=""):
    """Returns the public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text().strip()


def ssh_folder(host):
    if not host.path(f"{HOME}/.ssh").exists():
        host.run("sh", "-c", OWN_ACCOUNT, "sh", PASSWD)
    return host.path(f"{HOME}/.ssh")


class Keys:
    """One user's key, and the keys of the hosts that let that user in."""

    def __init__(self, bed):
        self.private = bed.folder / ".bed" / "id_ed25519"
        self.private.parent.mkdir(exist_ok=True)
        self.public = make_key(self.private)
        self.of_hosts = {}
        self.servers = {}

    def connect(self, client, hosts):
        self.serve(hosts)
        self.trust(client, hosts)

    def serve(self, hosts, port=22, options=()):
        for host in hosts:
            folder = ssh_folder(host)
            (folder / "authorized_keys").write_text(self.public + "\n")
            if host not in self.of_hosts:
                self.of_hosts[host] = make_key(folder / "host_key")
            settings = [f"HostKey={HOME}/.ssh/host_key", "StrictModes=no", "PasswordAuthentication=no", *options]
            flags = [f"-o{setting}" for setting in settings]
            self.servers[host] = host.start(SSHD, "-De", "-f/dev/null", f"-p{port}", *flags)
        for host in hosts:
            self.servers[host].expect("Server listening")

    def trust(self, client, hosts):
        folder = ssh_folder(client)
        shutil.copy(self.private, folder)
        with (folder / "known_hosts").open("a") as known:
            known.writelines(f"{host.name},{host.ip},{host.ip6} {self.of_hosts[host]}\n" for host in hosts)
