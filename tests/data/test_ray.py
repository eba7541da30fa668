"""Three hosts under one real Ray. Each test compares the cluster's files with those of a single process."""

import contextlib
import gzip
import re
import shutil

import psutil
import pytest

import launcher
from tests.bed import Bed, permitted, wait_until
from tests.bed.runs import command_line
from tests.data.samples import contents, documents, write_jsonl

pytestmark = [pytest.mark.xdist_group("data-ray"), pytest.mark.skipif(not permitted(), reason="needs namespaces")]
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token"}


class Cluster:
    def __init__(self, bed, tokenizer):
        self.bed, self.folder, self.address = bed, bed.folder, f"{bed[0].ip}:6379"
        self.tokenizer = tokenizer
        self.source = write_jsonl(self.folder / "in.jsonl", documents(40_000))
        launcher.preprocess(
            "text", self.source, self.folder / "alone/data", tokenizer=tokenizer, workers=1, address="local"
        )
        self.expected = self.data("alone")

    def join(self, host, *flags):
        cpus = 2 if host is self.bed[1] else 1
        flags += (f"--node-ip-address={host.ip}", f"--num-cpus={cpus}", "--object-store-memory=80000000")
        return host.start("ray", "start", *flags, env=TOKEN)

    def start(self, name, *options, source=None, engine="reference", within=()):
        command = ["preprocess", "text", source or self.source, "--output", f"{name}/data", "--engine", engine]
        command += ["--tokenizer", self.tokenizer, *options]
        return self.bed[0].start(*within, "launch-cluster", *command, env=TOKEN | {"RAY_ADDRESS": self.address})

    def wait_for_parts(self, name, run):
        parts = lambda: len(list(self.folder.glob(f"{name}/.data.work/*.parts/[0-9]*")))  # noqa: E731
        wait_until(lambda: parts() >= 3 or not run.running, explain=lambda: run.output)

    def data(self, name):
        return {file: data for file, data in contents(self.folder / name).items() if "manifest" not in file}

    def finish(self, name, run):
        """How many shards each host did."""
        assert run.wait() == 0, run.output
        assert self.data(name) == self.expected
        return {host: int(n) for host, n in re.findall(r"(host\d) \([\d.]+\) (\d+)", run.output)}


def workers(host):
    """Its actor, and then the processes that it forked."""
    return [process for process in host.processes() if command_line(process).startswith("ray::NodeWorkers")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bpe):
    folder = tmp_path_factory.mktemp("cluster")
    with Bed(folder, hosts=3) as bed:
        cluster = Cluster(bed, shutil.copytree(bpe, folder / "tokenizer"))
        assert cluster.join(bed[0], "--head", "--include-dashboard=false").wait() == 0
        cluster.on_one_node = cluster.finish("one", cluster.start("one", engine="fast"))
        for run in [cluster.join(host, f"--address={cluster.address}") for host in bed.hosts[1:]]:
            assert run.wait() == 0, run.output
        yield cluster


def test_one_node_and_three_give_the_bytes_of_one_process(cluster):
    shards = cluster.finish("three", cluster.start("three"))
    assert list(cluster.on_one_node) == ["host0"]
    assert list(shards) == ["host0", "host1", "host2"]
    assert sum(shards.values()) == cluster.on_one_node["host0"]


@pytest.mark.parametrize(("name", "victim"), [("actor", 0), pytest.param("worker", 1, marks=pytest.mark.real)])
def test_a_killed_worker_costs_only_its_nodes_shards(cluster, name, victim):
    run = cluster.start(name)
    cluster.wait_for_parts(name, run)
    workers(cluster.bed[1])[victim].kill()
    assert run.running
    assert sum(cluster.finish(name, run).values()) == cluster.on_one_node["host0"]


@pytest.mark.real
def test_one_compressed_file_goes_to_several_nodes_and_outlives_a_worker(cluster):
    # Level 0, or this text would shrink to less than is worth sharing.
    (cluster.folder / "in.jsonl.gz").write_bytes(gzip.compress(cluster.source.read_bytes(), 0))
    run = cluster.start("packed", source="in.jsonl.gz")
    cluster.wait_for_parts("packed", run)
    workers(cluster.bed[1])[1].kill()
    assert len(cluster.finish("packed", run)) > 1


@pytest.mark.real
def test_a_busy_cluster_lends_the_cpus_that_it_has(cluster):
    hold = "import ray, time; ray.init(); ray.get(ray.util.placement_group([{'CPU': 1}] * 3).ready()); print('held')"
    holder = cluster.bed[0].start("python", "-uc", f"{hold}; time.sleep(99)", env=TOKEN | {"RAY_ADDRESS": "auto"})
    holder.expect("held")
    assert len(cluster.finish("busy", cluster.start("busy", engine="fast"))) == 1
    holder.send()


def test_a_killed_driver_takes_its_workers_along_and_is_resumed(cluster):
    run = cluster.start("driver")
    cluster.wait_for_parts("driver", run)
    run.send()
    wait_until(lambda: not any(map(workers, cluster.bed.hosts)))
    assert not contents(cluster.folder / "driver")
    run = cluster.start("driver")
    redone = sum(cluster.finish("driver", run).values())
    kept = int(re.search(r"resuming: (\d+)", run.output)[1])
    assert kept >= 3
    assert kept + redone == cluster.on_one_node["host0"]


def test_nodes_that_see_other_files_are_left_out_and_named(cluster):
    for host in cluster.bed.hosts[:2]:
        shutil.copy2(cluster.source, host.path("/tmp/in.jsonl"))
    cluster.bed[2].path("/tmp/in.jsonl").write_text('{"text": "another file"}\n')
    run = cluster.start("unseen", "--work-dir", "/tmp/scratch", source="/tmp/in.jsonl", engine="fast")
    assert list(cluster.finish("unseen", run)) == ["host0"]
    assert re.search(r"left out host1 .*cannot write to the same /tmp/scratch", run.output)
    assert re.search(r"left out host2 .*does not see the same /tmp/in.jsonl", run.output)


def test_the_driver_does_the_work_when_no_node_sees_its_files(cluster):
    """It runs in a mount namespace of its own, as in a container beside the cluster."""
    script = 'mount -t tmpfs none /mnt && cp "$0" /mnt/in.jsonl && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", script, cluster.source]
    run = cluster.start("apart", source="/mnt/in.jsonl", engine="fast", within=private)
    assert cluster.finish("apart", run) == {}
    assert "no node of the cluster can take part" in run.output


def test_a_bad_record_on_a_worker_is_named_without_a_traceback(cluster):
    (cluster.folder / "bad.jsonl").write_bytes(cluster.source.read_bytes() + b"{\n")
    run = cluster.start("bad", source="bad.jsonl", engine="fast")
    assert run.wait() == 2
    assert "bad.jsonl:40001: bad JSON" in run.output
    assert "Traceback" not in run.output


def test_a_head_that_is_not_there_is_named_at_once(cluster):
    run = cluster.start("nowhere", "--address", "127.0.0.1:1")
    assert run.wait(20) == 1
    assert "cannot reach Ray at 127.0.0.1:1" in run.output


def test_a_lost_nodes_shards_go_to_the_others(cluster):
    """Last, since the node stays dead."""
    run = cluster.start("node")
    cluster.wait_for_parts("node", run)
    for process in cluster.bed[2].processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.finish("node", run)
    assert "left out host2" in run.output
