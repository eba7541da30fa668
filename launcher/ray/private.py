"""What we do with Ray's private names. Each may be gone from a later Ray, and a launch works without them."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from launcher.errors import ConfigError
from launcher.injected import ray_worker
from launcher.protocol.ray import Start
from launcher.ray.plain import make_dashboard_home

HEAD_ONLY = ("port", "include_dashboard", "system_config", "redis_shard_ports")
GCS_TIMEOUT = 5.0
NAMES = {
    "ray.scripts.scripts": ["start.make_context"],
    "ray._private.services": ["start_ray_process"],
    "ray._private.node": ["Node.start_api_server", "Node.start_ray_processes", "Node.start_ray_client_server"],
}
OPTIONS = {*HEAD_ONLY, "head", "block", "ray_client_server_port", "dashboard_agent_listen_port"}
# Ray's command line does without these, which take three times as long to import as Ray itself.
OTHER_COMMANDS = ("ray.serve.scripts", "ray.dashboard.modules.job.cli", "ray.util.state.state_cli")
AGENT_COMMAND = "--dashboard_agent_command="
LATER = [sys.executable, "-ISc", "import os, sys, time; time.sleep(10); os.execvp(sys.argv[1], sys.argv[1:])"]
WORKER_COMMAND = "--python_worker_command="


def is_as_we_know_it() -> bool:
    sys.modules.update(dict.fromkeys(OTHER_COMMANDS))  # type: ignore[arg-type]
    try:
        for module, names in NAMES.items():
            for name in names:
                functools.reduce(getattr, name.split("."), import_module(module))
        return {option.name for option in import_module("ray.scripts.scripts").start.params} >= OPTIONS
    except (ImportError, AttributeError):
        return False


class QuickStart:
    """`ray start` in this process, less the Client server, and with the dashboard put off, so that no node waits."""

    def __init__(self) -> None:
        self.job_variables: dict[str, str] = {}
        self._node: Any = None
        self._start_api_server: Callable[[], None] | None = None

    @property
    def gcs(self) -> tuple[str, str] | None:
        try:
            return self._node.gcs_address, self._node.cluster_id.hex()
        except AttributeError:
            return None

    def start(self, request: Start) -> None:
        import click
        from ray._private import services
        from ray._private.node import Node
        from ray.scripts.scripts import start

        try:
            context = start.make_context("ray start", [*request.flags])
        except click.UsageError as error:
            raise ConfigError(f"ray_args: {error.format_message()}") from None
        options = context.params
        options["block"] = False
        if not options["head"]:
            options.update(dict.fromkeys(HEAD_ONLY))
        start_api_server, start_ray_processes = Node.start_api_server, Node.start_ray_processes

        def defer(node: Any, *args: object, **keywords: object) -> None:
            if options["include_dashboard"]:
                self._start_api_server = functools.partial(start_api_server, node, *args, **keywords)

        def remember(node: Any) -> None:
            self._node = node
            start_ray_processes(node)

        def start_process(command: list[str], kind: str, *args: object, **keywords: object) -> Any:
            if kind == "raylet":
                command = _raylet_command(command, options["dashboard_agent_listen_port"], is_head=options["head"])
            elif kind == "monitor":  # only `ray status` needs it
                command = [*LATER, *command]
            started = start_ray_process(command, kind, *args, **keywords)
            if kind == "dashboard":
                _wait_until_listening(started.process, options["dashboard_host"], options["dashboard_port"])
            return started

        Node.start_api_server, Node.start_ray_processes = defer, remember
        start_ray_process, services.start_ray_process = services.start_ray_process, start_process
        if options["ray_client_server_port"] is None:
            Node.start_ray_client_server = lambda node: None
        with context:
            start.invoke(context)

    def start_dashboard(self) -> None:
        # The raylet, which hands its own HOME to the actors, is already running.
        os.environ["HOME"] = str(make_dashboard_home())
        os.environ["TMPDIR"] = os.environ["RAY_TMPDIR"]  # short enough for the sockets of its modules
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        if self._start_api_server:
            self._start_api_server()


def _wait_until_listening(process: "subprocess.Popen[bytes]", host: str, port: int) -> None:
    """Ray itself waits only 20 or 60 s, and its imports can take longer from a network disk."""
    while port and process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
            return
        time.sleep(0.02)


def _raylet_command(command: list[str], agent_port: int, *, is_head: bool) -> list[str]:
    # Not told this port, a raylet waits for its dashboard agent to start, and aborts after 15 s.
    command = [*command, "--undefok=dashboard_agent_listen_port", f"--dashboard_agent_listen_port={agent_port}"]
    if not is_head:  # there the dashboard's agent only gathers metrics, which need not hold up the trainer's start
        later = subprocess.list2cmdline(LATER)
        command = [word.replace(AGENT_COMMAND, f"{AGENT_COMMAND}{later} ") for word in command]
    entry = subprocess.list2cmdline([str(ray_worker.__file__)])
    for place, word in enumerate(command):
        python, _, rest = word.partition(" ")
        if python.startswith(WORKER_COMMAND) and rest.partition(" ")[0].endswith("/setup_worker.py"):
            command[place] = f"{python} {entry} {rest}"
            return command
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # or its workers would have it blocked for good
    return command


@dataclass
class Cleaner:
    gcs_address: str
    cluster_id: str

    def purge(self) -> None:
        from ray.core.generated import gcs_service_pb2 as requests

        def emptied() -> bool:
            actors, groups = self._live_actors(), self._live_groups()
            for actor in actors:
                kill = requests.KillActorViaGcsRequest(actor_id=actor, force_kill=True, no_restart=True)
                self._gcs("ActorInfo", "KillActorViaGcs", kill)
            for group in groups:
                remove = requests.RemovePlacementGroupRequest(placement_group_id=group)
                self._gcs("PlacementGroupInfo", "RemovePlacementGroup", remove)
            return not actors and not groups

        _until(emptied, "actors or placement groups remain")

    def confirm(self, nodes: int) -> None:
        """That all nodes are alive and idle."""
        from ray.core.generated import gcs_service_pb2 as requests

        def idle() -> bool:
            total = self._gcs("NodeResourceInfo", "GetAllTotalResources", requests.GetAllTotalResourcesRequest())
            free = self._gcs("NodeResourceInfo", "GetAllAvailableResources", requests.GetAllAvailableResourcesRequest())
            available = {node.node_id: dict(node.resources_available) for node in free.resources_list}
            return len(total.resources_list) >= nodes and all(
                available.get(node.node_id, {}).get(name, 0) >= amount
                for node in total.resources_list
                for name, amount in node.resources_total.items()
                if name != "object_store_memory"
            )

        _until(lambda: idle() and not self._live_actors() and not self._live_groups(), "resources are still held")

    def _live_actors(self) -> list[bytes]:
        from ray.core.generated import gcs_pb2, gcs_service_pb2

        request = gcs_service_pb2.GetAllActorInfoRequest
        return [
            actor.actor_id
            for name, state in gcs_pb2.ActorTableData.ActorState.items()
            if name != "DEAD"
            for actor in self._gcs("ActorInfo", "GetAllActorInfo", request(filters={"state": state})).actor_table_data
        ]

    def _live_groups(self) -> list[bytes]:
        from ray.core.generated import gcs_service_pb2

        reply = self._gcs("PlacementGroupInfo", "GetAllPlacementGroup", gcs_service_pb2.GetAllPlacementGroupRequest())
        return [group.placement_group_id for group in reply.placement_group_table_data if group.state != group.REMOVED]

    @functools.cached_property
    def _channel(self) -> Any:
        from ray._private.gcs_utils import create_gcs_channel

        return create_gcs_channel(self.gcs_address)

    def _gcs(self, service: str, method: str, request: object) -> Any:
        """Straight to the head, since joining as a driver takes longer than the rest of a restart."""
        from ray.core.generated import gcs_service_pb2_grpc

        stub = getattr(gcs_service_pb2_grpc, f"{service}GcsServiceStub")(self._channel)
        reply = getattr(stub, method)(request, timeout=GCS_TIMEOUT, metadata=[("ray_cluster_id", self.cluster_id)])
        if reply.status.code and method.startswith("Get"):
            raise RuntimeError(reply.status.message)
        return reply


def _until(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + GCS_TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(complaint)
        time.sleep(0.01)
