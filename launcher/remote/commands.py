"""Running a user's command on a host."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from launcher.cluster import Node
from launcher.errors import LaunchError
from launcher.remote.hosts import Hosts
from launcher.remote.lines import Lines
from launcher.remote.session import with_python

# `python` and `pip` are the launcher's, as they are for the trainer. A host that lacks it can still install it.
RUN = (
    "case $python in /*) PATH=${python%/*}:$PATH;; esac; "
    '[ -z "$1" ] || { { [ -d "$1" ] || mkdir -p "$1"; } && cd "$1"; } || exit 1; shift; exec "$@"'
)


def run_command(hosts: Hosts, node: Node, argv: Sequence[str], *, labelled: bool) -> int:
    """In the job root, or with no base.conf in the home folder. Its input is empty."""
    folder = str(hosts.relocation.root) if hosts.settings.conf else ""
    running = hosts.run(node, with_python(RUN, hosts.python, folder, *argv))
    with contextlib.suppress(OSError, EOFError):
        running.close_input()
    output, errors = (Lines(descriptor, node.host if labelled else "") for descriptor in (1, 2))
    copying = threading.Thread(target=_copy, args=[running.errors, errors], daemon=True)
    copying.start()
    _copy(running.output, output)
    copying.join()
    if (status := running.wait()) < 0:
        raise LaunchError("the command was killed by a signal, or the connection was lost")
    return status


def _copy(read: Callable[[], bytes], lines: Lines) -> None:
    for chunk in iter(read, b""):
        lines(chunk)
    lines.finish()
