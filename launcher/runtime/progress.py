"""Watching a running attempt for checkpoints and for a hang. Each attempt has a new watch."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from launcher.events import EventLog
from launcher.job import Job
from launcher.runtime.folder import CheckpointFolder
from launcher.runtime.roster import Peer
from launcher.runtime.tasks import in_thread
from launcher.settings.values import show_duration

LOOK_PAUSE = 5.0
STACKS_PATIENCE = 60.0


class Progress:
    def __init__(
        self, job: Job, folder: CheckpointFolder, events: EventLog, tell: Callable[..., None], files: Path
    ) -> None:
        self._timeout = job.settings.hang_timeout
        self._folder, self._events, self._tell, self._files = folder, events, tell, files
        self._latest = time.monotonic()

    async def follow_checkpoints(self) -> None:
        pause = 0.25
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, LOOK_PAUSE, self._timeout / 6 or LOOK_PAUSE)
            if await self._folder.look():
                self._latest = time.monotonic()
                self._events.add("checkpoint", step=self._folder.step)
                self._tell(step=self._folder.step)

    async def wait_for_hang(self, trainers: Sequence[Peer], everyone: Sequence[Peer]) -> str:
        while True:
            await self._quiet_for(self._timeout / 3, trainers)
            since = self._latest
            stacks = await self._save_stacks(everyone, "warning")
            self._tell(f"{self._silence(self._timeout / 3)}; {stacks}", logging.WARNING)
            if await self._quiet_for(self._timeout, trainers, unless_after=since):
                return f"the trainer hung: {self._silence(self._timeout)}; {await self._save_stacks(everyone, 'hang')}"

    async def _quiet_for(self, span: float, trainers: Sequence[Peer], unless_after: float | None = None) -> bool:
        while (left := self._latest + span - time.monotonic()) > 0:
            await asyncio.sleep(min(left, self._timeout / 3))
            asked = time.monotonic()
            quiet = min(await asyncio.gather(*(peer.link.call("quiet_for") for peer in trainers)))
            self._latest = max(self._latest, asked - quiet)
            if unless_after and self._latest > unless_after + self._timeout / 6:
                return False
        return True

    async def _save_stacks(self, peers: Sequence[Peer], occasion: str) -> str:
        async def save(peer: Peer) -> None:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                text = await asyncio.wait_for(peer.link.call("stacks"), STACKS_PATIENCE)
                await in_thread(_write, self._files / f"stacks-{occasion}-node-{peer.node.index}.txt", text)

        await asyncio.gather(*map(save, peers))
        return f"every node's stacks are in {self._files}"

    @staticmethod
    def _silence(span: float) -> str:
        return f"no new line and no checkpoint for {show_duration(round(span, 1))}"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
