"""The master's hold on the checkpoint folder. All disk work happens in threads, since a mount can hang."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from launcher.checkpoints import Claim, Intent, JobStore, Resume
from launcher.errors import ConfigError
from launcher.job import Job
from launcher.runtime import terms
from launcher.runtime.link import Link, LinkClosed
from launcher.runtime.tasks import in_thread


class CheckpointFolder:
    """For a job with no known folder, every method does nothing."""

    def __init__(self, job: Job, intent: Intent, on_taken: Callable[[str], None]) -> None:
        self.intent = intent
        self.step: int | None = None  # the newest complete one that we know of
        self.other_disks: Sequence[Link] = ()  # train nodes that do not see the master's folder
        self._job, self._on_taken = job, on_taken
        self._loop = asyncio.get_running_loop()
        self._store = job.checkpoint_dir and JobStore(job.checkpoint_dir, self._ask_peers)
        self._claim = job.checkpoint_dir and Claim(job.checkpoint_dir, terms.fence(job.settings))
        self._claiming: asyncio.Task[None] | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._continuing = False
        self._recorded_attempts: int | None = None

    def name_launch(self, launch_id: str | None) -> None:
        """The first name stands."""
        if launch_id and not self.intent.launch_id:
            self.intent = replace(self.intent, launch_id=launch_id)

    def remember(self, step: int | None) -> None:
        """Take in what a worker of this launch knows."""
        self._continuing = True
        if step is not None and self._recorded_attempts is None:
            self.step = max(step, self.step or 0)

    async def claim(self) -> str | None:
        """Returns a mark by which other nodes can tell whether they see the same folder."""
        if not self._claim:
            return None
        self._claiming = self._claiming or asyncio.create_task(self._acquire(self._claim))
        await asyncio.shield(self._claiming)
        await in_thread(self._claim.renew)  # the trainer may have emptied the folder
        return self._claim.owner

    async def open(self) -> int | None:
        """The attempts that earlier masters of this launch began, or None if it has finished."""
        if self._recorded_attempts is None:
            self._recorded_attempts = await in_thread(self._store.open, self.intent) if self._store else 0
        return self._recorded_attempts

    async def begin_attempt(self, number: int) -> Resume | None:
        resume = await in_thread(self._store.begin_attempt, number, self.step) if self._store else None
        self.step = resume.step if resume else None
        return resume

    async def look(self) -> bool:
        """Whether another step has become the newest."""
        before = self.step
        if self._store:
            with contextlib.suppress(LinkClosed):
                self.step = await in_thread(self._store.newest_step)
        return self.step != before

    async def finish(self) -> None:
        if self._store:
            with contextlib.suppress(LinkClosed):
                await in_thread(self._store.finish)

    async def release(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        if self._claim:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(in_thread(self._claim.release), 5)

    async def _acquire(self, claim: Claim) -> None:
        deadline = self._loop.time() + self._job.settings.join_timeout
        while True:
            try:
                await in_thread(claim.acquire)
                break
            except ConfigError:
                # The holder may be this launch's last master, cut off and yet to give up.
                if not self._continuing or self._loop.time() > deadline:
                    raise
                await asyncio.sleep(1)
        self._renewing = asyncio.create_task(self._renew(claim))

    async def _renew(self, claim: Claim) -> None:
        while await in_thread(claim.renew):
            await asyncio.sleep(terms.heartbeat(self._job.settings))
        self._on_taken(f"another job has taken over the checkpoint folder {self._job.checkpoint_dir}")

    def _ask_peers(self, request: dict[str, Any]) -> list[Any]:
        async def ask() -> list[Any]:
            return await asyncio.gather(*(link.call("on_disk", request=request) for link in self.other_disks))

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result() if self.other_disks else []
