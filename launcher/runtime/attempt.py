"""One attempt, as the master conducts it: from checking the nodes to clearing them."""

import asyncio
import contextlib
import logging
import secrets
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from launcher import plan
from launcher.cluster.network import name_nodes
from launcher.devices import Devices
from launcher.errors import ConfigError, LaunchError
from launcher.log import logger
from launcher.outage import outlast
from launcher.runtime import checks, policy
from launcher.runtime.adoption import Adoption
from launcher.runtime.context import Context
from launcher.runtime.link import LinkClosed
from launcher.runtime.membership import Peer
from launcher.runtime.processes import describe_exit
from launcher.runtime.progress import Progress
from launcher.runtime.root_cause import find_root_cause
from launcher.runtime.tasks import Tasks, in_thread
from launcher.settings.values import show_duration

T = TypeVar("T")
PURGE_TIMEOUT = 15.0


class RetryableError(Exception):
    """Ends the attempt, where a LaunchError would end the job."""

    def __init__(self, peer: Peer | None, what: str, status: int = 1) -> None:
        self.ending = policy.EndReason(
            "service", f"on {peer.node}, {what}" if peer else what, status, peer.node.index if peer else None
        )


class Attempt:
    def __init__(self, context: Context, peers: list[Peer], ips: list[str], tasks: Tasks) -> None:
        self.context, self.job, self.settings = context, context.job, context.job.settings
        self.cluster = context.cluster.with_ips(ips)
        self.peers, self.ips, self.tasks = peers, ips, tasks
        self.master = peers[self.cluster.master_index]
        self.number: int | None = None
        self.losses: list[str] = []
        self._ray_peers = [peers[node.index] for node in self.cluster.train_nodes] if self.job.uses_ray else []
        self._ray_is_up = False
        self._trainers: list[Peer] = []
        self._running: set[Peer] = set()
        self._other_train_nodes = [peers[node.index] for node in self.cluster.train_nodes[1:]]
        self._is_proven = True  # that every trainer's exit status was its own
        self._is_signalled = False
        self._plan: plan.Plan
        self._progress: Progress | None = None
        self._adoption: Adoption | None = None

    async def start(self, attempts_so_far: int, master_machine: str) -> None:
        context, folder = self.context, self.context.folder
        context.has_run |= attempts_so_far > 0
        await folder.change_job(self.job)
        await folder.lock([peer.link for peer in self._other_train_nodes])
        members = await self._check_nodes()
        if (recorded := await folder.open()) is None:
            return context.emit(policy.EndReason("fatal", "the job has already finished under this LAUNCH_ID", 0))
        number = max(attempts_so_far, recorded)
        if number > self.job.max_retries:
            return context.emit(policy.Begun(number, None))
        resume = await folder.begin_attempt(number)
        files = self.settings.run_dir / "attempts" / f"{zlib.crc32(folder.flags.launch_id.encode()):08x}-{number}"
        attempt = plan.Attempt(number, resume, files)
        self._plan = await in_thread(outlast, lambda: plan.plan_attempt(self.job, self.cluster, members, attempt))
        self.number = number
        context.emit(policy.Begun(number, folder.step))
        context.events.add("attempt", number=number, step=folder.step, path=resume and str(resume.path))
        if self.job.checkpoint_dir:
            context.events.add("folder", checkpoint_dir=str(self.job.checkpoint_dir), mount=folder.mount)
        context.tell(
            f"attempt {number}: " + (f"resuming from step {resume.step} ({resume.path})" if resume else "starting"),
            launch=folder.flags.launch_id,
            attempts=number + 1,
            step=folder.step,
            master_machine=master_machine,
        )
        for change in self._plan.changes:
            logger.info("%s", change)
        await self._bring_up()
        self._trainers = [peer for peer in self.peers if "train" in self._commands(peer)]
        context.events.add("running", number=number)
        context.has_run = True
        # Sent before anything else can happen, so that a signal finds every trainer started.
        exits = [peer.link.call("train", command=asdict(self._commands(peer)["train"])) for peer in self._trainers]
        progress = self._progress = Progress(context, self._plan.start)
        self._adoption = Adoption(context, number, self._other_train_nodes, self.tasks)
        self._running = {*self._trainers}
        for peer, exited in zip(self._trainers, exits, strict=True):
            self.tasks.spawn(self._report_exit(peer, exited, progress))
            self.tasks.spawn(progress.follow_steps(peer, len(self._trainers)))
            self.tasks.spawn(self._adoption.follow(peer))
        self.tasks.spawn(progress.follow_checkpoints())
        self.tasks.spawn(self._end_on_hang(progress))
        context.emit(policy.Started(frozenset(peer.node.index for peer in self._trainers)))

    def signal_trainers(self) -> None:
        self._is_signalled = True
        for peer in self._trainers:
            peer.link.notify("signal_trainer")

    async def clear(self, ending: policy.EndReason, last: bool) -> tuple[str, str]:
        """End everything of this attempt. Returns the cause, in full and as a signature."""
        context, folder, ended = self.context, self.context.folder, time.time()
        finished = ending.kind == "finished"
        gently = finished or ending.kind in ("evicted", "interrupted")
        clearing = asyncio.gather(*(self._clear_node(peer, gently=gently) for peer in self.peers))
        if finished:
            await folder.finish(complete=ending == policy.FINISHED)
        reports = {peer.node.index: report for peer, report in zip(self.peers, await clearing, strict=True) if report}
        if self.number is None:
            return ending.detail, ""
        if not last:
            intact = all(reports.get(peer.node.index, {}).get("ray_intact") for peer in self._ray_peers)
            await self._empty_ray(worth_trying=self._ray_is_up and intact)
        finding = find_root_cause(self.cluster, ending, reports, self.losses)
        facts = {}
        if (progress := self._progress) and self._adoption:
            for report in reports.values():
                await progress.take(report["reading"], is_last=True)
            with contextlib.suppress(LinkClosed):
                await self._adoption.look_at_candidates()
                await progress.look(number=self.number, time=ended)
                if progress.too_low:
                    await folder.undo_attempt()
                elif ending.kind in ("trainer", "hang"):
                    error = finding.first_error or finding.detail
                    await folder.note_failure(error, finding.signature, stepped=progress.has_stepped)
            facts = progress.facts
        context.tell(step=folder.step)
        context.events.add("ended", number=self.number, kind=ending.kind, time=ended, **asdict(finding), **facts)
        return f"attempt {self.number} ended: {finding}", finding.signature

    async def _check_nodes(self) -> list[plan.Member]:
        async def prepare(peer: Peer) -> Any:
            ips = None if peer.ips_sent == self.ips else self.ips
            facts = await peer.link.call("prepare", ips=ips, has_run=context.has_run)
            peer.ips_sent = self.ips
            del waiting[peer]
            return facts

        async def prepare_all() -> list[Any]:
            return await asyncio.gather(*map(prepare, self.peers))

        context, cluster = self.context, self.cluster
        waiting = {peer: peer.node for peer in self.peers}
        what = "setup_cmd" if self.settings.setup_cmd else "set-up"
        facts = await self._within(lambda: f"{what} on {name_nodes(waiting.values())}", prepare_all())
        members = [plan.Member(Devices.from_json(fact["devices"]), fact["links"]) for fact in facts]
        checks.require_same_versions(cluster, facts, guarded=context.guarded)
        problems = await in_thread(outlast, lambda: plan.find_problems(self.job, cluster, members))
        fatal = [problem.message for problem in problems if problem.fatal]
        if fatal := [*fatal, *checks.unseen_paths(cluster, facts)]:
            raise ConfigError("\n".join(fatal))
        warnings = list(checks.unhealthy_chips(cluster, members))
        if not context.checked:
            warnings += [*(problem.message for problem in problems), *checks.oddities(cluster, members, facts)]
        context.checked = True
        for warning in warnings:
            context.tell(warning, logging.WARNING)
        return members

    async def _bring_up(self) -> None:
        for peer in self.peers:
            peer.working = True
        files = {str(path): text for path, text in self._plan.files.items()}
        links = {str(path): str(target) for path, target in self._plan.links.items()}
        hooked = any(command.hooked for command in self._commands(self.master).values())
        start = {"start": self._plan.start.to_json(), "is_observed": bool(self.job.observed), "hooked": hooked}
        await self._call_all(self.peers, "begin", variables=self._plan.variables, files=files, links=links, **start)
        ray = self.tasks.spawn(self._start_within("Ray's start", self._start_ray()))
        servers = self.tasks.spawn(self._start_within("the inference servers' start", self._start_servers()))
        await ray
        if not self.context.preprocessed:
            await self._run_to_end("preprocess")
            self.context.preprocessed = True
        await servers

    async def _start_ray(self) -> None:
        warm, self.context.warm_ray = self.context.warm_ray, []
        if self._ray_peers and warm != self._ray_peers:
            await self._call_all(self._ray_peers, "stop_ray", preload=True)
            temp_dir = f"/tmp/ray-{secrets.token_hex(4)}"
            await self._ask_ray(self.master, "start_ray", temp_dir=temp_dir)
            workers = [self._ask_ray(peer, "start_ray", temp_dir=temp_dir) for peer in self._ray_peers[1:]]
            await asyncio.gather(self._ask_ray(self.master, "start_dashboard"), *workers)
        for peer in self._ray_peers:
            self.tasks.spawn(self._ask_ray(peer, "watch_ray"))
        self._ray_is_up = True

    async def _start_servers(self) -> None:
        for name in ("weights", "patch"):
            await self._run_to_end(name)
        for kind in ("infer", "proxy"):
            wanted = [(peer, name) for peer in self.peers for name in self._commands(peer) if name.startswith(kind)]
            await asyncio.gather(*(self._serve(peer, name) for peer, name in wanted))
            if wanted:
                self.context.tell("the inference servers are ready" if kind == "infer" else "the proxy is ready")

    async def _serve(self, peer: Peer, name: str) -> None:
        async def supervise(exited: Awaitable[int]) -> None:
            raise RetryableError(peer, f"`{name}` {describe_exit(await exited)}")

        self.tasks.spawn(supervise(self._run(peer, name)))
        command = self._commands(peer)[name]
        if command.ready_url or name == "proxy":
            await peer.link.call("await_ready", name=name, url=command.ready_url, port=self.settings.proxy_port)

    async def _run_to_end(self, name: str) -> None:
        async def run(peer: Peer) -> None:
            if status := await self._run(peer, name):
                error = RetryableError(peer, f"`{name}` {describe_exit(status)}", status)
                if name == "preprocess" and status == ConfigError.status:
                    error.ending = replace(error.ending, kind="fatal")
                raise error

        await asyncio.gather(*(run(peer) for peer in self.peers if name in self._commands(peer)))

    def _run(self, peer: Peer, name: str) -> Awaitable[int]:
        return peer.link.call("run", name=name, command=asdict(self._commands(peer)[name]))

    async def _report_exit(self, peer: Peer, exited: Awaitable[Any], progress: Progress) -> None:
        """Exit 0 is a finish only if the trainer had resumed, and either says so itself or reached its total."""
        result, emit = await exited, self.context.emit
        self._running.discard(peer)
        self._is_proven &= result["proven"]
        if not (result["status"] or self._is_signalled):
            await progress.take(result["reading"])
        if not (result["status"] or self._is_signalled or self._running) and self._adoption:
            await self._adoption.look_at_candidates()
            await progress.look()
            if (short := progress.shortfall) and not self._is_signalled:
                if not self._is_proven:
                    return emit(policy.EndReason("trainer", f"train_cmd exited 0, but its trainer stopped {short}"))
                self.context.tell(f"the trainer exited 0 {short}, short of its total", logging.WARNING)
                return emit(
                    policy.EndReason(
                        "finished",
                        f"the trainer stopped {short}, so the job is not finished; the next launch resumes it",
                        0,
                    )
                )
        emit(policy.Exited(peer.node.index, result["status"], f"on {peer.node}, {result['detail']}"))

    async def _end_on_hang(self, progress: Progress) -> None:
        if self.settings.hang_timeout:
            self.context.emit(policy.EndReason("hang", await progress.wait_for_hang(self._trainers, self.peers)))

    async def _clear_node(self, peer: Peer, *, gently: bool) -> dict[str, Any] | None:
        with contextlib.suppress(LinkClosed):
            report: dict[str, Any] = await peer.link.call("clear", gently=gently)
            peer.working = False
            return report | {"received": time.monotonic()}
        return None

    async def _empty_ray(self, *, worth_trying: bool) -> None:
        """Keep Ray for the next attempt if it can be shown to be empty, and else stop it."""

        async def empty() -> None:
            await self._ask_ray(self.master, "ask_ray", op="purge")
            # Ray may have restarted a detached actor since its node was cleared.
            await self._call_all(self._ray_peers, "kill_ray_workers")
            await self._ask_ray(self.master, "ask_ray", op="confirm", nodes=len(self._ray_peers))

        if worth_trying and self._ray_peers:
            try:
                await asyncio.wait_for(empty(), PURGE_TIMEOUT)
                self.context.warm_ray = self._ray_peers
                return
            except (RetryableError, LinkClosed, asyncio.TimeoutError) as error:
                why = error.ending.detail if isinstance(error, RetryableError) else "a node does not answer"
                logger.warning("Ray will be restarted, as its clean-up is not confirmed: %s", why)
        stops = [peer.link.call("stop_ray", preload=True) for peer in self._ray_peers]
        await asyncio.gather(*stops, return_exceptions=True)

    def _commands(self, peer: Peer) -> dict[str, plan.Command]:
        return dict(self._plan.nodes[peer.node.index].commands)

    async def _ask_ray(self, peer: Peer, request: str, /, **args: object) -> None:
        if trouble := await peer.link.call(request, **args):
            raise RetryableError(peer, f"Ray failed: {trouble}")

    async def _call_all(self, peers: Iterable[Peer], request: str, /, **args: object) -> Sequence[Any]:
        return await asyncio.gather(*(peer.link.call(request, **args) for peer in peers))

    async def _start_within(self, what: str, work: Awaitable[None]) -> None:
        """What has started well once may do so at another try."""
        if not self.context.has_run:
            return await self._within(lambda: what, work)
        try:
            await asyncio.wait_for(work, self.settings.join_timeout)
        except asyncio.TimeoutError:
            raise RetryableError(None, self._timed_out(what)) from None

    def _timed_out(self, what: str) -> str:
        timeout = show_duration(self.settings.join_timeout)
        return f"{what} did not finish within join_timeout ({timeout}); see the log, or raise it"

    async def _within(self, what: Callable[[], str], work: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(work, self.settings.join_timeout)
        except asyncio.TimeoutError:
            raise LaunchError(self._timed_out(what())) from None
