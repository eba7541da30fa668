"""`plan` on each base.conf of docs/trainers.md. tests/real/ trains with those that run on CPUs."""

import json
import shlex

import pytest

from tests.checkpoints.saves import content, save, write
from tests.docs.pages import BASE_CONFS, OWN_SCRIPT, ROOT

VERL_YAML = (ROOT / "configs/train/verl_hybrid.yaml").read_text().split("default_local_dir")[0]
FILES = {
    "LLaMA-Factory": {"sft.yaml": "output_dir: out"},
    "verl RL": {"configs/train/grpo.yaml": f"{VERL_YAML}default_local_dir: out"},
    "MindSpeed-RL": {"configs/train/grpo.yaml": "actor_config: {load: model, save: out}", "cli/train_grpo.py": ""},
}
# The layout of its saves, and what `plan` shows that the trainer is told beyond RESUME_PATH.
RESUMES = {
    "TRL": ("hf", "--resume_from_checkpoint {save}"),
    "LLaMA-Factory": ("hf", "resume_from_checkpoint = {save}"),
    "ms-swift": ("swift", "--resume_from_checkpoint {save}"),
    "verl SFT": ("fsdp-sft", "trainer.resume_from_path={save}"),
    "verl RL": ("fsdp", "trainer.resume_from_path = {save}"),
    "A script on HF Trainer": ("hf", ""),
    OWN_SCRIPT: ("accelerate", ""),
    "A script on Ray Train": ("ray-train", ""),
    "Megatron-LM": ("megatron", "--load {out}"),
    "MindSpeed-LLM": ("megatron", ""),
    "MindSpeed-RL": ("megatron", "actor_config.load = {out}"),
    "Megatron-Bridge": ("bridge", "checkpoint.load={out}"),
    "torchtitan": ("torchtitan", ""),
    "OpenRLHF": ("deepspeed", "--ckpt.load_enable"),
}


@pytest.mark.parametrize("trainer", {**BASE_CONFS, **RESUMES})
def test_plan_accepts_it_and_shows_the_resume(cli, tmp_path, trainer):
    files = {"configs/base.conf": BASE_CONFS[trainer], "configs/hosts.conf": "192.0.2.1\n192.0.2.2\n"}
    write(tmp_path, {name: text.encode() for name, text in (files | FILES.get(trainer, {})).items()})
    layout, told = RESUMES[trainer]
    save(out := tmp_path / "out", 20, layout=layout)
    if layout == "fsdp-sft":  # each rank has a data loader of its own
        write(out, {"global_step_20/data_1.pt": content(".pt")})
    result = cli("plan", "--json", "--set", "cards_per_node=8")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert [one for one in plan["problems"] if "does not exist here" not in one["message"]] == []
    variables = plan["variables"]
    assert (variables["CHECKPOINT_DIR"], variables["RESUME_ITERATION"], plan["max_retries"]) == (str(out), "20", 100)
    shown = "\n".join([shlex.join(plan["nodes"][0]["commands"]["train"]), *plan["changes"]])
    assert told.format(out=out, save=variables["RESUME_PATH"]) in shown
