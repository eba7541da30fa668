import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cluster import find_cluster
from launcher.cluster.sources import slurm, volcano
from launcher.errors import ConfigError
from launcher.settings import Settings
from tests.platforms import pods


@pytest.fixture
def find(tmp_path):
    def hosts_and_index(variables):
        environ = {name: str(value) for name, value in variables.items()}
        cluster = find_cluster(Settings(tmp_path, hosts="from-conf-0,from-conf-1"), environ)
        return [node.host for node in cluster.nodes], cluster.this_index

    return hosts_and_index


@pytest.mark.parametrize("platform", pods.HOSTS)
def test_each_pod_finds_its_place(find, platform):
    assert [find(platform(n)) for n in range(3)] == [(pods.HOSTS[platform], n) for n in range(3)]


@pytest.mark.parametrize("platform", pods.HOSTS)
def test_a_job_forms_and_each_node_learns_all_addresses(bed, platform):
    hosts = bed.add(3)
    line = 'echo "rank $NODE_RANK of $NNODES, master $MASTER_ADDR, all $VC_WORKER_HOSTS"'
    (bed.folder / "base.conf").write_text(f"ray=false\nrun_on=all\njoin_timeout=30s\ntrain_cmd={line}\n")
    for host in hosts:
        host.set_names({name: peer.ip for name, peer in zip(pods.HOSTS[platform], hosts, strict=True) if name})
        if platform is pods.ascend_job:
            # Its master is a Service, which passes on only the ports that the container declares.
            rule = f"ip daddr 10.77.200.1 tcp dport 6343 dnat to {hosts[0].ip}"
            host.run("nft", f"table ip service {{ chain o {{ type nat hook output priority -100; {rule}; }}; }}")
    runs = [
        host.start("launch-cluster", "--conf", "base.conf", env=platform(n) | {"RAY_AUTH_TOKEN": "shared"})
        for n, host in enumerate(hosts)
    ]
    for n, run in enumerate(runs):
        assert run.wait() == 0, run.output
        assert f"rank {n} of 3, master {hosts[0].ip}, all {','.join(host.ip for host in hosts)}\n" in run.output


def test_volcanos_files_serve_where_it_sets_no_variables(tmp_path):
    (tmp_path / "a_worker.host").write_text("rl-a-worker-0.rl\nrl-a-worker-1.rl")
    (tmp_path / "master.host").write_text("rl-master-0.rl")
    (tmp_path / "VC_MASTER_HOSTS").write_text("rl-master-0.rl")
    listing = volcano.find({"VC_TASK_INDEX": "0", "POD_NAME": "rl-a-worker-0", "HOSTNAME": "metal"}, tmp_path)
    assert (listing.hosts, listing.this_index) == (["rl-master-0.rl", "rl-a-worker-0.rl", "rl-a-worker-1.rl"], 1)


def test_a_task_named_task_is_joined_to_the_others(find):
    variables = {"VC_TASK_HOSTS": "j-task-0.j", "VC_INFER_HOSTS": "j-infer-0.j", "HOSTNAME": "j-task-0"}
    assert find(variables | {"VC_TASK_INDEX": 0}) == (["j-infer-0.j", "j-task-0.j"], 1)


def test_on_the_hosts_network_a_pod_is_never_taken_for_another(find):
    nameless = {"HOSTNAME": "metal", "KUBERNETES_SERVICE_HOST": "192.0.2.1"}
    assert find(pods.volcano_master_and_workers(2) | nameless)[1] == 2
    with pytest.raises(ConfigError, match="POD_NAME"):
        find(pods.volcano_master_and_workers(1) | nameless)


def test_modelarts_may_give_its_own_index_and_a_list(find):
    listed = {"VC_WORKER_HOSTS": "a.job,b.job,c.job", "VC_TASK_INDEX": "", "MA_TASK_INDEX": 2}
    assert find(pods.modelarts(0) | listed) == (["a.job", "b.job", "c.job"], 2)


def test_a_slurm_list_keeps_its_order_and_its_zeros():
    assert slurm.expand("z[9-10,007],r[1-2]n[08-09]-ib,a") == [
        *("z9", "z10", "z007"),
        *("r1n08-ib", "r1n09-ib", "r2n08-ib", "r2n09-ib"),
        "a",
    ]


@given(st.text("a019[],-"))
def test_any_slurm_list_is_expanded_or_refused(text):
    with contextlib.suppress(ValueError):
        assert not set("[],") & set("".join(slurm.expand(text)))


def test_a_batch_script_is_told_to_use_srun(find, caplog, monkeypatch):
    monkeypatch.setattr("launcher.log.logger.propagate", True)
    assert find({"SLURM_JOB_NODELIST": "b[1-2],a", "SLURM_NODEID": 0}) == (["b1", "b2", "a"], 0)
    assert "srun --ntasks-per-node=1" in caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {"MASTER_ADDR": "a", "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8, "RANK": 9, "TORCHELASTIC_RUN_ID": "none"},
        {"MASTER_ADDR": "a", "MASTER_PORT": 29500},
        {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "alone"},
    ],
)
def test_variables_that_describe_no_cluster_leave_the_hosts_setting_in_force(find, variables):
    assert find(variables) == (["from-conf-0", "from-conf-1"], None)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (pods.pytorch_job(0) | {"PET_NNODES": "1:4"}, "elastic"),
        ({"PET_NNODES": 2}, "one Master replica"),
        (pods.ascend_job(0) | {"WORLD_SIZE": 20}, "multiple of LOCAL_WORLD_SIZE=8"),
        (pods.ascend_job(3), "nodes 0 to 2"),
        (pods.leader_worker_set(""), "this pod's rank"),
        (pods.slurm(0) | {"SLURM_STEP_NUM_TASKS": 24}, "--ntasks-per-node=1"),
        (pods.slurm(0) | {"SLURM_STEP_NODELIST": "npu[1-"}, "not a Slurm host list"),
        (pods.slurm(0) | {"SLURM_STEP_NODELIST": "npu[1-999999999]"}, "not a Slurm host list"),
    ],
)
def test_variables_that_cannot_work_are_refused_with_their_cause(find, variables, cause):
    with pytest.raises(ConfigError, match=cause):
        find(variables)
