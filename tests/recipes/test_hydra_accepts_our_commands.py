"""The planned command runs a real Hydra program, which prints the configuration that it was given."""

import shutil

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.recipes.hydra import override
from launcher.yaml_edit import escape
from tests.plan.jobs import CONFIGS, MSRL, VERL, Site, example, hydra_program, write

AWKWARD = "检查点 a,b=c'd\"e ${x} #\\"
VERL_DEFAULTS = {
    "trainer": {
        "project_name": "verl_examples",
        "experiment_name": "gsm8k",
        "default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        "resume_mode": "auto",
        "resume_from_path": None,
    }
}
AURA_VERL = "defaults: [ppo_trainer, ppo_trainer@verl_conf, _self_]\nverl_conf: {trainer: {resume_mode: disable}}\n"
MSRL_TEMPLATE = {"actor_config": {"finetune": True, "load": "${REQUIRED_VALUE}", "save": "${REQUIRED_VALUE}"}}


@pytest.fixture
def root(tmp_path):
    hydra_program(tmp_path / "aura/start.py")
    write(tmp_path / "configs/train/ppo_trainer.yaml", VERL_DEFAULTS)
    write(tmp_path / "configs/train/verl_conf/fully_async_ppo_trainer.yaml", "defaults: [ppo_trainer, _self_]")
    write(tmp_path / "configs/train/msrl_conf/base_integrated_grpo_trainer_template_qwen3_30b.yaml", MSRL_TEMPLATE)
    return tmp_path


def assert_resumes(trainer, folder, step):
    assert trainer["default_local_dir"] == str(folder)
    assert (trainer["resume_mode"], trainer["resume_from_path"]) == ("resume_path", f"{folder}/global_step_{step}")


@pytest.mark.parametrize(
    "options",
    [
        {"monitor_cmd": VERL},
        {"monitor_cmd": VERL, "args": ["verl_conf.trainer.resume_mode=disable"]},
        {
            "monitor_cmd": VERL,
            "train": AURA_VERL.replace("ppo_trainer@verl_conf, _self_", "_self_, ppo_trainer@verl_conf"),
        },
        {"train_cmd": "python aura/start.py --config-name=job"},
        {"train_cmd": 'python aura/start.py -cp "$(dirname "$TRAIN_CONFIG")" -cd configs/train -cn job'},
    ],
    ids=["recipe", "overridden by an argument", "defaults win", "reads the original", "reads the copy"],
)
def test_verl_resumes_however_it_is_given_its_file(root, options):
    site = Site(root, checkpoint_dir=AWKWARD, **{"train": AURA_VERL} | options)
    original = (root / "configs/train/job.yaml").read_text()
    assert_resumes(site.configuration(site.plan(7))["verl_conf"]["trainer"], root / AWKWARD, 7)
    assert (root / "configs/train/job.yaml").read_text() == original


def test_verl_on_the_command_line_gets_its_overrides_last(root):
    hydra_program(root / "recipe/main.py", "ppo_trainer")
    line = "python recipe/main.py trainer.resume_mode=disable trainer.default_local_dir=$OUT/a | tee log # why"
    site = Site(root, train_cmd=line, args=["trainer.project_name=p"], environ={"OUT": "out"})
    assert site.job.start_over
    assert site.configuration(site.plan())["trainer"]["resume_mode"] == "disable"
    trainer = site.configuration(site.plan(3))["trainer"]
    assert_resumes(trainer, root / "out/a", 3)
    assert trainer["project_name"] == "p"


@given(st.text(st.sampled_from(AWKWARD + "[]{}:~")))
def test_any_text_survives_as_an_override(text):
    parsed = OverridesParser.create().parse_override(override(("a", "b"), escape(text), exists=True))
    assert OmegaConf.create({"value": parsed.value()}).value == text


def test_an_inherited_folder_is_found_and_not_replaced_by_verls_default(root):
    write(root / "configs/train/team.yaml", {"defaults": ["ppo_trainer"], "trainer": {"default_local_dir": "/team"}})
    site = Site(root, monitor_cmd=VERL, train="defaults: [team, _self_]\n")
    assert_resumes(site.configuration(site.plan(2))["trainer"], "/team", 2)


def test_the_model_engine_is_spelt_out_in_a_copy_of_verls_file(root):
    text = "defaults:\n- model_engine: dp\n- actor: ${model_engine}_actor\n- _self_\n"
    verls = write(root / "verl/ppo_trainer.yaml", text + "trainer: {resume_mode: auto}\n")
    write(root / "verl/model_engine/dp.yaml", {"name": "dp"})
    write(root / "verl/actor/dp_actor.yaml", {"strategy": "fsdp"})
    (root / "configs/train/ppo_trainer.yaml").unlink()
    site = Site(root, monitor_cmd=VERL, train=f"hydra: {{searchpath: ['file://{verls.parent}']}}\n{AURA_VERL}")
    assert site.configuration(site.plan())["verl_conf"]["actor"] == {"strategy": "fsdp"}
    assert verls.read_text().startswith(text)


def test_mindspeed_resumes_from_its_save_folder_and_keeps_its_reference_model(root):
    site = example(root, "mindspeed_rl")
    assert site.configuration(site.plan())["msrl_conf"]["actor_config"]["finetune"] is True
    conf = site.configuration(site.plan(20, name="iter_{:07}"))["msrl_conf"]
    assert conf["actor_config"]["load"] == conf["actor_config"]["save"] == f"{root}/checkpoints/qwen3_30b"
    assert conf["actor_config"]["finetune"] is False
    assert conf["rl_config"]["integrated_mode_config"]["ref_model_load_path"] == "/models/Qwen3-30B-A3B-mcore"
    assert conf["generate_config"]["infer_tensor_parallel_size"] == 4


@pytest.fixture
def real_verl(root, verl):
    """verl's own config tree, as a package on PYTHONPATH."""
    (root / "configs/train/ppo_trainer.yaml").unlink()
    tree = shutil.copytree(verl / "verl/trainer/config", root / "site/verl/trainer/config")
    for folder in (tree, tree.parent, tree.parent.parent):
        write(folder / "__init__.py")
    return tree


def test_the_verl_examples_compose_with_verls_own_files(root, real_verl):
    environ = {"PYTHONPATH": str(root / "site")}
    site = example(root, "verl_separated", environ=environ)
    assert_resumes(site.configuration(site.plan(20))["verl_conf"]["trainer"], site.job.checkpoint_dir, 20)

    shutil.rmtree(root / "aura")
    hydra_program(real_verl.parent / "main_ppo.py")
    site = example(root, "verl_hybrid", environ=environ)
    assert_resumes(site.configuration(site.plan(20))["trainer"], root / "checkpoints/qwen3_8b_grpo", 20)
    assert (root / "configs/train/verl_hybrid.yaml").read_text() == (CONFIGS / "train/verl_hybrid.yaml").read_text()


def test_auras_own_files_load_with_our_changes(root, shared, real_verl):
    files = shared / "data/aura-configs"
    cluster = {"nodes": 2, "cards": 16, "work_mode": "one_step_off", "master_train_index": 1}
    cluster["infer_config_name"] = files / "vllm_infer_i16_qwen3_4b.yaml"
    text = next(files.glob("verl_*")).read_text()
    text = text.replace("/verl/verl/trainer/config", str(real_verl)).replace("/path/to/AgentSDK/aura", str(root))
    site = Site(root, monitor_cmd=VERL, train=text, checkpoint_dir="saved", **cluster)
    assert site.problems() == []
    conf = site.configuration(site.plan(100))
    assert_resumes(conf["train_instances"][0]["executor_kwargs"]["train_config"]["trainer"], root / "saved", 100)
    assert conf["infer_instances"][0]["executor_kwargs"]["engine_kwargs"]["chat_server"] == "http://203.0.113.1:8080"

    site = Site(root, monitor_cmd=MSRL, train=next(files.glob("msrl_*")).read_text(), **cluster)
    assert site.problems() == []
    conf = site.configuration(site.plan(5, name="iter_{:07}"))["msrl_conf"]
    assert conf["actor_config"]["load"] == f"{root}/outputs/ckpts/qwen3_30b"
    assert conf["rl_config"]["integrated_mode_config"]["ref_model_load_path"].endswith("new_tp4pp1ep2")
    assert conf["generate_config"]["infer_tensor_parallel_size"] == 8
    assert conf["generate_config"]["enable_expert_parallel"] is True
