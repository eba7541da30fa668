"""A node's life: join the coordinator, do as it asks, and kill everything when it is lost."""

import asyncio
import contextlib
import logging
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from launcher.auth import Token
from launcher.cluster.network import interfaces
from launcher.errors import LaunchError
from launcher.log import logger
from launcher.runtime import seat, timeouts
from launcher.runtime.guard import TIMEOUT
from launcher.runtime.link import Link
from launcher.runtime.tasks import Tasks
from launcher.runtime.work import Work

REQUESTS = [
    "prepare",
    "begin",
    "start_ray",
    "start_dashboard",
    "watch_ray",
    "ask_ray",
    "stop_ray",
    "kill_ray_workers",
    "run",
    "train",
    "next_reading",
    "next_observation",
    "await_ready",
    "signal_trainer",
    "quiet_for",
    "stacks",
    "on_disk",
    "clear",
]


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str


@dataclass
class Memory:
    """What the coordinator has told us. A new master learns it back."""

    phase: str = "connecting"
    launch: str | None = None
    attempts: int = 0
    step: int | None = None
    observed: dict[str, Any] | None = None  # the trainer, where it was seen only once it ran
    max_retries: int | None = None  # where that has changed the default
    master_machine: str | None = None  # set while a trainer may be running there


class Agent:
    def __init__(
        self,
        work: Work,
        fingerprint: dict[str, str],
        connect: Callable[[], Awaitable[tuple[Link, Token] | None]],
        flag: str | None,
    ) -> None:
        self.work, self.settings, self.node = work, work.settings, work.cluster.this
        self.memory = Memory()
        self._fingerprint, self._connect, self._flag = fingerprint, connect, flag
        self._instance = secrets.token_hex(8)
        self._link: Link | None = None
        self._signalled: Outcome | None = None
        self._may_have_work = False
        self._last_heard = self._confirmed = time.monotonic()
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    async def run(self) -> Outcome:
        tasks = Tasks(self._fail)
        tasks.spawn(self._renew_leases())
        living = tasks.spawn(self._live())
        failed = True
        try:
            outcome = await self._outcome
            failed = outcome.status not in (0, 128 + signal.SIGINT, 128 + signal.SIGTERM)
            return outcome
        finally:
            self.memory.phase = "stopping"
            living.cancel()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop_everything(keep_logs=failed), TIMEOUT)
            tasks.cancel()
            if self._link:
                self._link.close()

    def on_signal(self, number: int) -> None:
        self.work.is_stopping = True
        self._signalled = Outcome(128 + number, f"stopped by {signal.Signals(number).name}")
        if self._link and not self._link.closed and self.memory.phase != "connecting":
            self._link.notify("signal", number=number)
        else:
            self._finish(self._signalled)

    def status(self) -> dict[str, Any]:
        devices = self.work.devices
        return {
            "root": str(self.settings.root),
            "conf": self.settings.conf and str(self.settings.conf),
            "index": self.node.index,
            "roles": self.node.roles,
            "master": self.node.index == self.work.cluster.master_index,
            "launch": self.memory.launch,
            "state": self.memory.phase,
            "attempt": self.memory.attempts - 1 if self.memory.attempts else None,
            "step": self.memory.step,
            "generation": devices.generation,
            "chips": devices.count,
            "unhealthy": [f"{chip} is {chip.health}" for chip in devices.unhealthy],
        }

    async def _live(self) -> None:
        while connection := await self._connect():
            self._link, token = connection
            self.work.accept(token)
            self.work.preload()
            await self._serve(self._link)
            if self._outcome.done():
                return None
            if self._signalled:
                return self._finish(self._signalled)
            logger.warning("the master, %s, is gone; ending this node's work", self.work.cluster.master)
            self.memory.phase = "connecting"
            await asyncio.gather(self.work.clear(), self.work.stop_ray())
            self._may_have_work = False
            self._renew()  # or what starts next would find its lease expired
            retries = self.work.job.max_retries if self.memory.max_retries is None else self.memory.max_retries
            if self.memory.attempts > retries:
                why = f"no retries are left (max_retries={retries})"
                raise LaunchError(f"the master, {self.work.cluster.master}, was lost, and {why}")
            self.work.preload()
        self._finish(Outcome(0, "the job has already finished under this LAUNCH_ID"))

    async def _serve(self, link: Link) -> None:
        link.send(
            index=self.node.index,
            instance=self._instance,
            machine=seat.machine(),
            addresses=list(interfaces()),
            fingerprint=self._fingerprint,
            flag=self._flag,
            memory=asdict(self.memory),
            alone_for=time.monotonic() - self._last_heard,
        )
        handlers = {name: getattr(self.work, name) for name in REQUESTS}
        self._confirmed, self._may_have_work = time.monotonic(), True
        beating = asyncio.create_task(self._beat(link))
        try:
            await link.serve(handlers | {"pong": self._pong, "news": self._news, "verdict": self._verdict})
        finally:
            beating.cancel()
            self._last_heard = link.last_heard

    async def _beat(self, link: Link) -> None:
        """Our lease runs from when an answered ping was sent, so it ends no later than the coordinator thinks."""
        while (left := self._confirmed + self.settings.node_timeout - time.monotonic()) > 0 or self._is_master:
            link.notify("ping", sent=time.monotonic())
            await asyncio.sleep(min(timeouts.heartbeat(self.settings), max(left, 0.01)))
        link.close()

    @property
    def _is_master(self) -> bool:
        return self.node.index == self.work.cluster.master_index

    async def _renew_leases(self) -> None:
        while True:
            self._renew()
            await asyncio.sleep(timeouts.heartbeat(self.settings))

    def _renew(self) -> None:
        """An attempt's work may live only as long as the master has confirmed, even if this agent freezes."""
        since = self._confirmed if self._may_have_work else time.monotonic()
        self.work.processes.renew(since + self.settings.node_timeout + timeouts.heartbeat(self.settings))

    async def _pong(self, sent: float) -> None:
        self._confirmed = sent

    async def _news(self, text: str = "", level: int = logging.INFO, **facts: Any) -> None:
        if facts.get("launch", self.memory.launch) != self.memory.launch and self.memory.launch:
            self.memory = Memory(phase=self.memory.phase)
        vars(self.memory).update(facts)
        if text:
            logger.log(level, "%s", text)

    async def _verdict(self, status: int | None, message: str) -> None:
        """With no status, this node alone may go, as its own signal asked."""
        self._finish(self._signalled if status is None and self._signalled else Outcome(status or 0, message))

    async def _stop_everything(self, *, keep_logs: bool) -> None:
        await asyncio.gather(self.work.stop_ray(keep_logs), self.work.processes.stop_all())

    def _finish(self, outcome: Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)
