"""What a node does when the coordinator asks. Each public coroutine is one request."""

import asyncio
import contextlib
import http.client
import shutil
import signal
import socket
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.auth import Token
from launcher.checkpoints.disk import serve
from launcher.cluster import Cluster
from launcher.cluster.model import endpoint
from launcher.devices import Devices, detect
from launcher.devices.links import read_links
from launcher.errors import LaunchError
from launcher.files import write_generated
from launcher.job import Job
from launcher.log import logger
from launcher.node_variables import NodeVariables, node_variables
from launcher.outage import outlast
from launcher.own_program import own_program
from launcher.recipes.model import Start
from launcher.runtime import causes, ports
from launcher.runtime.processes import Processes, Service, describe_exit
from launcher.runtime.programs import write_hook
from launcher.runtime.ray import RayFailed, RayNode, flags, job_variables, submitted
from launcher.runtime.stacks import dump_stacks
from launcher.runtime.tasks import in_thread
from launcher.runtime.trainer import Trainer
from launcher.runtime.tree import descendants

SMALL_SHM = 1 << 30
LAST_WORDS = 2.0
SIGNAL_SPREAD = 0.2
READY_PAUSE = 0.05


class Work:
    def __init__(self, job: Job, cluster: Cluster, environ: Mapping[str, str], processes: Processes) -> None:
        self.job, self.settings, self.cluster, self.processes = job, job.settings, cluster, processes
        self.environ = {"PYTHONUNBUFFERED": "1"} | dict(environ)
        self.devices = Devices("none")
        self.services: dict[str, Service] = {}
        self.ray: RayNode | None = None
        self._hosts_ray = job.uses_ray and "train" in cluster.this.roles
        self.is_stopping = False  # the launcher has had a signal
        self._guarded = False
        self._setup: Service | None = None
        self._variables = NodeVariables({}, {}, 0)
        self._attempt_variables: dict[str, str] = {}
        self._trainer = Trainer(Start(None, None, Path()), "", is_dated=False)
        self._hook = self.settings.run_dir / "hook"
        self._killed: set[int] = set()

    def accept(self, token: Token) -> None:
        self._guarded = bool(token.value)
        if len(token.value) >= 8:
            self.processes.output.secret = token.value.encode()
        if self.job.uses_ray:
            self.environ |= token.variables() | flags.one_machine_variables(self.cluster)

    def preload(self) -> None:
        """Have Ray imported by the time that it is wanted, unless `setup_cmd` may yet install another."""
        if self._hosts_ray and not self.ray and (self._setup or not self.settings.setup_cmd):
            self.ray = RayNode(self.processes, self.environ)

    async def prepare(self, ips: list[str] | None, has_run: bool) -> dict[str, Any]:
        """Get ready for an attempt, and tell what is here."""
        if ips:
            self.cluster = self.cluster.with_ips(ips)
        await self._wait_for_devices(has_run=has_run)
        self._variables = node_variables(self.job, self.cluster, self.devices, self.environ)
        await self._set_up()
        if self.ray and not self.ray.alive:
            await self.stop_ray(keep_logs=True)
        self.preload()
        try:
            versions = await self.ray.ask("versions") if self.ray else {}
        except RayFailed as error:
            raise LaunchError(f"Ray cannot be imported: {error}") from None
        return {"devices": self.devices.to_json(), "versions": versions} | await in_thread(self._look_around)

    async def begin(
        self,
        variables: dict[str, str],
        files: dict[str, str],
        links: dict[str, str],
        start: dict[str, Any],
        is_observed: bool,
        hooked: bool,
    ) -> None:
        self._attempt_variables = variables
        self._trainer = Trainer(Start.from_json(start), self.settings.step_pattern, is_dated=is_observed)
        paths = {Path(name): text for name, text in files.items()}
        targets = {Path(name): Path(target) for name, target in links.items()}
        await in_thread(outlast, lambda: write_generated(paths, targets))
        if hooked:
            await in_thread(write_hook, self._hook)

    async def start_ray(self, temp_dir: str) -> str | None:
        """Like each request to Ray, answers with what went wrong, if anything did."""
        self.preload()
        assert self.ray
        if self.cluster.this is self.cluster.master:
            ports.require_free(self.settings.ray_port, "ray_port")
            if self.settings.dashboard:
                ports.require_free(self.settings.dashboard_port, "dashboard_port")
        argv = flags.start_flags(self.settings, self.cluster, temp_dir, guarded=self._guarded)
        npus = self._variables.train_cards if self.devices.chips else 0
        return await _trouble(self.ray.start(argv, self._environment(), npus, temp_dir))

    async def start_dashboard(self) -> str | None:
        assert self.ray
        return await _trouble(self.ray.start_dashboard())

    async def watch_ray(self) -> str:
        assert self.ray
        return await self.ray.death()

    async def run(self, name: str, command: dict[str, Any]) -> int:
        """Answers when the command exits."""
        for port in command["ports"]:
            ports.require_free(port, f"for `{name}`")
        service = self.services[name] = Service(
            self.processes, command["argv"], self._command_environment(name, command)
        )
        return await service.wait()

    async def train(self, command: dict[str, Any]) -> dict[str, Any]:
        """Answers when the trainer has ended, which may be after its command has."""
        trainer, env, began = self._trainer, self._command_environment("train", command), time.time()
        observes = command["hooked"] or not self.job.recipe.name
        self.services["train"] = trainer.start(
            self.processes, command["argv"], env, hook=self._hook if command["hooked"] else None, observes=observes
        )
        result = await trainer.wait(wraps=command["wraps"])
        if result["status"] - 128 in (signal.SIGTERM, signal.SIGHUP):
            # systemd and Slurm signal every process at once, and a shell dies of that while its trainer is saving.
            await asyncio.sleep(SIGNAL_SPREAD * (not self.is_stopping))
            if self.is_stopping:
                await trainer.wait_for_python()
        if not (result["status"] or self.services["train"].signalled) and (
            status := await self._follow_submitted(env, began)
        ):
            result |= {"status": status, "detail": f"the job that train_cmd submitted to Ray {describe_exit(status)}"}
        return result | {"reading": trainer.reading()}

    async def next_reading(self, last: dict[str, Any], pause: float) -> dict[str, Any]:
        return await self._trainer.next_reading(last, pause)

    async def next_observation(self) -> dict[str, Any]:
        return await self._trainer.next_observation()

    async def await_ready(self, name: str, url: str | None, port: int) -> None:
        """Until the command answers `url` or, where we know none, listens on `port`."""
        service, address = self.services.get(name), self.cluster.this.address
        while service and self.services.get(name) is service:
            ready = await in_thread(_answers, url) if url else await in_thread(_accepts, address, port)
            if ready and service.status is None:
                return
            await asyncio.sleep(READY_PAUSE)
        raise LaunchError(f"`{name}` was stopped before it was ready")

    async def signal_trainer(self) -> None:
        if "submitted" in self.services and self.ray:
            await self.ray.signal_drivers()
        elif "train" in self.services:
            await self._trainer.ask_to_stop()

    async def quiet_for(self) -> float:
        return time.monotonic() - max(stream.last_new_line for stream in self._trainer.streams)

    async def stacks(self) -> str:
        found = [process for service in self.services.values() for process in descendants(service.supervisor.pid)]
        return await dump_stacks([*found, *(self.ray.workers() if self.ray else ())])

    async def on_disk(self, request: dict[str, Any]) -> Any:
        return await in_thread(serve, request)

    async def clear(self, gently: bool = False) -> dict[str, Any]:
        """End the attempt's processes, and tell what they said last."""
        services = dict(self.services)
        if gently and "train" in services:
            await services["train"].flush(LAST_WORDS)
        await asyncio.gather(self.kill_ray_workers(), *(service.stop() for service in services.values()))
        await asyncio.gather(*(service.flush(LAST_WORDS) for service in services.values()))
        self.services = {}
        self._trainer.close()
        if (trainer := services.get("train")) and trainer.killed and not (trainer.status or trainer.signalled):
            logger.warning("killed %d process(es) that the trainer left", len(trainer.killed))
        self._killed.update(pid for service in services.values() for pid in service.killed)
        streams = [stream.tail() for service in services.values() for stream in service.streams]
        streams += self.ray.fresh_logs() if self.ray else ()
        ray_died = self.ray and self.ray.started and not self.ray.alive
        return {
            "errors": [asdict(error_line) for lines in streams for error_line in causes.sight(lines)],
            "last_lines": {name: service.last_line() for name, service in services.items()},
            "reading": self._trainer.reading(),
            "ray_death": await self.watch_ray() if ray_died else None,
            "ray_intact": bool(self.ray and self.ray.intact()),
        }

    async def kill_ray_workers(self) -> None:
        if self.ray:
            self._killed |= await self.ray.kill_workers(self.settings.join_timeout)

    async def ask_ray(self, op: str, **args: object) -> str | None:
        assert self.ray
        return await _trouble(self.ray.ask(op, **args))

    async def stop_ray(self, keep_logs: bool = False, preload: bool = False) -> None:
        if (ray := self.ray) and (ray.started or not ray.alive or not preload):
            await ray.stop(keep_logs=keep_logs)
            self.ray = None
        if preload:
            self.preload()

    def _environment(self) -> dict[str, str]:
        return self.environ | self._variables.common | self._variables.recipe

    def _command_environment(self, name: str, command: dict[str, Any]) -> dict[str, str]:
        env = command["defaults"] | self._environment() | self._attempt_variables
        if name in ("train", "preprocess") and self.job.uses_ray:
            env |= job_variables(self._attempt_variables, env)
        return {key: value for key, value in (env | command["env"]).items() if key not in command["unset"]}

    async def _follow_submitted(self, env: Mapping[str, str], since: float) -> int:
        if not (self.ray and self.ray.logs and self.settings.dashboard and self.cluster.this is self.cluster.master):
            return 0
        dashboard = "http://" + endpoint(
            flags.dashboard_host(self.cluster, guarded=self._guarded), self.settings.dashboard_port
        )
        try:
            if not submitted.needs_following(await in_thread(submitted.submitted_since, dashboard, env, since)):
                return 0
        except (OSError, ValueError) as error:
            logger.warning("Ray does not tell whether a job was submitted to it and has finished: %s", error)
            return int(await in_thread(any, self.ray.logs.glob("job-driver-*")))
        logger.info("train_cmd has exited; following the job that it submitted to Ray")
        argv = [*own_program(submitted.__name__), dashboard, str(since), str(self.ray.logs)]
        self._trainer.services.append(follower := Service(self.processes, argv, env))
        self.services["submitted"] = follower
        status = await follower.wait()
        await follower.flush(LAST_WORDS)
        return status

    async def _wait_for_devices(self, *, has_run: bool) -> None:
        """A node that has had its chips waits to have them all back, and rid of the last attempt's processes."""
        had = self.devices.count
        deadline = time.monotonic() + self.settings.join_timeout * 0.9
        told = ""
        while True:
            try:
                devices = await in_thread(detect, self.environ)
                lingering = sorted(self._killed.intersection(devices.pids))
                trouble = f"our processes {lingering} still hold chips" if lingering else ""
                if devices.count < had:
                    trouble = f"only {devices.count} of {had} devices are present"
            except LaunchError as error:
                if not (had or has_run):  # at a job's start its user is still there to see it
                    raise
                trouble = str(error)
            if not trouble:
                self.devices, self._killed = devices, set()
                return
            if time.monotonic() > deadline:
                raise LaunchError(f"{trouble} at join_timeout")
            if trouble != told:
                logger.warning("waiting: %s", told := trouble)
            await asyncio.sleep(0.5)

    async def _set_up(self) -> None:
        if not self.settings.setup_cmd:
            return
        # Not leased: it runs once, and what it leaves running belongs to no attempt.
        argv = ["bash", "-c", self.settings.setup_cmd]
        self._setup = self._setup or Service(self.processes, argv, self._environment(), leased=False)
        if status := await self._setup.wait():
            await self._setup.flush(0.5)
            raise LaunchError(f"setup_cmd {describe_exit(status)}: {self._setup.last_line() or 'no output'}")

    def _look_around(self) -> dict[str, Any]:
        serves = "infer" in self.cluster.this.roles
        shm = shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else 0
        return {
            "links": read_links(self.devices, self.environ) if serves and self.job.needs_links else [],
            "missing": [str(path) for path in self.job.infer_paths if serves and not path.exists()],
            "small_shm": shm if shm < SMALL_SHM else None,
        }


async def _trouble(request: Any) -> str | None:
    try:
        await request
    except RayFailed as error:
        return str(error)
    return None


def _answers(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
            return bool(response.status == 200)
    except (OSError, http.client.HTTPException):
        return False


def _accepts(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False
