"""The process that starts this node's Ray and, on the master, empties it between attempts.

It imports Ray while the cluster is still forming, then answers one JSON request a line on the socket that is its stdin.
Ray's command line takes twice the memory of Ray itself, so a child does the starting and then exits.
"""

import functools
import json
import os
import platform
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from launcher.runtime.tree import become_subreaper

HEAD_ONLY = ("port", "include_dashboard", "system_config", "redis_shard_ports")
VITAL = ("gcs_server", "raylet")
GCS_TIMEOUT = 5.0


class Misused(Exception):
    pass


def versions() -> dict[str, str]:
    return {"Ray": ray.__version__, "Python": platform.python_version()}


class Starter:
    versions = staticmethod(versions)

    def __init__(self) -> None:
        from ray.scripts.scripts import start

        self.command = start
        self.node: Any = None
        self.start_api_server: Callable[[], None] | None = None
        self.done = False

    def start(self, flags: list[str], env: dict[str, str], resources: dict[str, int]) -> dict[str, object]:
        """`ray start`, less the Client server, and for now the dashboard, which would keep every other node waiting."""
        import click
        from ray._private import services
        from ray._private.node import Node

        os.environ.clear()
        os.environ.update(env)
        try:
            context = self.command.make_context("ray start", flags)
            options = context.params
            options["resources"] = json.dumps(resources | json.loads(options["resources"] or "{}"))
        except click.UsageError as error:
            raise Misused(error.format_message()) from None
        except (ValueError, TypeError):
            raise Misused("--resources must be a JSON object, in single quotes") from None
        options["block"] = False
        if not options["head"]:
            options.update(dict.fromkeys(HEAD_ONLY))
        start_api_server, start_ray_processes = Node.start_api_server, Node.start_ray_processes

        def defer(node: Any, *args: object, **keywords: object) -> None:
            if options["include_dashboard"]:
                self.start_api_server = functools.partial(start_api_server, node, *args, **keywords)

        def remember(node: Any) -> None:
            self.node = node
            start_ray_processes(node)

        def start_process(command: list[str], kind: str, *args: object, **keywords: object) -> Any:
            if kind == "raylet":
                # Not told this port, a raylet waits for its dashboard agent to start, and aborts after 15 s.
                name = "dashboard_agent_listen_port"
                command = [*command, f"--undefok={name}", f"--{name}={options[name]}"]
            return start_ray_process(command, kind, *args, **keywords)

        Node.start_api_server, Node.start_ray_processes = defer, remember
        start_ray_process, services.start_ray_process = services.start_ray_process, start_process
        if options["ray_client_server_port"] is None:
            Node.start_ray_client_server = lambda node: None
        with context:
            self.command.invoke(context)
        self.done = not options["head"]
        return {"daemons": self.daemons(), "logs": self.node.get_logs_dir_path()}

    def dashboard(self) -> dict[str, int]:
        """The dashboard asks cloud metadata addresses where it runs, unless its HOME holds a cluster's config."""
        home = Path(self.node.get_session_dir_path(), "dashboard-home")
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = str(home)  # the raylet, which hands its own to the actors, is already running
        os.environ["TMPDIR"] = os.environ["RAY_TMPDIR"]  # short enough for the sockets of its modules
        if self.start_api_server:
            self.start_api_server()
        self.done = True
        return self.daemons()

    def daemons(self) -> dict[str, int]:
        return {name: infos[0].process.pid for name, infos in self.node.all_processes.items()}


@dataclass
class Janitor:
    gcs_address: str
    cluster_id: str
    versions = staticmethod(versions)
    done = False

    def purge(self) -> None:
        """Remove every actor and placement group, detached ones too, so that Ray brings none back."""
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


def _serve(channel: socket.socket, server: Starter | Janitor) -> None:
    """The agent sends no request until the last is answered, so neither server reads the other's."""
    for line in channel.makefile("rb"):
        request = json.loads(line)
        try:
            reply = {"result": getattr(server, request.pop("op"))(**request)}
        except Misused as error:
            reply = {"usage": str(error)}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        channel.sendall(json.dumps(reply).encode() + b"\n")
        if server.done:
            return


def _exit_with_any(daemons: dict[str, int]) -> None:
    vital = {pid: name for name, pid in daemons.items() if name in VITAL}
    while (ended := os.wait())[0] not in vital:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    print(vital[ended[0]], f"was killed by signal {-code}" if code < 0 else f"exited with status {code}", flush=True)
    os._exit(1)


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    become_subreaper()  # the starter's daemons fall to us
    handed, hand = os.pipe()
    if not os.fork():
        try:
            _serve(channel, starter := Starter())
            if node := starter.node:
                os.write(hand, json.dumps([node.gcs_address, node.cluster_id.hex(), starter.daemons()]).encode())
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.close(hand)
    if not (handover := os.read(handed, 4096)):
        os._exit(1)
    gcs_address, cluster_id, daemons = json.loads(handover)
    threading.Thread(target=_exit_with_any, args=[daemons], daemon=True).start()
    _serve(channel, Janitor(gcs_address, cluster_id))
