"""Finding and asking the launchers on this machine. `status` starts this on every host, so it imports little."""

import contextlib
import json
import re
import socket
from typing import Any

TIMEOUT = 3.0


def ask(name: str, request: str) -> dict[str, Any] | None:
    """Send "status" or "stop"; both are answered with the status. None if no launcher answers."""
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(OSError, ValueError):
        client.settimeout(TIMEOUT)
        client.connect(f"\0{name}")
        client.sendall(f"{request}\n".encode())
        return dict(json.loads(client.makefile("rb").read()))
    return None


def taken_seats(port: int) -> list[str]:
    """Seats on this machine, by the job's port. One that does not answer is starting, frozen or still cleaning up."""
    with open("/proc/net/unix", errors="replace") as sockets:
        return sorted(set(re.findall(rf"@(launch-cluster/{port}/\w+/\d+)$", sockets.read(), re.MULTILINE)))
