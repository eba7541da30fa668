"""One node's launch, from its settings to its exit status."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from launcher import auth, outage
from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.store import already_finished
from launcher.cluster import Cluster, find_cluster, network
from launcher.errors import ConfigError, LaunchError
from launcher.job import NOTHING_TO_RUN, Job, load_job
from launcher.log import logger
from launcher.report import ended_launches
from launcher.runtime import agreement, seat
from launcher.runtime.agent import Agent, Outcome
from launcher.runtime.connect import Connector
from launcher.runtime.guard import stop_signals
from launcher.runtime.link import Link
from launcher.runtime.processes import Processes
from launcher.runtime.sinks import Output
from launcher.runtime.tree import kill_trees, marked_with
from launcher.runtime.work import Work
from launcher.settings import Settings
from launcher.settings.environment import with_env_scripts

OPEN_FILES = 65536
TERMINATION_LOG = Path("/dev/termination-log")


def launch(settings: Settings, environ: Mapping[str, str], trainer_args: Sequence[str], flags: ResumeOptions) -> int:
    """`flags` carries --fresh, --resume and --resume-from."""
    output = Output()
    try:
        outcome = _launch(output, settings, with_env_scripts(settings, _with_our_python(environ)), trainer_args, flags)
    except LaunchError as error:
        outcome = Outcome(error.status, str(error))
    (logger.error if outcome.status else logger.info)("%s", outcome.message)
    if TERMINATION_LOG.is_file():
        with contextlib.suppress(OSError):
            TERMINATION_LOG.write_bytes(outcome.message.encode(errors="replace")[:4096])
    output.close()
    return outcome.status


def _launch(
    output: Output, settings: Settings, environ: dict[str, str], trainer_args: Sequence[str], flags: ResumeOptions
) -> Outcome:
    outage.wait_up_to(settings.join_timeout)
    cluster = find_cluster(settings, environ)
    job = load_job(settings, trainer_args, environ)
    if not job.has_work:
        raise ConfigError(NOTHING_TO_RUN)
    if not job.checkpoint_dir and (flags.resume or flags.resume_from is not None):
        raise ConfigError(
            "there is nothing to resume from, since the checkpoint folder is not known; set checkpoint_dir"
        )
    flags = replace(flags, launch_id=agreement.given_launch_id(environ) or "")
    if cluster.this_index is None:
        # The coordinator learns the addresses as nodes join, so only finding this node waits for DNS.
        found = network.settle(cluster, environ, settings.join_timeout, everyone=False)
        cluster = replace(cluster, this_index=found.this_index)
    _require_own_address(cluster)
    _raise_open_files()
    fingerprint = agreement.fingerprint(settings, cluster, trainer_args, environ)
    with seat.take(settings, cluster) as own_seat:
        output.log_to(settings.log_path(cluster.this.index))
        roles = " and ".join(cluster.this.roles) + (", master" if cluster.this is cluster.master else "")
        logger.info("%s of %d, from %s: %s", cluster.this, len(cluster.nodes), cluster.source, roles)
        mark = seat.mark(own_seat)
        if left := kill_trees(lambda: marked_with(mark), settings.join_timeout):
            logger.warning("killed %d process(es) that an earlier launch of %s left", len(left), cluster.this)
        work = Work(job, cluster, environ, Processes(settings.root, output, own_seat.fileno(), mark))
        return asyncio.run(_run_node(work, flags, fingerprint, own_seat))


async def _run_node(work: Work, flags: ResumeOptions, fingerprint: dict[str, str], own_seat: socket.socket) -> Outcome:
    job, cluster, settings = work.job, work.cluster, work.settings
    coordinating = None
    if cluster.this is cluster.master:
        token = auth.masters_token(work.environ, settings.run_dir)
        work.accept(token)
        from launcher.runtime.coordinator import Coordinator

        coordinator = Coordinator(job, cluster, flags, token.value, fingerprint, ended_launches(settings.run_dir))
        await coordinator.membership.listen()
        coordinating = asyncio.create_task(coordinator.run(already_finished=_finished(job, flags)))

        async def connect() -> tuple[Link, auth.Token] | None:
            return await coordinator.membership.local_link(), token
    else:
        connector = Connector(settings, cluster, work.environ)
        if own_token := auth.users_token(work.environ):
            work.accept(own_token)
            work.preload()

        async def connect() -> tuple[Link, auth.Token] | None:
            return await connector.connect(pointless=lambda: _finished(job, flags))

    agent = Agent(work, fingerprint, connect, flags.flag)
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, agent.on_signal, number)
    server = await seat.answer(own_seat, agent.status, lambda: agent.on_signal(signal.SIGINT))
    try:
        return await agent.run()
    finally:
        if coordinating:
            coordinator.stop()
            await coordinating
        server.close()


def _finished(job: Job, flags: ResumeOptions) -> bool:
    return bool(flags.launch_id and job.checkpoint_dir and already_finished(job.checkpoint_dir, flags.launch_id))


def _require_own_address(cluster: Cluster) -> None:
    """An operator that names only the master may give a Service's address, which no machine has."""
    ip = cluster.this.ip
    if ip and cluster.nodes[-1].host and not network.is_loopback(ip) and ip not in network.interfaces():
        raise ConfigError(
            f"this machine is {cluster.this} by its index, but does not have that address; "
            f"check VC_TASK_INDEX and {cluster.source}"
        )


def _with_our_python(environ: Mapping[str, str]) -> dict[str, str]:
    """A trainer's `python` must be Ray's, also when our environment was not activated."""
    folder, path = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
    return dict(environ) | ({} if folder in path.split(os.pathsep) else {"PATH": f"{folder}{os.pathsep}{path}"})


def _raise_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
