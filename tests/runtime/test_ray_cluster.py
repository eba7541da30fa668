"""Real Ray on test hosts."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.bed import wait_until
from tests.bed.hosts import HOME, RAY_HAS_TOKENS
from tests.bed.jobs import Job

TWO_CHIPS = """
+-----------+--------------+-----------------+
| NPU  Name | Health       | Power(W)        |
| Chip      | Bus-Id       | AICore(%)       |
+===========+==============+=================+
| 0   910B3 | OK           | 90.0            |
| 0         | 0000:C1:00.0 | 0               |
+===========+==============+=================+
| 1   910B3 | {health}     | 90.0            |
| 0         | 0000:C2:00.0 | 0               |
+===========+==============+=================+
"""
JOIN_WITH_WRONG_TOKEN = """
import grpc, sys
from ray._private.gcs_utils import create_gcs_channel
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
head = services.NodeInfoGcsServiceStub(create_gcs_channel(sys.argv[1]))
try:
    head.GetClusterId(messages.GetClusterIdRequest(), timeout=20)
except grpc.RpcError as error:
    print(error.code())
"""


def surveying_job(bed, hosts=3, **settings):
    job = Job(bed, hosts, **{"train_cmd": "python survey.py"} | settings)
    job.add_trainer("survey.py")
    return job


def survey(job):
    path = job.root / "survey.json"
    wait_until(lambda: path.exists() or not all(run.running for run in job.runs.values()), 120, job.outputs)
    assert path.exists(), job.outputs()
    return json.loads(path.read_text())


def listening(host):
    return {line.split()[3] for line in host.run("ss", "-ltnH").splitlines()}


def check_the_token_guards_ray(job):
    token = job.root / "runs/token"
    assert token.stat().st_mode & 0o777 == 0o600
    master, wrong = job.hosts[1].ip, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "not-the-token"}
    assert "UNAUTHENTICATED" in job.hosts[0].run("python", "-c", JOIN_WITH_WRONG_TOKEN, f"{master}:6344", env=wrong)
    ask = f"import urllib.request; urllib.request.urlopen('http://{master}:8260/api/v0/nodes')"
    job.hosts[0].start("python", "-c", ask).expect("HTTP Error 401")
    arguments = [word for host in job.hosts for process in host.processes() for word in process.cmdline()]
    assert token.read_text() not in " ".join(arguments)


def test_three_hosts_run_a_trainer_guarded_and_leave_nothing(bed):
    job = surveying_job(bed, master=1)
    job.write("hold", "")
    job.write("bin/npu-smi", f"#!/bin/sh\necho '{TWO_CHIPS.format(health='Alarm')}'").chmod(0o755)
    scratch = job.root / ("long-" * 20)
    users_home = job.root / "home"
    users_home.mkdir()
    env = {
        "PATH": f"{job.root}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin",
        "STATE_API": RAY_HAS_TOKENS or None,  # with no token, the dashboard stays on loopback
        "HOME": users_home,
        "RAY_TMPDIR": scratch,
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY"), "http://127.0.0.1:9"),
    }
    cramped = ("sh", "-c", 'ulimit -Sn 1024 && mount -o remount,size=64m /dev/shm && exec launch-cluster "$@"', "-")
    job.start(2, env=env | {"ASCEND_RT_VISIBLE_DEVICES": "1"}, command=cramped)
    job.start(1, env=env)
    job.start(0, env=env)
    seen = survey(job)

    assert sorted(seen) == [host.ip for host in job.hosts]
    for index, (host, cards) in enumerate(zip(job.hosts, (2, 2, 1), strict=True)):
        variables, node = seen[host.ip]["env"], seen[host.ip]["ray"]
        assert (variables["THIS_POD_IP"], variables["VC_TASK_INDEX"]) == (host.ip, str(index))
        assert (variables["HOME"], variables["LAUNCH_ATTEMPT"], variables["CARD_TYPE"]) == (str(users_home), "0", "0")
        assert (seen[host.ip]["nodes"], node["Resources"]["NPU"]) == (3 * RAY_HAS_TOKENS, cards)
        job.runs[1].expect(f"an actor speaks on {host.ip}")
        ports = {int(address.rpartition(":")[2]) for address in listening(host)}
        assert node["NodeManagerPort"] in ports
        assert 10001 not in ports
        assert max(ports - {44217, 44227}) < 32768  # those are the monitor's and the dashboard's, and fixed
    assert "node 0 (10.77.0.1): NPU 1 chip 0 is Alarm" in job.runs[2].output
    assert "/dev/shm is under 1 GiB on node 2" in job.runs[1].output
    assert job.find(2, "raylet/raylet")[0].rlimit(psutil.RLIMIT_NOFILE)[0] > 1024
    assert len(list(scratch.glob("*/**/session_2*"))) == 3

    (dashboard,) = job.find(1, "dashboard/dashboard.py")
    guarded = dashboard.environ()
    assert guarded["RAY_USAGE_STATS_ENABLED"] == "0"
    assert job.hosts[1].run("cat", f"{guarded['HOME']}/ray_bootstrap_config.yaml").strip() == "{}"

    if RAY_HAS_TOKENS:
        check_the_token_guards_ray(job)
    (job.root / "hold").unlink()
    job.expect(0)
    assert "the trainer's first line" in (job.root / "runs/logs/node-1.log").read_text()
    assert not list(scratch.iterdir())
    assert not [path for host in job.hosts for path in host.path("/tmp").glob("ray*")]


@pytest.mark.real
def test_names_that_resolve_late_form_a_cluster_and_all_get_the_trainers_status(bed):
    job = surveying_job(bed, hosts_conf=False, max_retries=0, dashboard="false")
    names = {f"job-worker-{index}.job": host.ip for index, host in enumerate(job.hosts)}
    for index, host in enumerate(job.hosts):
        host.set_names(dict(list(names.items())[1:]))
        job.start(index, "--", "7", env={"VC_WORKER_HOSTS": ",".join(names), "VC_TASK_INDEX": index})
    time.sleep(20)
    assert "waiting for the master, node 0 (job-worker-0.job): its name does not resolve" in job.runs[1].output
    assert "waiting for node 1 (job-worker-1.job), node 2" in job.runs[0].output
    for host in job.hosts:
        host.set_names(names)
    assert sorted(survey(job)) == list(names.values())
    job.expect(7)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, 137), (signal.SIGINT, 130)])
@pytest.mark.real
def test_ending_one_job_spares_another_on_the_same_host(bed, number, status):
    (host,) = bed.add(1)
    bystander = host.start("python", "-c", "import time; time.sleep(999)")
    ports = {"port": 7343, "ray_port": 7344, "dashboard_port": 7260, "dashboard": "false"}
    other = surveying_job(bed, [host], folder=bed.folder / "other", **ports)
    job = surveying_job(bed, [host], folder=bed.folder / "ours", dashboard="false")
    other.write("hold", "")
    other.start(0)
    survey(other)
    before = {process for process in host.processes() if "ray::IDLE" not in process.name()}
    job.write("hold", "")
    job.start(0)
    survey(job)
    job.runs[0].send(number)
    assert job.statuses() == [status]
    wait_until(lambda: set(host.processes()) == before, 10, lambda: str(set(host.processes()) ^ before))
    (other.root / "hold").unlink()
    assert other.statuses() == [0]
    assert bystander.running


def test_one_machine_listens_only_on_loopback(bed):
    job = surveying_job(bed, 1, hosts_conf=False)
    job.write("hold", "")
    job.hosts[0].configure("route add default dev eth0")
    job.start(0, "--set", "hosts=localhost", env={"STATE_API": 1, "RAY_AUTH_MODE": "disabled"})
    assert list(survey(job)) == ["127.0.0.1"]
    assert all("127.0.0.1" in address or "[::1]" in address for address in listening(job.hosts[0]))
    (job.root / "hold").unlink()
    job.expect(0)


def test_a_restart_keeps_ray_and_nothing_that_was_in_it(bed):
    job = Job(bed, 2, train_cmd="python squatter.py", checkpoint_dir="saves", max_retries=1, dashboard="false")
    job.add_trainer("squatter.py")
    job.start_all()
    job.expect(0)
    first, second = (json.loads((job.root / f"found-{attempt}.json").read_text()) for attempt in range(2))
    assert (first["LAUNCH_ATTEMPT"], first["RESUME_PATH"]) == ("0", "")
    assert second == first | {"LAUNCH_ATTEMPT": "1", "RESUME_PATH": str(job.root / "saves/global_step_4")}
    assert (second["actors"], second["groups"], second["TRAINERS_OWN"]) == ([], [], "kept")


@pytest.mark.parametrize(
    "removal",
    [
        pytest.param("import ray._private.node as node; del node.Node.start_api_server", marks=pytest.mark.real),
        "sys.modules['ray.core.generated.gcs_service_pb2_grpc'] = None",
    ],
)
def test_a_job_runs_and_restarts_without_rays_private_names(bed, removal):
    job = surveying_job(bed, 2, train_cmd='python survey.py && [ "$LAUNCH_ATTEMPT" = 1 ]', max_retries=1)
    job.write("patch/sitecustomize.py", f"import sys\nif 'ray.starter' in str(sys.orig_argv):\n    {removal}")
    job.write("hold", "")
    home = job.write("home/.bashrc", "").parent
    job.start_all(env={"PYTHONPATH": job.root / "patch", "HOME": home})
    assert [node["env"]["HOME"] for node in survey(job).values()] == [str(home)] * 2
    (dashboard,) = job.find(0, "dashboard/dashboard.py")
    assert job.hosts[0].run("cat", f"{dashboard.environ()['HOME']}/ray_bootstrap_config.yaml").strip() == "{}"
    (job.root / "hold").unlink()
    job.expect(0)
    assert "Ray will be restarted" in job.runs[0].output and not (home / "ray_bootstrap_config.yaml").exists()


@pytest.mark.parametrize(
    ("patch", "nodes", "complaint", "status"),
    [
        ("import platform; platform.python_version = lambda: '3.9.1'", [1], "node 1 (10.77.0.2) has Python 3.9.1", 1),
        ("import ray; ray.__version__ = '2.51.0'", [1], "node 1 (10.77.0.2) has Ray 2.51.0", 1),
        ("import ray; ray.__version__ = '2.51.0'", [0, 1], "RAY_AUTH_MODE=disabled", 2),
    ],
)
def test_unfit_versions_are_named_and_not_retried(bed, patch, nodes, complaint, status):
    job = surveying_job(bed, 2, max_retries=5)
    job.write("patch/sitecustomize.py", f"import sys\nif 'ray.starter' in str(sys.orig_argv):\n    {patch}")
    for index in range(2):
        job.start(index, env={"PYTHONPATH": job.root / "patch" if index in nodes else None, "RAY_AUTH_MODE": None})
    job.expect(status)
    assert all(run.output.count(complaint) == 1 for run in job.runs.values()), job.outputs()


def test_a_dashboard_that_starts_slower_than_ray_expects_costs_no_attempt(bed):
    job = surveying_job(bed, 1, train_cmd="true", max_retries=0)
    job.write("patch/sitecustomize.py", "import sys, time\ntime.sleep(3 * ('dashboard.py' in str(sys.orig_argv)))")
    job.start(0, env={"PYTHONPATH": job.root / "patch", "RAY_DASHBOARD_STARTUP_TIMEOUT_S": 2})
    job.expect(0)


def test_bad_ray_args_are_a_configuration_error(bed):
    job = surveying_job(bed, 1, ray_args="--num-cpu=3")
    job.start(0)
    job.expect(2)
    assert "ray_args: No such option" in job.outputs()


@pytest.mark.skipif(not RAY_HAS_TOKENS, reason="a Ray this old has no IPv6")
def test_ray_args_add_resources_on_every_node_over_ipv6(bed):
    job = surveying_job(bed, 2, hosts_conf=False, ray_args="""--resources='{"disk": 3}' --include-dashboard=false""")
    job.write("hosts.conf", "\n".join(host.ip6 for host in job.hosts))
    job.start_all()
    found = {ip: node["ray"]["Resources"]["disk"] for ip, node in survey(job).items()}
    assert found == {host.ip6: 3 for host in job.hosts}
    job.expect(0)
    assert not Path(job.hosts[0].path(HOME), ".ray/auth_token").exists()
