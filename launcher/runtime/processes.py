"""The agent's side of a kept command."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from launcher.own_program import own_program
from launcher.runtime.output import Stream
from launcher.runtime.sinks import Output
from launcher.runtime.stopping import stop_gently
from launcher.runtime.tasks import in_thread
from launcher.runtime.tree import OWNER, descendants, kill_all

MOST_ORPHANS = 1000


class Processes:
    """All that this node has started."""

    def __init__(self, cwd: Path, output: Output, seat: int, mark: str) -> None:
        """Every supervisor holds the descriptor `seat`, so that a successor can tell when the last has gone.

        Every command has `mark` among its variables, so that a successor can find what outlived its supervisor.
        """
        self.cwd, self.output, self.seat, self.mark = cwd, output, seat, mark
        self.deadline = math.inf  # on the monotonic clock, at which each supervisor kills its command
        self.live: set[Service] = set()

    def renew(self, deadline: float) -> None:
        self.deadline = deadline
        for service in self.live:
            service.renew()

    async def stop_all(self) -> None:
        await asyncio.gather(*(service.stop() for service in list(self.live)))

    def strays(self) -> list[psutil.Process]:
        """What fell to us because its supervisor was killed."""
        found = descendants(os.getpid())
        supervisors = [service.supervisor.pid for service in list(self.live) if not service.kept_no_more]
        kept = {*supervisors, *(process.pid for supervisor in supervisors for process in descendants(supervisor))}
        return [process for process in found if process.pid not in kept]


class Service:
    """A command with everything that it starts."""

    def __init__(
        self,
        processes: Processes,
        argv: Sequence[str],
        env: Mapping[str, str],
        *,
        stdin: int = subprocess.DEVNULL,
        console: bool = True,
        leased: bool = True,
    ) -> None:
        self.pid: int | None = None
        self.status: int | None = None
        self.killed: list[int] = []
        self.orphans: dict[int, int] = {}  # the statuses of processes that outlived their parents
        self.signalled = self.kept_no_more = False
        self._processes = processes
        self._started, self._exited = asyncio.Event(), asyncio.Event()
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        pipes = [os.pipe(), os.pipe()]
        with theirs:
            self.supervisor = subprocess.Popen(
                [*own_program("launcher.runtime.supervisor"), str(theirs.fileno())],
                stdin=stdin,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                pass_fds=(theirs.fileno(), processes.seat),
            )
        self.streams: list[Stream] = []
        for target, (ours, write_end) in enumerate(pipes, 1):
            os.close(write_end)
            self.streams.append(Stream(ours, processes.output, target if console else None))
        self._leased = leased
        order: dict[str, object] = {
            "argv": list(argv),
            "env": {**env, OWNER: processes.mark},
            "cwd": str(processes.cwd),
        }
        order |= {"deadline": processes.deadline if leased else math.inf}
        processes.live.add(self)
        self._following = asyncio.create_task(self._follow(json.dumps(order).encode() + b"\n"))

    async def wait(self) -> int:
        """The command's status. What it left in the background lives on until `stop`."""
        await self._exited.wait()
        assert self.status is not None
        return self.status

    async def stop(self) -> None:
        """Returns once every process is gone."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        await asyncio.shield(self._following)

    async def flush(self, timeout: float) -> None:
        """Wait for the last of the output."""
        await asyncio.gather(*(in_thread(stream.pump.join, timeout) for stream in self.streams))

    def renew(self) -> None:
        if self.pid and self._leased:
            with contextlib.suppress(OSError):
                self._control.send(struct.pack("d", self._processes.deadline))

    async def ask_to_stop(self) -> None:
        await self._started.wait()
        if self.pid and self.status is None:
            with contextlib.suppress(psutil.Error):
                self.signalled = True
                await in_thread(stop_gently, psutil.Process(self.pid))

    def last_line(self) -> str:
        lines = [(-age, position, line) for s in self.streams for position, (age, line) in enumerate(s.tail())]
        return max((entry for entry in lines if entry[2].strip()), default=(0, 0, ""))[2].strip()[-500:]

    async def _follow(self, order: bytes) -> None:
        loop = asyncio.get_running_loop()
        received = b""
        with self._control, contextlib.suppress(OSError):
            await loop.sock_sendall(self._control, order)
            while data := await loop.sock_recv(self._control, 1 << 16):
                *lines, received = (received + data).split(b"\n")
                for news in map(json.loads, lines):
                    self.pid = news.get("pid", self.pid)
                    self.status = news.get("status", self.status)
                    self.killed = news.get("killed", [])
                    self.orphans.update([news["orphan"]] if "orphan" in news else [])
                    while len(self.orphans) > MOST_ORPHANS:
                        del self.orphans[next(iter(self.orphans))]
                    self._started.set()
                    if self.status is not None:
                        self._exited.set()
        abnormal = await in_thread(self.supervisor.wait)
        self.kept_no_more = True
        if abnormal:
            await in_thread(kill_all, self._processes.strays)
        self._processes.live.discard(self)
        if self.status is None:
            self.status = 128 + signal.SIGKILL
        self._started.set()
        self._exited.set()


def describe_exit(status: int) -> str:
    if status - 128 in signal.Signals._value2member_map_:
        return f"exited with status {status} ({signal.Signals(status - 128).name})"
    return f"exited with status {status}"
