"""How Ray is started for a fixed cluster."""

from launcher.cluster.model import Cluster, endpoint
from launcher.runtime import ports
from launcher.settings import Settings

DAEMON_FLAGS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
)
VLLM_RPC_PORTS = range(13397, 13429)

# Workers are made for each attempt's variables, so Ray could use none that it started ahead.
DEFAULTS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
FORCED = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_PROMPT_ENABLED": "0"}


def one_machine_variables(cluster: Cluster) -> dict[str, str]:
    """Ray swaps 127.0.0.1 for an outward address, unless it is told that there is no cluster."""
    alone = len(cluster.nodes) == 1 and cluster.master.address in ("localhost", "127.0.0.1")
    return {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if alone else {}


def dashboard_host(cluster: Cluster, *, guarded: bool) -> str:
    return cluster.master.address if guarded else "127.0.0.1"


def start_flags(settings: Settings, cluster: Cluster, temp_dir: str, *, guarded: bool) -> list[str]:
    """With its agents' ports given, a raylet also need not wait for them to start."""
    ours = (settings.port, settings.ray_port, settings.dashboard_port, settings.master_port, settings.proxy_port)
    avoid = {*ours, *range(settings.infer_port, settings.infer_port + 16), *VLLM_RPC_PORTS}
    daemons, workers = ports.choose_for_ray(len(DAEMON_FLAGS), avoid)
    flags = [f"--node-ip-address={cluster.this.address}"]
    flags += [f"--{name}={port}" for name, port in zip(DAEMON_FLAGS, daemons, strict=True)]
    if not any("worker-port" in flag for flag in settings.ray_args):
        flags.append(f"--worker-port-list={','.join(map(str, workers))}")
    if cluster.this is cluster.master:
        flags += ["--head", "--no-monitor", f"--port={settings.ray_port}", f"--temp-dir={temp_dir}"]
        flags += [f"--include-dashboard={settings.dashboard}", f"--dashboard-port={settings.dashboard_port}"]
        flags.append(f"--dashboard-host={dashboard_host(cluster, guarded=guarded)}")
    else:
        flags.append(f"--address={endpoint(cluster.master.address, settings.ray_port)}")
    return [*flags, *settings.ray_args]
