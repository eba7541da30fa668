"""A launcher's seat on its machine: an abstract Unix socket, which vanishes with the last process that holds it.

It keeps a node from being launched twice, lets a successor wait for its predecessor's processes to die, and answers
`status` and `down`.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.cluster import Cluster
from launcher.errors import LaunchError
from launcher.runtime.seat_client import TIMEOUT, ask
from launcher.settings import Settings


def machine() -> str:
    """The same for two launchers exactly when they would see each other's seats."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")


def mark(seat: socket.socket) -> str:
    """The same for every launcher that takes this seat on this machine."""
    return hashlib.sha256(machine().encode() + seat.getsockname()).hexdigest()[:16]


def take(settings: Settings, cluster: Cluster) -> socket.socket:
    name = f"launch-cluster/{settings.port}/{zlib.crc32(cluster.master.host.encode()):x}/{cluster.this_index}"
    deadline = time.monotonic() + settings.join_timeout
    seat = socket.socket(socket.AF_UNIX)
    while True:
        with contextlib.suppress(OSError):
            seat.bind(f"\0{name}")
            seat.listen(16)
            return seat
        if holder := ask(name, "status"):
            raise LaunchError(
                f"port {settings.port} is taken: process {holder['pid']} is already {cluster.this} of a job here; "
                "stop it with `launch-cluster down`, or give this job other ports"
            )
        if time.monotonic() > deadline:
            raise LaunchError(f"processes of an earlier launch of {cluster.this} are still alive at join_timeout")
        time.sleep(0.02)


async def answer(seat: socket.socket, status: Callable[[], dict[str, Any]], stop: Callable[[], None]) -> asyncio.Server:
    async def reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            request = await asyncio.wait_for(reader.readline(), TIMEOUT)
            trusted = _peer_uid(writer.get_extra_info("socket")) in (0, os.getuid())
            if trusted and request == b"stop\n":
                stop()
            writer.write(json.dumps({"pid": os.getppid()} | (status() if trusted else {})).encode())

    return await asyncio.start_unix_server(reply, sock=seat.dup())


def _peer_uid(connection: socket.socket) -> int:
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])
