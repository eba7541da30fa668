"""Each trainer's usual line: the folder is found, the resume is delivered, and what would defeat it is off."""

import json
import os
import sys

import pytest
import yaml

from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.store import preview
from tests.checkpoints.saves import TRACKER, save
from tests.plan.jobs import MSRL, Site, copy_of, flags, hydra_program, write

MEGATRON = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size 1"
SHOW = f"#!{sys.executable} -S\nimport json, sys; print(json.dumps(sys.argv[1:]))"


def given(site, step=None, name="checkpoint-{}"):
    """The arguments that the line's program receives."""
    for program in ("trl", "swift", "llamafactory-cli", "torchrun", "deepspeed", "ray"):
        write(site.root / "bin" / program, SHOW).chmod(0o755)
    plan = site.plan(step, name=name)
    command = plan.nodes[0].commands["train"]
    argv = (*command.argv[:2], f"PATH={site.root}/bin:$PATH; {command.argv[2]}", *command.argv[3:])
    plan.nodes[0].commands["train"] = type(command)(argv)
    return site.configuration(plan)


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("trl sft --output-dir out", "out"),
        ("trl dpo --config dpo.yaml", "from/file"),
        ("trl sft --model_name_or_path m", "trainer_output"),
        ("trl sft --config absent.yaml", None),
        ("python prepare.py --output_dir data && trl sft --output_dir out", "out"),
        ("FORCE_TORCHRUN=1 llamafactory-cli train dpo.yaml", "from/file"),
        ("lmf train dpo.yaml output_dir=over", "over"),
        ("llamafactory-cli export dpo.yaml", None),
        ("swift sft --model Qwen/Qwen3-8B", "output/Qwen3-8B"),
        ("swift rlhf dpo.yaml", "from/file"),
        (f"{MEGATRON} --save ckpt --load init", "ckpt"),
        ("torchrun train_fsdp2.py a.yaml --training.output_dir out", "out"),
        ("torchrun run_recipe.py --recipe r checkpoint.save=ckpt", "ckpt"),
        ("torchrun scripts/training/run_recipe.py --recipe r", "nemo_experiments"),
        ("torchrun -m torchtitan.train --module llama3 --config c", "outputs"),
        ("torchrun -m torchtitan.train --module m --config c --output-dir out", "out"),
        ("torchrun -m torchtitan.train --job.config_file a.toml", "from/toml"),
        ("deepspeed --module openrlhf.cli.train_sft --ckpt.output_dir final", "ckpt/checkpoints_sft"),
        ("ray job submit -- python3 -m openrlhf.cli.train_ppo_ray --ckpt_path ppo --save_path final", "ppo"),
        ("torchrun -m verl.trainer.sft_trainer data.train_files=a", "checkpoints/gsm8k-sft/test"),
        ("python -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer", "checkpoints/verl_examples/gsm8k"),
        ("python cli/train_dapo.py --config-name dapo", "from/hydra"),
    ],
)
def test_the_folder_is_found(tmp_path, line, folder):
    write(tmp_path / "dpo.yaml", {"output_dir": "from/file"})
    write(tmp_path / "a.toml", '[job]\ndump_folder = "./from/toml"\n')
    write(tmp_path / "configs/dapo.yaml", {"actor_config": {"save": "from/hydra"}})
    assert Site(tmp_path, train_cmd=line).job.checkpoint_dir == (folder and tmp_path / folder)


@pytest.mark.parametrize("line", ["trl sft", "swift sft", "llamafactory-cli train"])
def test_a_trainer_on_hugging_faces_starts_as_written_and_then_gets_the_flag(tmp_path, line):
    site = Site(tmp_path, train_cmd=f"{line} --output_dir 'a $b' | cat")
    assert given(site)[1:] == ["--output_dir", "a $b"]
    assert given(site, 20)[3:] == ["--resume_from_checkpoint", f"{tmp_path}/a $b/checkpoint-20"]


@pytest.mark.parametrize(("written", "added"), [("elsewhere", True), ("ckpt/run", False)])
def test_checkpoint_dir_wins_unless_it_holds_the_trainers_own(tmp_path, written, added):
    site = Site(tmp_path, train_cmd=f"trl sft --output_dir {written}", checkpoint_dir="ckpt")
    assert given(site)[3:] == ["--output_dir", f"{tmp_path}/ckpt"] * added
    save(tmp_path / ("ckpt" if added else written), 10, layout="hf")
    save(tmp_path / "ckpt/another", 20, layout="hf")
    assert preview(tmp_path / "ckpt", site.job.resume_options(ResumeOptions("a"))).resume.step == 10


def test_swifts_options_for_another_jobs_checkpoint_are_turned_off(tmp_path):
    line = "swift sft --output_dir out --resume_from_checkpoint old --resume_only_model true --ignore_data_skip"
    found = flags(given(Site(tmp_path, train_cmd=line), 20))
    assert (found["--resume_only_model"], found["--ignore_data_skip"]) == ("false", "false")


@pytest.mark.parametrize("names_it", ["configs/train/job.yaml", '"$TRAIN_CONFIG"'])
@pytest.mark.parametrize("is_the_jobs", [True, False])
def test_llama_factory_reads_a_copy_that_resumes(tmp_path, names_it, is_the_jobs):
    text = "output_dir: out\noverwrite_output_dir: true  # 覆盖\n"
    original = write(tmp_path / "configs/train/job.yaml", text)
    is_the_jobs |= "TRAIN_CONFIG" in names_it
    site = Site(tmp_path, train_cmd=f"llamafactory-cli train {names_it}", train=text if is_the_jobs else None)
    assert site.problems() + site.problems(fatal=False) == []
    _, copy = given(site, 20)
    expected = {"overwrite_output_dir": False, "resume_from_checkpoint": f"{tmp_path}/out/checkpoint-20"}
    assert yaml.safe_load((tmp_path / copy).read_text()) == {"output_dir": "out", **expected}
    assert original.read_text() == text


def test_llama_factorys_own_overrides_are_overridden(tmp_path):
    write(tmp_path / "a.yaml", {"output_dir": "out"})
    site = Site(tmp_path, train_cmd="llamafactory-cli train a.yaml resume_from_checkpoint=old")
    assert given(site, 20)[-1] == f'resume_from_checkpoint="{tmp_path}/out/checkpoint-20"'


@pytest.mark.parametrize("saves_optimizer", [True, False])
def test_megatron_loads_its_own_saves_with_their_step_and_optimizer(tmp_path, saves_optimizer):
    line = f"{MEGATRON} --load init --save ckpt --finetune --no-load-optim --ckpt-step=5 --no-load-rng --bf16"
    site = Site(tmp_path, train_cmd=line + " --no-save-optim" * (not saves_optimizer) + " 2>&1 | cat")
    assert given(site)[:14] == line.split()[1:]
    kept = {} if saves_optimizer else {"--no-load-optim": True, "--no-save-optim": True}
    assert flags(given(site, 20, "iter_{:07}")[3:]) == {
        "--micro-batch-size": "1",
        "--save": "ckpt",
        "--bf16": True,
        "--load": f"{tmp_path}/ckpt",
        **kept,
    }


def test_arguments_after_the_dashes_are_edited_too(tmp_path):
    site = Site(tmp_path, args=[*MEGATRON.split(), "--finetune", "--save", "ckpt", "--load", "ckpt"])
    argv = site.plan(20, name="iter_{:07}").nodes[0].commands["train"].argv
    assert argv == (*MEGATRON.split(), "--save", "ckpt", "--load", "ckpt")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("--enable-hf2mg-convert --enable-mg2hf-convert", {"--enable-hf2mg-convert": None, "--hf-cfg-dir": "init"}),
        ("--stage dpo", {"--ref-model": "init", "--load": "ckpt"}),
        ("--lora-r 8 --lora-ckpt-filter", {"--lora-load": "ckpt", "--load": "init"}),
        ("--lora-r 8 --lora-load older", {"--lora-load": None, "--load": "ckpt"}),
    ],
)
def test_mindspeed_llms_conversion_reference_model_and_adapters(tmp_path, written, expected):
    site = Site(tmp_path, train_cmd=f"torchrun posttrain_gpt.py --load init --save ckpt --finetune {written}")
    found = flags(given(site, 20, "iter_{:07}"))
    assert {name: found.get(name) and os.path.basename(found[name]) for name in expected} == expected
    assert "--finetune" not in found


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ("deepspeed --module openrlhf.cli.train_sft --ckpt.path out", "--ckpt.load_enable"),
        ("deepspeed --module openrlhf.cli.train_sft --ckpt_path out", "--load_checkpoint"),
        ("torchrun -m torchtitan.train --output-dir out --resume-step 5", "--resume-step 20"),
        ("torchrun -m torchtitan.train --output-dir out", ""),
        ("torchrun train_fsdp2.py a.yaml --training.output_dir out", "--training.resume_from_checkpoint {}/s20"),
        (
            "torchrun run_recipe.py --save_dir out checkpoint.ckpt_step=5 checkpoint.save_rng=false",
            "checkpoint.load={} checkpoint.finetune=false checkpoint.load_optim=true checkpoint.ckpt_step=null",
        ),
    ],
)
def test_what_the_other_trainers_are_told(tmp_path, line, added):
    site = Site(tmp_path, train_cmd=line)
    assert given(site) == line.split()[1:]
    assert given(site, 20, "s{}") == [*line.split()[1:], *added.format(tmp_path / "out").split()]


ROLE = {"finetune": True, "load": "./ckpt", "save": "./ckpt", "no_load_optim": True, "no_load_rng": True}
PPO = {"megatron_training": {"stage": "ray_ppo"}, "actor_config": ROLE, "critic_config": {**ROLE, "no_save_rng": True}}


def test_mindspeed_rl_resumes_both_models_and_keeps_its_initial_weights_as_the_reference(tmp_path):
    save(tmp_path / "ckpt", 1, layout="megatron")
    site = Site(tmp_path, monitor_cmd=MSRL, train=PPO)
    assert site.plan().nodes[0].commands["train"].argv[1] == f"{tmp_path}/cli/train_ppo.py"
    decision = preview(tmp_path / "ckpt", site.job.resume_options(ResumeOptions("a", fresh=True)))
    assert (decision.resume, decision.refusal, [*map(str, decision.operations)]) == (None, None, [])
    assert preview(tmp_path / "ckpt", site.job.resume_options(ResumeOptions("a"))).resume is None

    plan = site.plan(20, name="iter_{:07}")
    copy, off = copy_of(plan), {"finetune": False, "no_load_optim": False}
    assert copy["actor_config"] == {**off, "no_load_rng": False, **dict.fromkeys(("load", "save"), f"{tmp_path}/ckpt")}
    critics = dict.fromkeys(("load", "save"), f"{tmp_path}/ckpt/critic")
    assert copy["critic_config"] == {**off, "no_load_rng": True, "no_save_rng": True, **critics}
    reference = tmp_path / copy["rl_config"]["integrated_mode_config"]["ref_model_load_path"]
    assert plan.files[reference / TRACKER] == "1"
    assert plan.links == {reference / "iter_0000001": tmp_path / "ckpt/iter_0000001"}


def test_mindspeed_rl_is_refused_where_its_reference_model_could_not_stay(tmp_path):
    save(tmp_path / "ckpt", 200, layout="megatron")
    (problem,) = Site(tmp_path, monitor_cmd=MSRL, train=PPO).problems()
    assert "the reference model would become the trained one" in problem


@pytest.mark.parametrize(("stage", "role"), [("ray_dapo", "actor_config"), ("dpo", "megatron_training")])
def test_mindspeed_rls_own_line_resumes(tmp_path, stage, role):
    settings = {"megatron_training": {"stage": stage}}
    settings[role] = settings.get(role, {}) | ROLE | {"load": "/init"}
    write(tmp_path / "configs/train/own.yaml", settings)
    script = hydra_program(tmp_path / f"cli/train_{stage.removeprefix('ray_')}.py")
    site = Site(tmp_path, train_cmd=f"python {script} --config-path ../configs/train --config-name own | tee log")
    conf = site.configuration(site.plan(20, name="iter_{:07}"))
    assert [conf[role][name] for name in ("load", "finetune", "no_load_optim")] == [f"{tmp_path}/ckpt", False, False]
    assert "/init" in json.dumps(conf)


@pytest.mark.parametrize(("step", "is_view"), [(16, True), (20, False)])
def test_verls_sft_is_not_shown_a_data_loader_that_is_used_up(tmp_path, step, is_view):
    site = Site(tmp_path, train_cmd="torchrun -m verl.trainer.sft_trainer trainer.default_local_dir=ckpt")
    plan = site.plan(step, entries=("data_0.pt", "huggingface", "model_world_size_1_rank_0.pt"), epoch_steps=8)
    folder = tmp_path / ("runs/0" if is_view else "ckpt") / f"global_step_{step}"
    assert plan.nodes[0].commands["train"].argv[-1] == f"trainer.resume_from_path={folder}"
    assert [link.name for link in plan.links] == ["huggingface", "model_world_size_1_rank_0.pt"] * is_view
