"""The master's service: it feeds events to the policy, and carries out what the policy decides."""

import asyncio
import logging
import secrets
import time
import traceback
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from launcher.checkpoints.options import ResumeOptions
from launcher.cluster import Cluster
from launcher.cluster.network import REMINDER_PAUSE, name_nodes
from launcher.errors import LaunchError
from launcher.events import EventLog
from launcher.job import Job
from launcher.log import logger
from launcher.recipes.observed import Observation
from launcher.runtime import policy
from launcher.runtime.attempt import Attempt, RetryableError
from launcher.runtime.context import Context
from launcher.runtime.folder import CheckpointFolder
from launcher.runtime.link import LinkClosed
from launcher.runtime.membership import Membership, Peer
from launcher.runtime.tasks import Tasks
from launcher.settings.values import show_duration

# How long a master that has decided early waits for nodes that are still starting, so that they hear it too.
LINGER = 5.0


class Coordinator:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        flags: ResumeOptions,
        token: str,
        fingerprint: dict[str, str],
        ended: Collection[str],
    ) -> None:
        """An empty `flags.launch_id` is the workers', unless that launch has `ended`, or else is made up."""
        self._ended = ended
        self.settings, self.cluster = job.settings, cluster
        self.state = policy.State()
        self.membership = Membership(
            job.settings,
            cluster,
            token,
            fingerprint,
            on_event=self.handle,
            on_join=self._welcome,
            on_rejection=self._rejection,
        )
        self._folder = CheckpointFolder(job, flags, on_taken=self._fatal)
        self._events = EventLog(job.settings.run_dir, job.checkpoint_dir, len(cluster.nodes))
        self._context = Context(job, cluster, bool(token), self._folder, self._events, self.handle, self.tell)
        self._attempt: Attempt | None = None
        self._phase_tasks, self._attempt_tasks = Tasks(self._on_error), Tasks(self._on_error)
        self._queue: deque[policy.Event] = deque()
        self._causes: dict[policy.EndReason, str] = {}  # the last attempt's ending, in full
        self._verdict: tuple[int, str] | None = None
        self._linger = False
        self._told: set[int] = set()
        self._over = asyncio.Event()

    @property
    def _limits(self) -> policy.Limits:
        return policy.Limits(len(self.cluster.nodes), self._context.job.max_retries, self.settings.max_stalled_retries)

    async def run(self, *, already_finished: bool) -> None:
        self._phase_tasks.spawn(self._gather(0))
        if already_finished:
            self._linger = True
            self.handle(replace(policy.FINISHED, detail="the job has already finished under this LAUNCH_ID"))
        try:
            await self._over.wait()
            if self.state.phase in (policy.Phase.DONE, policy.Phase.GATHERING):  # no trainer runs
                await self._folder.close()
            deadline = time.monotonic() + LINGER
            while self._linger and len(self._told) < len(self.cluster.nodes) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            await self.membership.close(timeout=LINGER)
        finally:
            await self._folder.release()
            await asyncio.wait([asyncio.wrap_future(self._events.close())], timeout=LINGER)

    def stop(self) -> None:
        """For when the master's own agent has gone."""
        self._phase_tasks.cancel()
        self._attempt_tasks.cancel()
        self._over.set()

    def handle(self, event: policy.Event) -> None:
        """Events that an action raises wait their turn."""
        if self._over.is_set():
            return
        self._queue.append(event)
        if len(self._queue) > 1:
            return
        while self._queue:
            try:
                self._step(self._queue[0])
            except Exception as error:
                self._on_error(error)
                if self.state.phase is policy.Phase.DONE:  # so the policy will not end the job for it
                    self.stop()
            self._queue.popleft()

    def _step(self, event: policy.Event) -> None:
        before = self.state
        self.state, actions = policy.decide(self._limits, before, event)
        if isinstance(event, policy.Lost):
            self._note_loss(event, before)
        elif isinstance(event, policy.EndReason) and event.kind == "interrupted" and before.ending == event:
            self._queue.append(policy.GraceOver())  # a second Ctrl-C
        for action in actions:
            self._act(action)
        if self.state.phase != before.phase and not self._over.is_set():
            self.tell(phase=self.state.phase.value)

    def tell(self, text: str = "", level: int = logging.INFO, **facts: Any) -> None:
        """To every node's console and memory."""
        for peer in self.membership.peers.values():
            peer.link.notify("news", text=text, level=level, **facts)

    def _act(self, action: policy.Action) -> None:
        match action:
            case policy.Gather(backoff) if not self._over.is_set():
                self._phase_tasks.spawn(self._gather(backoff))
            case policy.Begin():
                self._phase_tasks.cancel()
                self._folder.name_launch(secrets.token_hex(6))
                self._events.open(self._folder.flags.launch_id)
                peers = [self.membership.peers[node.index] for node in self.cluster.nodes]
                self._attempt = Attempt(self._context, peers, self.membership.ips(), self._attempt_tasks)
                self._attempt_tasks.spawn(self._attempt.start(self.state.attempts, self.membership.machine))
            case policy.Drain(ending):
                assert self._attempt
                grace = self.settings.stop_grace
                self.tell(f"{ending.detail}; the trainer has {show_duration(grace)} to save", logging.WARNING)
                self._attempt.signal_trainers()
                self._phase_tasks.spawn(self._after(grace, policy.GraceOver()))
            case policy.Clear(ending):
                self._phase_tasks.cancel()
                self._attempt_tasks.cancel()
                self._phase_tasks.spawn(self._clear(ending))
            case policy.Dismiss(nodes):
                self._dismiss(nodes)
            case policy.Conclude(ending, why_no_retry):
                self._conclude(ending, why_no_retry)

    async def _gather(self, backoff: float) -> None:
        deadline = time.monotonic() + self.settings.join_timeout
        if backoff:
            self.tell(f"backing off for {show_duration(backoff)}")
            self._phase_tasks.spawn(self._after(backoff, policy.BackoffElapsed()))
        await asyncio.sleep(min(1.0, self.settings.join_timeout))
        while True:
            left = deadline - time.monotonic()
            if missing := name_nodes(self.membership.missing):
                if left <= 0:
                    timeout = show_duration(self.settings.join_timeout)
                    return self._fatal(
                        f"{missing} did not join within join_timeout ({timeout}); is the launcher running there?"
                    )
                self.tell(f"waiting for {missing}")
            elif fenced := name_nodes(self.cluster.nodes[index] for index in sorted(self.state.fenced)):
                self.tell(f"waiting for the last attempt's processes on {fenced} to stop")
            await asyncio.sleep(min(REMINDER_PAUSE, left) if left > 0 else 1)

    async def _after(self, delay: float, event: policy.Event) -> None:
        await asyncio.sleep(delay)
        self.handle(event)

    async def _clear(self, ending: policy.EndReason) -> None:
        assert self._attempt
        last = ending.final or (self.state.attempts > self._limits.max_retries and ending.kind != "replanned")
        try:
            cause, signature = await asyncio.wait_for(self._attempt.clear(ending, last), self.settings.join_timeout)
        except asyncio.TimeoutError:
            stuck = name_nodes(peer.node for peer in self.membership.peers.values() if peer.working) or "the master"
            raise LaunchError(f"{ending.detail}, and the clean-up on {stuck} did not end within join_timeout") from None
        self._causes = {ending: cause}
        self.tell(master_machine=None)
        if ending.kind == "replanned":
            self.tell(ending.detail)
        elif not ending.final and self.state.attempts <= self._limits.max_retries:
            self.tell(cause, logging.WARNING)
        self.handle(policy.Cleared(signature, self._folder.step, self._folder.seen.saved))

    def _dismiss(self, nodes: frozenset[int]) -> None:
        if self.cluster.master_index in nodes:
            self.tell("the master is leaving", logging.WARNING, master_machine=None)
            self._events.add("verdict", status=None, message="the master was evicted")
            self.stop()
        for index in nodes:
            if peer := self.membership.peers.get(index):
                self.membership.release(peer, None, "")

    def _conclude(self, ending: policy.EndReason, why_no_retry: str) -> None:
        self._phase_tasks.cancel()
        message = self._causes.get(ending, ending.detail) if ending.status else ending.detail
        if why_no_retry:
            message += f"\nthe job stops: {why_no_retry}"
        elif ending.kind == "interrupted":
            message += "; the job is stopped, unfinished"
        self._verdict = ending.status, message
        self._events.open(self._folder.flags.launch_id or secrets.token_hex(6))
        self._events.add("verdict", status=ending.status, message=message)
        for peer in list(self.membership.peers.values()):
            self._welcome(peer)
        self._over.set()

    def _welcome(self, peer: Peer) -> None:
        if self._verdict:
            self._told.add(peer.node.index)
            return self.membership.release(peer, *self._verdict)
        memory, flag = peer.hello["memory"], peer.hello.get("flag")
        if flag not in (None, self._folder.flags.flag) and not (self._attempt or memory["launch"]):
            return self._rejection(
                f"{peer.node} was started with {flag}, but the master was not; give it the same line"
            )
        # A worker that was cut off as its job ended still remembers that job.
        self._folder.name_launch(None if memory["launch"] in self._ended else memory["launch"])
        ours = bool(memory["launch"]) and memory["launch"] == self._folder.flags.launch_id
        if ours:
            self._folder.remember(memory["step"])
            if memory.get("observed") and not self._attempt:
                self._context.job = replace(self._context.job, observed=Observation.from_json(memory["observed"]))
        peer.link.notify("news", phase=self.state.phase.value)
        if self._attempt:
            self.tell(f"{peer.node} has joined from {peer.ip}")
        self.handle(policy.Joined(peer.node.index, memory["attempts"] if ours else 0))

    def _rejection(self, why: str) -> None:
        """A job that has begun is not ended by a stranger."""
        if self._attempt:
            self.tell(f"rejected a node: {why}", logging.WARNING)
        else:
            self._linger = True
            self._fatal(why, 2)

    def _note_loss(self, event: policy.Lost, before: policy.State) -> None:
        self._told.add(event.node)
        if before.phase is policy.Phase.GATHERING:
            self.tell(event.detail, logging.WARNING)
        elif self._attempt:
            self._attempt.losses.append(event.detail)

    def _fatal(self, why: str, status: int = 1) -> None:
        self.handle(policy.EndReason("fatal", why, status))

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, LinkClosed):
            return None  # the membership reports the loss
        if isinstance(error, RetryableError):
            return self.handle(error.ending)
        if not isinstance(error, LaunchError):
            logger.error("%s", "".join(traceback.format_exception(error)))
            error = LaunchError(f"a fault in the master's launcher: {error!r}")
        clearing = self.state.phase is policy.Phase.CLEARING
        self._fatal(str(error), error.status)
        if clearing:
            self.handle(policy.Cleared("", None))
