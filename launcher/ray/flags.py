"""How Ray is started for a fixed cluster."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise

from launcher.cluster.model import Cluster, endpoint
from launcher.errors import ConfigError
from launcher.health import ports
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
MINDSPEED_HCCL_PORTS = range(12345, 12345 + ports.HCCL_PORTS)  # MindSpeed-RL gives its workers these

# Workers are made for each attempt's variables, so Ray could use none that it started ahead.
DEFAULTS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
DEFAULTS["SPT_NOENV"] = "1"  # or a worker's title would overwrite its variables in /proc, where we read its rank
DEFAULTS["RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT"] = "3600"  # join_timeout limits a slow start
FORCED = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_PROMPT_ENABLED": "0"}


def one_machine_variables(cluster: Cluster) -> dict[str, str]:
    """Ray swaps 127.0.0.1 for an outward address, unless it is told that there is no cluster."""
    alone = len(cluster.nodes) == 1 and cluster.master.address in ("localhost", "127.0.0.1")
    return {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if alone else {}


def job_variables(attempt_variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """What makes an unmodified `ray.init()` send the attempt's variables to its workers."""
    config = json.loads(environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    config.setdefault("runtime_env", {}).setdefault("env_vars", {}).update(attempt_variables)
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}


def resources_flag(ray_args: Sequence[str], npus: int) -> str:
    """It comes last, so it has those of ray_args too."""
    words = [part for word in ray_args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = dict(pairwise(words)).get("--resources", "{}")
    try:
        return "--resources=" + json.dumps(({"NPU": npus} if npus else {}) | json.loads(given))
    except (ValueError, TypeError):
        raise ConfigError("ray_args: --resources must be a JSON object, in single quotes") from None


def dashboard_host(cluster: Cluster, *, auth_enabled: bool) -> str:
    return cluster.master.address if auth_enabled else "127.0.0.1"


def start_flags(
    settings: Settings, cluster: Cluster, environ: Mapping[str, str], temp_dir: str, npus: int, *, auth_enabled: bool
) -> list[str]:
    """With its agents' ports given, a raylet also need not wait for them to start."""
    ours = (settings.port, settings.ray_port, settings.dashboard_port, settings.master_port, settings.proxy_port)
    avoid = {*ours, settings.page_port, *range(settings.infer_port, settings.infer_port + 16), *VLLM_RPC_PORTS}
    avoid |= {*MINDSPEED_HCCL_PORTS, *ports.of_hccl(environ)}
    daemons, workers = ports.choose_for_ray(len(DAEMON_FLAGS), avoid)
    flags = [f"--node-ip-address={cluster.this.address}"]
    flags += [f"--{name}={port}" for name, port in zip(DAEMON_FLAGS, daemons, strict=True)]
    if not any("worker-port" in flag for flag in settings.ray_args):
        flags.append(f"--worker-port-list={','.join(map(str, workers))}")
    if cluster.this is cluster.master:
        flags += ["--head", f"--port={settings.ray_port}", f"--temp-dir={temp_dir}"]
        flags += [f"--include-dashboard={settings.dashboard}", f"--dashboard-port={settings.dashboard_port}"]
        flags.append(f"--dashboard-host={dashboard_host(cluster, auth_enabled=auth_enabled)}")
    else:
        flags.append(f"--address={endpoint(cluster.master.address, settings.ray_port)}")
    return [*flags, *settings.ray_args, resources_flag(settings.ray_args, npus)]
