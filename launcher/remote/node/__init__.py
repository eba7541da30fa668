"""What runs on a host for `up`, `down`, `status`, `logs` and `doctor`: one JSON request a line, until stdin closes.

It starts once on every host for each command, so it imports little until it is asked.
"""

import json
import select
import sys
import time
from binascii import b2a_base64
from importlib import import_module
from typing import NamedTuple

from launcher.errors import LaunchError
from launcher.files import write_all

PROTOCOL = 1
MARK = b"\x1elaunch-cluster\x1e"
HEARTBEAT = 5.0
HOMES = {
    "launcher.remote.node.launchers": ("status", "stop"),
    "launcher.remote.node.starting": ("start",),
    "launcher.remote.node.files": ("survey", "receive"),
    "launcher.remote.node.logs": ("read_log",),
    "launcher.doctor.probes": ("examine", "tell_time", "look_at_peers"),
}

_last_said = time.monotonic()


class Place(NamedTuple):
    """Where the job is on this host. Its configuration may not be here yet."""

    root: str
    conf: str | None
    run_dir: str
    log: str
    port: int
    node: int
    master: bool

    @property
    def exit_file(self) -> str:
        """The end of a launcher's stderr, and then its exit status."""
        return self.log.removesuffix(".log") + ".exit"


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            if request["protocol"] != PROTOCOL:
                raise LaunchError("it has another version of launch-cluster; install the same on every host")
            home = next(module for module, ops in HOMES.items() if request["op"] in ops)
            _say(result=getattr(import_module(home), request["op"])(Place(**request["place"]), **request["args"]))
        except (LaunchError, OSError) as error:
            _say(error=str(error))


def send(data: bytes) -> None:
    """Part of an answer, ahead of its result."""
    _say(data=b2a_base64(data).decode())


def pause(seconds: float) -> None:
    """Sleep, but exit if the one who asked has gone."""
    if time.monotonic() - _last_said > HEARTBEAT:
        _say()
    if select.select([0], [], [], seconds)[0]:
        raise SystemExit


def _say(**reply: object) -> None:
    global _last_said
    _last_said = time.monotonic()
    try:
        write_all(1, MARK + json.dumps(reply).encode() + b"\n")
    except BrokenPipeError:
        raise SystemExit from None
