"""The Python programs below a trainer's command. The hook reports each; /proc shows those that it does not reach."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from launcher.diagnosis.finish import Program
from launcher.files import write_generated
from launcher.injected import hook, launch_cluster_standby
from launcher.injected.hook import ADDRESS, NESTED
from launcher.log import logger
from launcher.outage import outlast
from launcher.process.sockets import own_peer
from launcher.process.tree import descendants
from launcher.protocol.lines import ProgramOrder, ProgramStart
from launcher.protocol.request import decode, encode
from launcher.recipes.shell import HELPERS, LOG_FILTERS
from launcher.tasks import in_thread

FOLDER = "LAUNCH_CLUSTER_HOOK_FOLDER"  # for injected/launch_cluster.pth
MAX_HELLO_BYTES = 16 << 20
MAX_PROGRAMS = 2_000
# Long enough for a program to reach the hook, if it will.
HOOK_DELAY = 0.5
LATE_OUTPUT = 0.5
NEVER_TRAINERS = {*HELPERS, *LOG_FILTERS, "watch"}
PYTHON = re.compile(r"python[\d.]*|pypy[\d.]*")

# Given a program, its folder, its variables and whether it waits for the answer, returns its command as it must be.
OnStart = Callable[[Program, Path, Mapping[str, str], bool], Awaitable[Sequence[str]]]


def write_hook(folder: Path) -> None:
    modules = {"sitecustomize.py": hook, f"{hook.STANDBY_MODULE}.py": launch_cluster_standby}
    try:
        texts = {folder / name: Path(str(module.__file__)).read_text() for name, module in modules.items()}
        outlast(lambda: write_generated(texts, {}))
    except OSError as error:
        logger.warning("cannot write in %s: %s; a trainer inside a script will not be told of a resume", folder, error)


def with_hook(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(folder), environ.get("PYTHONPATH"))))
    inherited = (ADDRESS, NESTED, hook.STANDBY_USED)
    kept = {name: value for name, value in environ.items() if name not in inherited}
    return kept | {"PYTHONPATH": path, FOLDER: str(folder)}


class Programs:
    def __init__(self, on_start: OnStart, progress: Callable[[], Awaitable[object]]) -> None:
        """`progress` returns something that changes whenever the trainer steps or saves."""
        self.all: list[Program] = []
        self.changed = asyncio.Event()
        self._on_start, self._progress = on_start, progress
        self._progressed: object = None
        self._turn = asyncio.Lock()
        self._address = f"launch-cluster-hook-{secrets.token_hex(8)}"
        self._folder: str | None = None
        self._server: asyncio.Task[None] | None = None
        self._hooked: dict[int, Program] = {}
        self._scanned: dict[psutil.Process, Program] = {}
        self._serving: set[asyncio.Task[Any] | None] = set()

    def listen(self, folder: Path) -> dict[str, str]:
        """The variables under which Python programs report here."""
        self._folder = str(folder)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{self._address}")
        listener.listen()
        self._server = asyncio.create_task(self._listen(listener))
        return {ADDRESS: self._address}

    def close(self) -> None:
        """A program may still be held at its start, waiting for the master's word."""
        for task in filter(None, (self._server, *self._serving)):
            task.cancel()

    async def scan(self, supervisor: int, statuses: Mapping[int, int], *, is_left: bool = False) -> None:
        """`statuses` are of the processes that outlived their parents. Others count only once they are left behind."""
        await self.note_progress()
        found = await in_thread(_describe, supervisor, is_left, {*self._scanned}, {*self._hooked})
        for process, program in self._scanned.items():
            if program.ended is None and process not in found:
                program.ended = time.monotonic()
            program.status = statuses.get(program.pid, program.status)
        for process, details in found.items():
            if not details or process.pid in self._hooked:
                continue
            program, cwd, environ, parents = details
            age = program.ran(time.monotonic())
            if self._folder and environ.get(FOLDER) == self._folder and age < HOOK_DELAY and not is_left:
                continue
            known = [one for one in self.all if one.ended is None and one.is_python and one.pid in parents]
            is_a_trainers = any(one.is_trainer for one in known) or (NESTED in environ and ADDRESS not in environ)
            if not is_a_trainers:
                program.is_nested = bool(known) or NESTED in environ
                self._scanned[process] = self._add(program)
                await self._on_start(program, cwd, environ, False)

    async def note_progress(self) -> None:
        """Credits the programs that ran since the last look. Output can also arrive just after its writer ends."""
        async with self._turn:
            before, self._progressed = self._progressed, await self._progress()
            if before in (None, self._progressed):
                return
            now = time.monotonic()
            for program in self.all:
                if program.ended is None or (program.witnessed and now - program.ended < LATE_OUTPUT):
                    program.witnessed, program.last_witnessed = program.witnessed + 1, now

    def _add(self, program: Program) -> Program:
        if len(self.all) >= MAX_PROGRAMS:  # a script that polls with `python -c`, for weeks
            now = time.monotonic()
            self.all.remove(min(self.all, key=lambda one: (one.ended is None or one.is_trainer, one.ran(now))))
        self.all.append(program)
        return program

    async def _listen(self, listener: socket.socket) -> None:
        with contextlib.closing(await asyncio.start_unix_server(self._serve, sock=listener, limit=MAX_HELLO_BYTES)):
            await asyncio.Event().wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._serving.add(task := asyncio.current_task())
        try:
            with contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
                if pid := own_peer(writer):
                    await self._follow(pid, reader, writer)
        finally:
            self._serving.discard(task)
            writer.close()

    async def _follow(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hello = decode(await reader.readline(), ProgramStart)
        await self.note_progress()
        program = Program(pid, tuple(hello["argv"]), time.monotonic(), is_nested=hello["is_nested"])
        for earlier in [one for one in self.all if one.pid == pid and one.status is None]:
            self.all.remove(earlier)  # seen too soon, or it has replaced itself by this one
            program.is_nested = earlier.is_nested
        self._hooked[pid] = self._add(program)
        try:
            argv = await self._on_start(program, Path(hello["cwd"]), hello["environ"], True)
            writer.write(encode(ProgramOrder(argv=[*argv], is_trainer=program.is_trainer)) + b"\n")
            status = await reader.read(1)
            # With no word it was killed, unless it lives on as another program, or has closed all its files.
            lives = not status and await in_thread(_lives, pid)
            ended = time.monotonic()
            await self.note_progress()
            program.status, program.ended = status[0] if status else None if lives else 128 + signal.SIGKILL, ended
        finally:
            program.ended = program.ended or time.monotonic()
            if self._hooked.get(pid) is program:
                del self._hooked[pid]
            self.changed.set()


def _lives(pid: int) -> bool:
    """A process that is exiting has given up its memory, and so its command line, before it closes its files."""
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


Details = tuple[Program, Path, dict[str, str], set[int]]  # with its folder, its variables and its ancestors


def _describe(
    supervisor: int, is_left: bool, known: set[psutil.Process], hooked: set[int]
) -> dict[psutil.Process, Details | None]:
    """Parents come before their children."""
    found: dict[psutil.Process, Details | None] = {}
    parents: dict[int, set[int]] = {supervisor: set()}
    for process in descendants(supervisor):
        with contextlib.suppress(psutil.Error):
            parent, name = process.ppid(), os.path.basename(process.exe())
            parents[process.pid] = {parent, *parents.get(parent, ())}
            if process in known or process.pid in hooked:
                found[process] = None
            elif (is_python := bool(PYTHON.fullmatch(name))) or (
                is_left and parent == supervisor and name not in NEVER_TRAINERS
            ):
                age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
                program = Program(process.pid, tuple(process.cmdline()), time.monotonic() - age, is_python=is_python)
                found[process] = program, Path(process.cwd()), process.environ(), parents[process.pid]
    return found
