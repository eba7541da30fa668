"""An attempt's trainers, from their start to what their end means."""

import contextlib
import logging
from collections.abc import Awaitable, Iterable, Sequence

from launcher.coordinator import policy
from launcher.coordinator.adoption import Adoption
from launcher.coordinator.commands import Order
from launcher.coordinator.context import Context
from launcher.coordinator.membership import Peer
from launcher.coordinator.progress import Progress
from launcher.coordinator.root_cause import RootCause
from launcher.coordinator.watch import Watch, find_frozen_server
from launcher.diagnosis.steps import Reading
from launcher.monitoring.events import AttemptEnded
from launcher.protocol.link import LinkClosed
from launcher.protocol.messages import SignalTrainer, Train, TrainerExit
from launcher.recipes.model import Start
from launcher.tasks import Tasks

LONGEST_STACKS = 20_000


class Training:
    def __init__(
        self,
        context: Context,
        number: int,
        start: Start,
        everyone: Sequence[Peer],
        other_train_nodes: Sequence[Peer],
        tasks: Tasks,
    ) -> None:
        self.progress = Progress(context, start)
        self._context, self._everyone, self._tasks = context, everyone, tasks
        self._adoption = Adoption(context, number, other_train_nodes, tasks)
        self._scratch = start.scratch
        self._watch: Watch | None = None
        self._trainers: list[Peer] = []
        self._running: set[Peer] = set()
        self._is_proven = True  # that every trainer's exit status was its own
        self._is_signalled = False

    def start(self, orders: Sequence[Order]) -> None:
        """All are sent before anything else can happen, so that a signal finds every trainer started."""
        self._trainers = [order.peer for order in orders]
        self._running = {*self._trainers}
        for peer, _, command in orders:
            self._tasks.spawn(self._report_exit(peer, peer.link.call(Train(command))))
            self._tasks.spawn(self.progress.follow_steps(peer, len(orders)))
            self._tasks.spawn(self._adoption.follow(peer))
        self._tasks.spawn(self.progress.follow_checkpoints())
        watch = self._watch = Watch(
            self._context, self._trainers, self._everyone, self._scratch, self.progress.note_logged_step
        )
        self._tasks.spawn(watch.warn_of_slowness())
        if (timeout := self._context.job.settings.hang_timeout) != 0:
            self._tasks.spawn(watch.end_on_hang(timeout))
        self._context.emit(policy.Started(frozenset(peer.node.id for peer in self._trainers)))

    def describe(self, event: AttemptEnded) -> None:
        self.progress.describe(event)
        if event.kind == "hang" and self._watch and self._watch.stacks:
            event.stacks = self._watch.stacks[:LONGEST_STACKS]

    def signal(self) -> None:
        self._is_signalled = True
        for peer in self._trainers:
            peer.link.notify(SignalTrainer())

    async def conclude(
        self, reason: policy.EndReason, cause: RootCause, readings: Iterable[Reading], ended: float
    ) -> None:
        """Once no trainer runs: take in their last steps and saves, and tell the folder how they ended."""
        progress, folder = self.progress, self._context.folder
        for reading in readings:
            await progress.take(reading, is_last=True)
        with contextlib.suppress(LinkClosed):
            await self._look(ended)
            if progress.too_low:
                await folder.undo_attempt()
            elif reason.kind == "nan":
                await self._roll_back(reason)
            # A start that is only slow or stuck says nothing against its checkpoint.
            elif reason.kind == "trainer" or (reason.kind == "hang" and (cause.first_error or progress.has_stepped)):
                error = cause.first_error or cause.detail
                from_scratch = (one for one in reversed(self._context.monitor.status.attempts) if one.told is None)
                reached = next((one.last_step for one in from_scratch), None)
                await folder.note_failure(error, cause.signature, stepped=progress.has_stepped, reached=reached)

    async def _look(self, at: float | None = None) -> None:
        """A folder that is adopted only now needs a second look."""
        await self.progress.look(at)
        if await self._adoption.look_at_candidates():
            await self.progress.look(at)

    async def _roll_back(self, reason: policy.EndReason) -> None:
        if (step := await self._context.folder.roll_back_below(self.progress.sound_below)) is None:
            why = f"{reason.detail}, and no checkpoint is from before that; start a new job with --fresh"
            self._context.emit(policy.EndReason("fatal", why))
        else:
            self._context.tell(f"rolling back to step {step} (on_nan=rollback)", logging.WARNING)

    async def _report_exit(self, peer: Peer, exited: Awaitable[TrainerExit]) -> None:
        """Exit 0 is a finish only if the trainer had resumed, and either says so itself or reached its total."""
        result, progress, emit = await exited, self.progress, self._context.emit
        self._running.discard(peer)
        self._is_proven &= result.proven
        if not (result.status or self._is_signalled):
            await progress.take(result.reading)
        if not (result.status or self._is_signalled or self._running):
            await self._look()
            if (short := progress.shortfall) and not self._is_signalled:
                if not self._is_proven:
                    return emit(policy.EndReason("trainer", f"train_cmd exited 0, but its trainer stopped {short}"))
                self._context.tell(f"the trainer exited 0 {short}, short of its total", logging.WARNING)
                detail = f"the trainer stopped {short}, so the job is not finished; the next launch resumes it"
                return emit(policy.EndReason("finished", detail, 0))
        detail = f"on {peer.node}, {result.detail}"
        if result.timed_out and self._context.job.infer and (suspect := await find_frozen_server(self._everyone)):
            emit(policy.EndReason("trainer", f"{detail}; {suspect}", result.status, peer.node.id, suspect=suspect))
        emit(policy.Exited(peer.node.id, result.status, detail))
