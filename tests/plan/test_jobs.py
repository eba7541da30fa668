import json
from pathlib import Path

import pytest

from launcher.errors import ConfigError
from tests.plan.jobs import MSRL, VERL, Site, copy_of, example, write

MAIN = "python3 -m verl.trainer.main_ppo"


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        ({"train_cmd": "python train.py"}, None),
        ({"train_cmd": "python train.py", "checkpoint_dir": "given"}, "given"),
        ({"train_cmd": "python train.py --output_dir 'a b/'"}, "a b"),
        ({"train_cmd": "cd sub && python train.py --output_dir=out"}, "sub/out"),
        ({"train_cmd": "python train.py --output_dir out/$(date +%s)"}, None),
        ({"train_cmd": "python prepare.py --output_dir data && python train.py"}, None),
        ({"train_cmd": f"{MAIN} $OVERRIDES"}, None),
        ({"train_cmd": f"{MAIN} $OVERRIDES", "environ": {"OVERRIDES": "a.b=1 trainer.default_local_dir=d"}}, "d"),
        ({"train_cmd": "python train.py --output_dir out-${NODE_RANK:-0}"}, None),
        (
            {"train_cmd": 'python sft.py --output_dir out ${RESUME_PATH:+--resume_from_checkpoint "$RESUME_PATH"}'},
            "out",
        ),
        ({"train_cmd": "cd $NOWHERE && python train.py --output_dir out"}, None),
        ({"args": ["python", "train.py", "--output_dir", "$out"]}, "$out"),
        ({"train_cmd": "sft $TRAIN_CONFIG", "train": {"output_dir": "out"}}, "out"),
        ({"train_cmd": f"{MAIN} trainer.default_local_dir=a", "args": ["+trainer.default_local_dir=b"]}, "b"),
        ({"train_cmd": f"{MAIN} trainer.experiment_name=e"}, "checkpoints/verl_examples/e"),
        ({"train_cmd": f"{MAIN} trainer.experiment_name=$(date)"}, None),
        ({"train_cmd": f"{MAIN} --config-name elsewhere"}, None),
        ({"train_cmd": "bash run.sh", "monitor_cmd": VERL}, None),
        ({"train": {"verl_conf": {"trainer": {"project_name": "p"}}}}, "checkpoints/verl_examples/gsm8k"),
        ({"train": {"verl_conf": {"trainer": {"default_local_dir": "${now:%H}"}}}}, None),
        ({"train": {"actor_config": {"save": "${hydra:runtime.cwd}/s"}}}, "s"),
    ],
)
def test_the_checkpoint_folder_is_found_or_known_to_be_unknown(tmp_path, options, folder):
    job = Site(tmp_path, **options).job
    assert job.checkpoint_dir == (folder and tmp_path / folder)
    assert job.max_retries == (100 if folder else 0)


def test_attempt_variables_tell_a_fresh_start_from_a_restart_and_a_resume(tmp_path):
    site = Site(tmp_path, train_cmd="true", checkpoint_dir="out")
    plans = site.plan(), site.plan(number=1), site.plan(30, number=2)
    assert [plan.variables["RESUME_ITERATION"] for plan in plans] == ["-1", "0", "30"]
    assert [plan.variables["RESUME_PATH"] for plan in plans] == ["", "", f"{tmp_path}/out/global_step_30"]
    assert {plan.nodes[0].commands["train"].argv for plan in plans} == {("bash", "-c", "true")}


def test_a_fixed_checkpoint_argument_gives_way_to_the_jobs_own_progress(tmp_path):
    site = Site(tmp_path, train_cmd="echo --output_dir out --resume_from_checkpoint old/checkpoint-5")
    assert site.run(site.plan()).stdout.endswith(" old/checkpoint-5\n")
    resumed = site.run(site.plan(9, name="checkpoint-{}"))
    assert resumed.stdout.endswith(f" --resume_from_checkpoint {tmp_path}/out/checkpoint-9\n")


def test_the_trainer_runs_on_the_master_or_on_all_train_nodes(tmp_path):
    def runners(**options):
        plan = Site(tmp_path, nodes=3, args=["run", "a b"], master_train_index=1, **options).plan()
        return {node.index: node.commands["train"].argv for node in plan.nodes if "train" in node.commands}

    assert runners() == {1: ("run", "a b")}
    assert list(runners(run_on="all")) == [0, 1, 2]
    assert list(runners(run_on="all", infer={})) == [1, 2]


def test_the_users_own_script_runs_everywhere_with_all_hosts_and_nothing_else(tmp_path):
    write(tmp_path / "scripts/mine.sh", 'echo "$VC_TASK_HOSTS" "$@"')
    site = Site(tmp_path, nodes=2, infer={}, monitor_cmd="mine.sh --fast", args=["a"])
    plan = site.plan()
    assert [list(node.commands) for node in plan.nodes] == [["train"], ["train"]]
    assert site.run(plan).stdout == "203.0.113.1,203.0.113.2 --fast a\n"
    assert (site.job.uses_ray, site.job.max_retries, site.problems()) == (False, 100, [])


def test_a_dataset_can_be_the_whole_job(tmp_path):
    dataset = write(tmp_path / "configs/datasets/math.yaml")
    site = Site(tmp_path, preprocess_config_name="math")
    (command,) = site.plan().nodes[0].commands.values()
    assert command.argv[3:] == ("preprocess", "--config", str(dataset))
    assert (site.job.has_trainer, site.problems()) == (False, [])


def test_the_copy_differs_only_in_the_lines_that_are_logged(tmp_path):
    text = "verl_conf:\r\n  trainer:  # 训练\r\n    default_local_dir: /saved\r\n    resume_mode: disable # 从头\r\n"
    site = Site(tmp_path, train=text, train_cmd="run")
    assert list(site.plan().files.values()) == [text]
    plan = site.plan(4)
    added = "    resume_from_path: /saved/global_step_4\r\n"
    assert list(plan.files.values()) == [text.replace("disable", "resume_path") + added]
    assert plan.changes == [
        "job.yaml: verl_conf.trainer.resume_mode = resume_path (was disable)",
        "job.yaml: verl_conf.trainer.resume_from_path = /saved/global_step_4 (was unset)",
    ]
    assert plan.nodes[0].commands["train"].argv == ("bash", "-c", "run")


def test_a_reference_model_that_follows_load_stays_the_initial_one(tmp_path):
    text = "actor_config: {load: &first /first, save: /saved}\nref_config: {load: *first}\n"
    text += "rl_config:\n  integrated_mode_config:\n    ref_model_load_path: ${actor_config.load}\n"
    copy = copy_of(Site(tmp_path, train=text, monitor_cmd=MSRL).plan(3, name="iter_{:07}"))
    assert copy["actor_config"]["load"] == "/saved"
    assert copy["ref_config"]["load"] == copy["rl_config"]["integrated_mode_config"]["ref_model_load_path"] == "/first"


def test_what_the_job_loads_from_its_own_folder_is_protected(tmp_path):
    trainer = {"default_local_dir": "out", "resume_mode": "disable", "resume_from_path": "out/global_step_9"}
    train = {"trainer": trainer, "critic": {"model": {"path": "${trainer.default_local_dir}/global_step_1/critic"}}}
    job = Site(tmp_path, train=train, train_cmd="run --teacher=out/global_step_2").job
    assert set(job.protected) == {tmp_path / "out/global_step_1/critic", tmp_path / "out/global_step_2"}
    job = Site(tmp_path, train={"actor_config": {"load": "/both", "save": "/both"}}).job
    assert job.protected == (Path("/both"),)


def test_the_description_holds_values_and_the_command_but_no_comments(tmp_path):
    def describe(text, *args):
        return json.loads(json.dumps(Site(tmp_path, train=text, train_cmd="run", args=args).job.description))

    assert describe("a: {b: [1e-6]} # why\nday: 2024-01-01", "x y") == {
        "a.b.0": 1e-6,
        "day": "2024-01-01",
        "command": "run 'x y'",
    }


def test_auras_variables_yield_to_the_users(tmp_path):
    environ = {"PYTHONPATH": "/mine", "RLLM_PATH": "/rllm", "HCCL_BUFFSIZE": "64", "HCCL_EXEC_TIMEOUT_TRAIN": "9"}
    variables, cards = example(tmp_path, "verl_separated", environ=environ).environment(2)
    assert variables["PYTHONPATH"] == f"{tmp_path}:/rllm:/mine"
    assert (variables["HCCL_EXEC_TIMEOUT"], variables["WEIGHT_SAVE_STRATEGY"]) == ("9", "fsdp")
    assert "HCCL_BUFFSIZE" not in variables and "ASCEND_RT_VISIBLE_DEVICES" not in variables
    assert cards == tuple(range(8))
    assert Site(tmp_path, train_cmd="run").environment(0)[0] == {}


def test_inference_takes_the_last_cards_of_a_node_that_also_trains(tmp_path):
    hosts = write(tmp_path / "hosts.conf", "203.0.113.1,0,1,1\n")
    site = Site(tmp_path, hosts=hosts, infer={"tensor_parallel_size": 2, "data_parallel_size": 3}, cards=16)
    variables, cards = site.environment(0)
    assert (variables["ASCEND_RT_VISIBLE_DEVICES"], cards) == ("0,1,2,3,4,5,6,7,8,9", tuple(range(10)))
    assert site.plan().nodes[0].commands["infer"].env["ASCEND_RT_VISIBLE_DEVICES"] == "10,11,12,13,14,15"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"train": "a: 1", "train_config_name": "", "infer_config_name": "x", "work_mode": "fully_async"},
            "no .*x.yaml",
        ),
        ({"train": "- a"}, "must hold `key: value` lines"),
        ({"train": "defaults: [job]"}, "go round in a circle"),
        ({"monitor_cmd": "mine.sh", "train_cmd": "run"}, "keep one"),
        ({"monitor_cmd": MSRL}, "needs train_config_name"),
        ({"train_cmd": "run", "work_mode": "one_step_off"}, "infer_config_name is not set"),
    ],
)
def test_an_unusable_job_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        Site(tmp_path, **options)
