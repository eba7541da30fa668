import json

import pytest

from launcher.devices import Chip
from tests.bed import wait_until
from tests.bed.hosts import RAY_HAS_TOKENS
from tests.devices.tables import table
from tests.remote.site import Site

HEALTHY = [Chip(number, 0, "910B3") for number in range(2)]
LISTEN = "import socket, time; s = socket.create_server(('', 6344)); print('listening', flush=True); time.sleep(99)"


@pytest.fixture
def site(bed):
    """Three named hosts with two NPUs each, and a shared disk for checkpoints."""
    site = Site(bed, 3)
    site.configure(ray="true", checkpoint_dir=bed.folder / "checkpoints")
    site.write("configs/hosts.conf", "".join(f"{host.name}\n" for host in site.hosts))
    site.names = {host.name: host.ip for host in site.hosts}
    site.desk.set_names(site.names)
    for host in site.hosts:
        host.set_names(site.names)
        site.profile(host, "PATH=/tmp/bin:$PATH; export PYTHONPATH=/tmp/site")
        site.write("/tmp/bin/npu-smi", "#!/bin/sh\ncat /tmp/chips\n", host).chmod(0o755)
        site.write("/tmp/chips", table(HEALTHY), host)
    return site


def findings(site, *args, status=1):
    found = json.loads(site.run("doctor", "--json", *args, status=status))["findings"]
    assert all(finding["fix"] for finding in found)
    return [(finding["level"], finding["check"], finding["nodes"], finding["problem"]) for finding in found]


def expect(found, *wanted):
    """Exactly these, each given as its level, check, nodes and some words of its problem."""
    for *fields, words in wanted:
        assert [one for one in found if list(one[:3]) == fields and words in one[3]], (fields, words, found)
    assert len(found) == len(wanted), found


def test_a_healthy_cluster_has_no_finding_idle_or_running(site):
    site.hosts[0].set_names(site.names | {"host1": "127.0.1.1"})  # as Debian has it
    assert site.run("doctor").splitlines() == [
        "run_dir is not shared.",
        "checkpoint_dir is shared by all.",
        "Checked 3 of 3 nodes: nothing found.",
    ]
    assert not site.left_running() and not list(site.bed.folder.glob(".launch*"))

    site.run("up", "--detach", "--set", "ray=false")
    site.await_log("training 0")
    trainer = wait_until(lambda: site.hosts[0].run("pgrep", "-nf", "^bash train.sh"))
    site.write("/tmp/chips", table([Chip(0, 0, "910B3", pids=(int(trainer),)), HEALTHY[1]]), site.hosts[0])
    assert findings(site, status=0) == []


def test_faults_of_a_node_are_found(site):
    site.bed.guarded = True
    master, second, third = site.hosts
    master.start("python", "-c", LISTEN).expect("listening")
    master.run("mount", "-o", "remount,size=64m", "/dev/shm")
    site.write("/tmp/chips", table([Chip(0, 0, "910B3", "Alarm"), Chip(1, 0, "910B3", pids=(1,))]), master)
    site.profile(second, "PATH=/tmp/bin:$PATH; export PYTHONPATH=/tmp/site; ulimit -n 1024")
    site.write("/tmp/site/ray-2.40.0.dist-info/METADATA", "Name: ray\nVersion: 2.40.0\n", second)
    site.write("/tmp/chips", table(HEALTHY[:1]), second)
    site.write("/tmp/site/sitecustomize.py", "import time; now = time.time; time.time = lambda: now() - 600", third)
    third.run("sh", "-c", 'mkdir -p "$0" && mount -t tmpfs -o size=8m tmpfs "$0"', f"{site.root}/runs")
    third.run("sh", "-c", 'mount -t tmpfs tmpfs "$0"', site.bed.folder)
    expect(
        findings(site),
        ("error", "ports", [0], "6344 (ray_port)"),
        ("warning", "shm", [0], "64 MiB"),
        ("error", "chips", [0], "NPU 0 chip 0 is Alarm"),
        ("error", "chips", [0], "other processes hold its chips: 1 (python"),
        ("warning", "open files", [1], "1024"),
        ("error", "versions", [1], "ray is 2.40.0"),
        ("error", "versions", [1], "2.40.0 has no authentication"),
        *([] if RAY_HAS_TOKENS else [("error", "versions", [0, 2], "no authentication")]),
        ("warning", "chips", [1], "1 A2 devices"),
        ("warning", "clocks", [2], "600 s behind"),
        ("error", "disk", [2], "8 MiB free"),
        ("warning", "sharing", [2], "checkpoint_dir"),
    )


def test_faults_between_nodes_are_found(site):
    master, second, third = site.hosts
    master.run("nft", "table inet f { chain i { type filter hook input priority 0; tcp dport 6343 reject; }; }")
    master.set_names({"host2": second.ip})
    second.set_names(site.names | {"host3": master.ip})
    third.set_names(site.names | {"host2": "127.0.0.1"})
    site.write("/tmp/bin/npu-smi", "#!/bin/sh\necho 'dcmi module initialize failed. ret is -8005'; exit 187\n", third)
    expect(
        findings(site),
        ("error", "network", [1, 2], "node 0 (host1) on port 6343"),
        ("error", "names", [0], "host3 does not resolve"),
        ("error", "names", [1], f"host3 resolves to {master.ip}"),
        ("error", "network", [1], "another machine answers"),
        ("error", "names", [2], "host2 resolves to the loopback"),
        ("error", "network", [2], "another machine answers"),
        ("error", "chips", [2], "-8005"),
    )


def test_an_unreachable_host_and_missing_paths_are_found(site):
    site.write("configs/infer/small.yaml", "infer_model_path: /tmp/model\n")
    separated = {"work_mode": "one_step_off", "master_train_index": 1, "infer_config_name": "small"}
    site.configure(checkpoint_dir="/tmp/checkpoints", **separated)
    site.write(f"{site.root}/runs", "a file", site.hosts[1])
    site.hosts[2].power_off()
    site.write("/tmp/home/.ssh/config", "ConnectTimeout 1\n")
    expect(
        findings(site),
        ("error", "ssh", [2], "no SSH connection"),
        ("error", "paths", [0], "/tmp/model"),
        ("error", "sharing", [0], "its servers cannot load"),
        ("error", "disk", [1], "cannot be written"),
    )


def test_room_for_the_next_checkpoint_is_checked(bed):
    (host,) = bed.add(1)
    (bed.folder / "base.conf").write_text("hosts=localhost\ntrain_cmd=true\ncheckpoint_dir=saved\n")
    (bed.folder / "saved/global_step_1").mkdir(parents=True)
    with (bed.folder / "saved/global_step_1/weights").open("wb") as file:
        file.truncate(1 << 43)
    run = host.start("launch-cluster", "doctor")
    assert run.wait() == 1 and "the newest checkpoint took 8192.0 GiB\n  fix: free some space" in run.output


def test_a_pod_checks_itself_with_no_ssh(bed):
    pod, peer, gone = bed.add(3)
    pod.configure(f"route add unreachable {gone.ip}")
    env = {"VC_WORKER_HOSTS": f"{pod.ip},{peer.ip},{gone.ip},nameless", "VC_TASK_INDEX": 0}
    run = pod.start("launch-cluster", "doctor", "--json", env=env)
    assert run.wait() == 1
    problems = [finding["problem"] for finding in json.loads(run.output)["findings"]]
    assert problems == [
        "the name nameless does not resolve",
        f"no connection to node 2 ({gone.ip}) on port 6343: no route to host",
    ]
