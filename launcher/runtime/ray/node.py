"""The agent's handle on this node's Ray, from its start to its end."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from launcher.errors import ConfigError
from launcher.log import logger
from launcher.own_program import own_program
from launcher.runtime.processes import Processes, Service
from launcher.runtime.ray import flags
from launcher.runtime.stopping import stop_gently
from launcher.runtime.tasks import in_thread
from launcher.runtime.tree import descendants, kill_trees

LOG_TAIL_BYTES = 1 << 16
MOST_LOGS = 256
# A worker that is still starting has run nothing, and its raylet would wait a minute for it if it were killed.
INNOCENT = ("default_worker.py", "setup_worker.py", "SpillWorker", "RestoreWorker")


class RayFailed(Exception):
    pass


def job_variables(attempt_variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """What makes an unmodified `ray.init()` send the attempt's variables to its workers."""
    config = json.loads(environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    config.setdefault("runtime_env", {}).setdefault("env_vars", {}).update(attempt_variables)
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}


class RayNode:
    def __init__(self, processes: Processes, environ: Mapping[str, str]) -> None:
        self.started = False
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        self._asking = asyncio.Lock()
        self._daemons: dict[str, int] = {}
        self._agents: list[int] = []
        self._temp: Path | None = None
        self.logs: Path | None = None
        self._log_sizes: dict[str, int] = {}
        program = own_program("launcher.runtime.ray.private")
        with theirs:
            self.service = Service(processes, program, _environment(environ), stdin=theirs.fileno(), console=False)

    @property
    def alive(self) -> bool:
        return self.service.status is None

    async def ask(self, op: str, **args: object) -> Any:
        # Shielded, so that an answer nobody waits for any more is not taken for the next one's.
        asking = asyncio.ensure_future(self._ask(json.dumps({"op": op, **args}).encode() + b"\n"))
        reply = await asyncio.shield(asking)
        if "usage" in reply:
            raise ConfigError(f"ray_args: {reply['usage']}")
        if "error" in reply:
            raise RayFailed(reply["error"])
        return reply["result"]

    async def start(self, argv: list[str], environ: Mapping[str, str], npus: int, temp_dir: str) -> None:
        self.started = True
        self._temp = await in_thread(_make_temp, Path(temp_dir), environ)
        # A worker of a newer Ray puts its files under its own default folder.
        env = _environment(environ) | {"RAY_TMPDIR": temp_dir}
        started = await self.ask("start", flags=argv, env=env, resources={"NPU": npus} if npus else {})
        self._daemons, self.logs = started["daemons"], Path(started["logs"])
        self._agents = [process.pid for process in descendants(self._daemons["raylet"])]

    async def start_dashboard(self) -> None:
        self._daemons = await self.ask("dashboard")

    async def death(self) -> str:
        await self.service.wait()
        await self.service.flush(0.05)
        return self.service.last_line() or "it was killed"

    def intact(self) -> bool:
        """Also of the daemons whose loss is not worth ending an attempt for."""
        try:
            return self.alive and all(psutil.Process(pid).status() != "zombie" for pid in self._daemons.values())
        except psutil.Error:
            return False

    def workers(self) -> list[psutil.Process]:
        """Everything that ran a job's code, with whatever it started."""
        if not self._daemons:
            return []
        found = descendants(self.service.supervisor.pid)
        daemons = [*self._agents, *(pid for name, pid in self._daemons.items() if name != "raylet")]
        children: dict[int, list[int]] = {}
        spared = {self.service.pid, self._daemons["raylet"]}
        for process in found:
            with contextlib.suppress(psutil.Error):
                children.setdefault(parent := process.ppid(), []).append(process.pid)
                if parent == self._daemons["raylet"] and any(mark in " ".join(process.cmdline()) for mark in INNOCENT):
                    spared.add(process.pid)
        for pid in daemons:
            spared.add(pid)
            daemons += children.get(pid, ())
        return [process for process in found if process.pid not in spared]

    async def kill_workers(self, timeout: float) -> set[int]:
        return await in_thread(kill_trees, self.workers, timeout)

    async def signal_drivers(self) -> None:
        """Of submitted jobs, which run below Ray's supervisor for each."""

        def supervised() -> list[psutil.Process]:
            found = []
            for process in self.workers():
                with contextlib.suppress(psutil.Error):
                    found += process.children() if "JobSupervisor" in " ".join(process.cmdline()[:1]) else []
            return found

        drivers = await in_thread(supervised)
        await asyncio.gather(*(in_thread(stop_gently, driver) for driver in drivers), return_exceptions=True)

    def fresh_logs(self) -> Iterator[list[tuple[float, str]]]:
        """The end of what each worker wrote to stderr since the last call: lines with their age in seconds."""
        changed = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.logs) if self.logs else ():
                if entry.name.startswith("worker-") and entry.name.endswith(".err"):
                    stat, read = entry.stat(), self._log_sizes.get(entry.name, 0)
                    self._log_sizes[entry.name] = stat.st_size
                    if stat.st_size > read:
                        changed.append(
                            (time.time() - stat.st_mtime, entry.path, max(read, stat.st_size - LOG_TAIL_BYTES))
                        )
        for age, path, offset in sorted(changed)[:MOST_LOGS]:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                file.seek(offset)
                yield [(age, line) for line in file.read(LOG_TAIL_BYTES).decode(errors="replace").splitlines()]

    async def stop(self, *, keep_logs: bool) -> None:
        await self.service.stop()
        async with self._asking:
            self._channel.close()
        if temp := self._temp:
            self._temp = None
            await in_thread(_remove_temp, temp, self.logs if keep_logs else None)

    async def _ask(self, request: bytes) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        answer = b""
        async with self._asking:
            with contextlib.suppress(OSError):
                await loop.sock_sendall(self._channel, request)
                while not answer.endswith(b"\n") and (data := await loop.sock_recv(self._channel, 1 << 16)):
                    answer += data
        return json.loads(answer) if answer.endswith(b"\n") else {"error": await self.death()}


def _environment(environ: Mapping[str, str]) -> dict[str, str]:
    return flags.DEFAULTS | dict(environ) | flags.FORCED


def _make_temp(temp: Path, environ: Mapping[str, str]) -> Path:
    """A socket's path has at most 107 bytes, so Ray reaches the user's scratch folder through a short link."""
    scratch = Path(environ.get("RAY_TMPDIR") or environ.get("TMPDIR") or temp.parent).absolute()
    if scratch == temp.parent:
        temp.mkdir(mode=0o700, exist_ok=True)
    else:
        real = scratch / f"{temp.name}-{os.urandom(3).hex()}"  # the scratch folder may be shared between nodes
        real.mkdir(mode=0o700, parents=True)
        with contextlib.suppress(FileExistsError):
            temp.symlink_to(real)
    if temp.lstat().st_uid != os.getuid():
        raise RayFailed(f"{temp} belongs to another user")
    return temp


def _remove_temp(temp: Path, logs: Path | None) -> None:
    real = temp.resolve()
    if logs:
        kept = real.with_name(f"{real.name}-logs")
        with contextlib.suppress(OSError):
            logs.rename(kept)
            logger.info("Ray's own logs are kept in %s", kept)
    shutil.rmtree(real, ignore_errors=True)
    if temp.is_symlink():
        temp.unlink()
