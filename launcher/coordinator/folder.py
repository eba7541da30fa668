"""The master's hold on the checkpoint folder. All disk work happens in threads, since a mount can hang."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from launcher.checkpoints import mounts
from launcher.checkpoints.decide import Resume
from launcher.checkpoints.disk import DiskRequest, LockOwner
from launcher.checkpoints.lock import Lock
from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.store import JobStore
from launcher.checkpoints.stored_record import launch_record
from launcher.checkpoints.watch import Seen
from launcher.coordinator.disk_waits import Catchup, wait_for_mount, wait_for_room
from launcher.diagnosis.steps import Reading
from launcher.errors import LaunchError
from launcher.log import logger
from launcher.plan.job import Job
from launcher.protocol import timeouts
from launcher.protocol.link import Link, LinkClosed
from launcher.tasks import in_thread, together, within

T = TypeVar("T")
RELEASE_TIMEOUT = 5.0


class CheckpointFolder:
    """While the job's folder is unknown, every method does nothing."""

    def __init__(self, job: Job, flags: ResumeOptions) -> None:
        self.flags = flags
        self.step: int | None = None  # the newest complete one that we know of
        self.seen = Seen(None)
        self.mount: str | None = None
        self.on_taken: Callable[[bool], None] = lambda by_own_launch: None
        self.on_full: Callable[[str], None] = logger.warning
        self._job = job
        self._loop = asyncio.get_running_loop()
        self._store: JobStore | None = None
        self._lock: Lock | None = None
        self._locking: asyncio.Task[None] | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._other_disks: Sequence[Link] = ()  # train nodes that do not see the master's folder
        self._same_disk: Sequence[Link] = ()
        self._catchup = Catchup()
        self._continuing = False
        self._recorded_attempts: int | None = None

    @property
    def total(self) -> int | None:
        return self._store.record.total if self._store else None

    @property
    def recorded_workers(self) -> str:
        return self._store.record.workers if self._store else ""

    @property
    def is_on_one_disk(self) -> bool:
        return not self._other_disks

    async def is_shared_with(self, spare: Link) -> bool:
        """True while that is not known."""
        path, lock = self._job.checkpoint_dir, self._lock
        if not (path and lock and self._renewing):
            return True
        try:
            owner = await within(self._job.settings.node_timeout, spare.call(LockOwner(path)))
        except asyncio.TimeoutError:
            raise LaunchError(f"its disk does not answer at {path}") from None
        return self.is_on_one_disk and owner == lock.owner

    @property
    def recorded_attempts(self) -> int:
        return self._recorded_attempts or 0

    def set_idle(self, is_idle: bool) -> None:
        if self._lock:
            self._lock.is_idle = is_idle

    def name_launch(self, launch_id: str | None) -> None:
        """The first name stands."""
        if launch_id and not self.flags.launch_id:
            self.flags = replace(self.flags, launch_id=launch_id)

    def remember(self, step: int | None) -> None:
        """Take in what a worker of this launch knows."""
        self._continuing = True
        if step is not None and self._recorded_attempts is None:
            self.step = max(step, self.step or 0)

    async def change_job(self, job: Job) -> None:
        """Once its trainer has been observed."""
        if (store := self._store) and job.checkpoint_dir == self._job.checkpoint_dir:
            await in_thread(lambda: store.learn(job.resume_options(self.flags)))
        elif self._store:
            await self.release()
            self._store = self._lock = self._locking = self._renewing = self._recorded_attempts = self.step = None
        self._job = job

    async def lock(self, train_nodes: Sequence[Link]) -> None:
        """Take the folder, and learn which of the other train nodes have a disk of their own there."""
        if not (path := self._job.checkpoint_dir):
            return
        self._store = self._store or JobStore(path, self._ask_peers)
        settings, launch = self._job.settings, self.flags.launch_id
        fence, wait = timeouts.fence(settings), settings.join_timeout
        lock = self._lock = self._lock or Lock(path, fence, launch, replaces=self._continuing, own_timeout=wait)
        self._locking = self._locking or asyncio.create_task(self._acquire(lock, path))
        await asyncio.shield(self._locking)
        await in_thread(lambda: lock.move(out=False))
        if not await in_thread(lock.renew):  # the trainer may have emptied the folder
            self._lose(lock)
            await asyncio.Event().wait()  # to be cancelled
        owners = dict(zip(train_nodes, await together(link.call(LockOwner(path)) for link in train_nodes), strict=True))
        self._other_disks = [link for link, owner in owners.items() if owner != lock.owner]
        self._same_disk = [link for link, owner in owners.items() if owner == lock.owner]

    async def has_attempts(self) -> bool:
        """Whether an earlier master of this launch began one."""
        path = self._job.checkpoint_dir
        record = await in_thread(launch_record, path, self.flags.launch_id) if path else None
        return bool(record and record.attempts)

    async def open(self, *, is_ours: bool = False) -> int | None:
        """The attempts that earlier masters of this launch began, or None if it has finished.

        `is_ours` says that the running trainer made all the saves there.
        """
        if (store := self._store) and self._recorded_attempts is None:
            options = await in_thread(self._job.resume_options, self.flags)
            self._recorded_attempts = await in_thread(lambda: store.open(options, is_ours=is_ours))
        return self._recorded_attempts if self._store else 0

    async def would_change(self) -> bool:
        """Whether the running attempt, had we known all this before it, would have begun otherwise."""
        assert self._store
        return await in_thread(self._store.would_change)

    async def begin_attempt(self, number: int, workers: str, tell: Callable[[str, int], None]) -> Resume | None:
        """`workers` is a digest of the attempt's machines, the master's aside."""
        timeout = self._job.settings.join_timeout
        if store := self._store:
            await self._catchup.wait(store.newest_request(), self._same_disk, timeout, tell)
            store.workers = workers
        resume = await self._use(lambda store: store.begin_attempt(number, self.step))
        if store and store.keeps_filling_its_disk:
            await wait_for_room(store, self._job.settings, self.on_full)
        self.step = resume.step if resume else None
        self.seen = Seen(self.step)
        return resume

    async def adopt_attempt(self, number: int) -> None:
        await self._use(lambda store: store.adopt_attempt(number))

    async def look(self) -> bool:
        """Whether another step has become the newest."""
        before = self.step
        with contextlib.suppress(LinkClosed):
            if seen := await self._use(JobStore.look):
                self.seen, self.step = seen, seen.step
        return self.step != before

    def note(self, reading: Reading) -> None:
        if self._store:
            record = self._store.record
            record.total = reading.total if reading.exact else record.total
            record.epoch_steps = reading.epoch_steps or record.epoch_steps

    async def note_resumed(self) -> None:
        await self._use(JobStore.note_resumed)

    async def note_failure(self, error: str, signature: str, *, stepped: bool, reached: int | None) -> None:
        with contextlib.suppress(LinkClosed, LaunchError):
            await self._use(lambda store: store.note_failure(error, signature, stepped=stepped, reached=reached))

    async def roll_back_below(self, step: int) -> int | None:
        """The step that the next attempt will begin at, if there is a save below that one."""
        if (found := await self._use(lambda store: store.roll_back_below(step))) is not None:
            self.step, self.seen = found, Seen(found)
        return found

    async def keep_below(self, step: int) -> Path | None:
        with contextlib.suppress(LinkClosed, LaunchError):
            return await self._use(lambda store: store.keep_below(step))
        return None

    async def undo_attempt(self) -> None:
        await self._use(JobStore.undo_attempt)
        await self.look()

    async def finish(self, *, complete: bool) -> None:
        with contextlib.suppress(LinkClosed):
            await self._use(lambda store: store.finish(complete=complete))

    async def close(self, *, all_stopped: bool) -> None:
        with contextlib.suppress(LinkClosed, asyncio.TimeoutError):
            await within(RELEASE_TIMEOUT, self._use(lambda store: store.close(all_stopped=all_stopped)))

    async def release(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        if self._lock:
            with contextlib.suppress(asyncio.TimeoutError):
                await within(RELEASE_TIMEOUT, in_thread(self._lock.release))

    async def _use(self, action: Callable[[JobStore], T]) -> T | None:
        """The lock goes wherever the launcher's other files do."""
        store, lock = self._store, self._lock

        def use() -> T:
            assert store and lock
            result = action(store)
            lock.move(out=store.own_files.is_outside)
            return result

        return await in_thread(use) if store and self._recorded_attempts is not None else None

    async def _acquire(self, lock: Lock, path: Path) -> None:
        if self.step is None:
            await wait_for_mount(path, self._job.settings, await in_thread(self._job.resume_options, self.flags))
        await in_thread(lock.acquire)
        self.mount = await in_thread(mounts.mount_point, path)
        self._renewing = asyncio.create_task(self._renew(lock))

    async def _renew(self, lock: Lock) -> None:
        while await in_thread(lock.renew):
            await asyncio.sleep(timeouts.heartbeat(self._job.settings))
        self._lose(lock)

    def _lose(self, lock: Lock) -> None:
        self._store = None  # the folder is no longer ours to write
        self.on_taken(lock.is_replaced)

    def _ask_peers(self, request: DiskRequest[T]) -> list[T]:
        async def ask() -> list[T]:
            return await together(link.call(request) for link in self._other_disks)

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result() if self._other_disks else []
