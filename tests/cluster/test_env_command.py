import os
import shutil
import subprocess
import sys

import pytest

from tests.bed.jobs import Job

SCRIPTS_VARIABLES = [
    "VC_WORKER_HOSTS",
    "VC_TASK_HOSTS",
    "VC_TASK_INDEX",
    "THIS_POD_IP",
    "MASTER_TRAIN_INDEX",
    "MASTER_INFER_INDEX",
    "MASTER_TRAIN_HOST",
    "MASTER_ROLLOUT_HOST",
    "IS_SHARED_CONF",
    "CARD_TYPE",
    "A2_CARD",
    "A3_CARD",
    "UNKNOWN_CARD",
    "WORK_MODE",
    "TRAIN_CONF_NAME",
    "INFER_CONF_NAME",
    "MONITOR_CMD",
    "MAX_RETRIES",
    "CLEAN_OLD_CKPT",
]
SHOW = "".join(f'; echo "={name}=${name}"' for name in SCRIPTS_VARIABLES)
ORACLE = "source scripts/base/host_utils.sh; parse_base_conf; config_vc_hosts; check_env; prepare_cluster_info"
OURS = 'exports=$(launch-cluster env --conf base.conf) || exit; eval "$exports"'


def variables(host, **options):
    output = host.run("bash", "-c", f"{OURS}; env", **options)
    return dict(line.split("=", 1) for line in output.splitlines() if "=" in line)


@pytest.mark.parametrize("source", ["hosts.conf", "VC_TASK_HOSTS", "VC_WORKER_HOSTS"])
@pytest.mark.parametrize(
    ("count", "master", "mode", "capture"),
    [
        (1, 0, "hybrid", "a2-910b1-8card-idle"),
        (3, 2, "hybrid", "a3-16chip-idle"),
        (2, 1, "one_step_off", "a2-910b3-8card-busy"),
        (5, 3, "one_step_off", "gen1-910prob-8card-idle"),
    ],
)
def test_env_agrees_with_the_bash_script(bed, shared, source, count, master, mode, capture):
    conf = {"train_config_name": "absent", "infer_config_name": '"absent too"', "clean_old_ckpt": 1}
    job = Job(bed, count, work_mode=mode, monitor_cmd="start_rl_with_verl_vllm.sh", **conf)
    lines = [f"{host.ip}, {n}, {int(n == master)}, {int(n == 0 < master)}\r\n" for n, host in enumerate(job.hosts)]
    job.write("configs/hosts.conf", "# host,index,train_master\n" + "".join(lines))
    job.write("scripts/base/color.sh", "")
    shutil.copy(shared / "replaced/host_utils.sh.txt", job.root / "scripts/base/host_utils.sh")
    job.write("bin/npu-smi", f"#!/bin/sh\ncat '{shared}/data/npu-smi/{capture}.txt'").chmod(0o755)
    for index in {0, count - 1}:
        host = job.hosts[index]
        host.set_names({f"{peer.name}.job": peer.ip for peer in job.hosts})
        env = {"PATH": f"{job.root}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin:/sbin"}
        if source != "hosts.conf":
            listed = [peer.ip if source == "VC_TASK_HOSTS" else f"{peer.name}.job" for peer in job.hosts]
            env |= {source: ",".join(listed), "VC_TASK_INDEX": index, "MASTER_TRAIN_INDEX": master}
        theirs, ours = (
            [line for line in host.run("bash", "-c", script + SHOW, env=env).splitlines() if line.startswith("=")]
            for script in (ORACLE, OURS)
        )
        assert len(ours) == len(SCRIPTS_VARIABLES)
        assert ours == theirs


def test_env_describes_the_node_and_can_be_run_on_its_own_exports(bed):
    job = Job(bed, 3, master=1, train_cmd="true", max_retries=4)
    first, second, third = (host.ip for host in job.hosts)
    found = variables(job.hosts[0], env={"no_proxy": "example.org"})
    expected = {
        "VC_WORKER_HOSTS": f"{first},{second},{third}",
        "VC_TASK_HOSTS": first,
        "THIS_POD_IP": first,
        "MASTER_ADDR": second,
        "RAY_ADDRESS": f"{second}:6344",
        "NNODES": "3",
        "NODE_RANK": "1",
        "MAX_RETRIES": "4",
        "GLOO_SOCKET_IFNAME": "eth0",
        "HCCL_IF_IP": first,
        "no_proxy": f"example.org,localhost,127.0.0.1,{first},{second},{third}",
    }
    assert {name: found[name] for name in expected} == expected
    again = variables(job.hosts[0], env=found)
    assert {name: again[name] for name in SCRIPTS_VARIABLES} == {name: found[name] for name in SCRIPTS_VARIABLES}


def test_one_concrete_interface_is_exported_unless_the_user_chose(bed):
    job = Job(bed, 2, train_cmd="true")
    host = job.hosts[1]
    host.configure("link add eth01 type bridge", "addr add 10.78.0.1/24 dev eth01", "link set eth01 up")
    found = variables(host)
    assert (found["GLOO_SOCKET_IFNAME"], found["HCCL_SOCKET_IFNAME"]) == ("eth0", "=eth0")
    found = variables(host, env={"HCCL_SOCKET_IFNAME": "eth01"})
    assert (found["HCCL_SOCKET_IFNAME"], found.get("HCCL_IF_IP")) == ("eth01", None)
    narrowed = host.start("launch-cluster", "env", env={"DEFAULT_SOCKET_IFNAME": "eth01"})
    assert narrowed.wait() == 2
    assert "addresses on DEFAULT_SOCKET_IFNAME=eth01 are: 10.78.0.1" in narrowed.output


def test_a_name_that_maps_to_loopback_is_not_advertised(bed):
    job = Job(bed, 2, hosts_conf=False, train_cmd="true")
    job.hosts[1].set_names({"host0": job.hosts[0].ip, "host1": "127.0.1.1"})
    job.write("hosts.conf", "host0\nhost1")
    assert variables(job.hosts[1])["THIS_POD_IP"] == job.hosts[1].ip


def test_values_stay_text_under_eval(cli, tmp_path):
    name = "it's $(touch ran) `touch ran`"
    exports = cli("env", "--set", "hosts=localhost", "--set", f"infer_config_name={name}").stdout
    shown = subprocess.run(["bash", "-c", f'{exports}echo "$INFER_CONF_NAME"'], cwd=tmp_path, capture_output=True)
    assert shown.stdout.decode() == f"{name}\n"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["--help", "env", "plan"])
def test_quick_commands_import_nothing_heavy(cli, command):
    options = ["--set", "hosts=localhost", "--set", "train_cmd=true"]
    result = cli(command, *options, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "launcher.cli" in imported
    assert not imported & {"ray", "transformers", "numpy", "fabric", "asyncio"}
