import json
import os
from pathlib import Path

import pytest

from tests.plan.jobs import Site, copy_of, example, write

MERGER = """
import os, pathlib, sys
target = pathlib.Path(sys.argv[sys.argv.index("--target_dir") + 1])
target.mkdir(parents=True)
(target / "arguments").write_text(" ".join(sys.argv[1:]))
sys.exit(int(os.environ.get("MERGER_STATUS", 0)))
"""


@pytest.fixture
def site(tmp_path):
    write(tmp_path / "verl/__init__.py")
    write(tmp_path / "verl/model_merger.py", MERGER)
    return example(tmp_path, "verl_separated", checkpoint_dir="saved steps")


def save(site, step, *names):
    actor = site.job.checkpoint_dir / f"global_step_{step}/actor"
    for name in ("huggingface/config.json", *names):
        write(actor / name, "x")
    return actor


def served(plan):
    (model,) = {node.commands["infer"].argv[2] for node in plan.nodes if "infer" in node.commands}
    assert copy_of(plan, "INFER_CONFIG")["infer_model_path"] == model
    return Path(model)


def test_a_checkpoints_own_weights_are_served_and_never_a_newer_steps(site):
    actor = save(site, 20, "huggingface/model.safetensors")
    save(site, 40, "huggingface/model.safetensors")
    plan = site.plan(20)
    assert served(plan) == actor / "huggingface"
    assert all("weights" not in node.commands for node in plan.nodes)
    assert served(site.plan(number=1)) == Path("/models/Qwen3-8B")


def test_shards_are_merged_once_and_a_failed_merge_is_never_served(site):
    actor = save(site, 20, "model_world_size_1_rank_0.pt")
    plan = site.plan(20)
    assert site.run(plan, "weights", MERGER_STATUS="3").returncode == 3
    assert not served(plan).exists()

    assert site.run(site.plan(20), "weights").returncode == 0
    assert (served(plan) / "arguments").read_text().startswith(f"merge --backend fsdp --local_dir {actor} ")
    assert "weights" not in site.plan(20).nodes[2].commands
    assert served(site.plan(20)) == served(plan)


def test_a_step_saved_again_is_merged_again_and_the_old_merge_goes(site):
    shard = save(site, 20, "model_world_size_1_rank_0.pt") / "model_world_size_1_rank_0.pt"
    first = site.plan(20)
    site.run(first, "weights")
    os.utime(shard, (1, 1))
    second = site.plan(20)
    site.run(second, "weights")
    assert served(second).is_dir() and not served(first).exists()
    assert shard.exists()


def test_weights_that_lack_a_shard_are_merged_instead(site):
    actor = save(site, 20, "huggingface/model-1.safetensors", "dist_ckpt/metadata.json")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    write(actor / "huggingface/model.safetensors.index.json", json.dumps(index))
    assert "megatron" in site.plan(20).nodes[2].commands["weights"].argv


def test_a_lora_step_is_served_from_its_base_model_with_no_merge(site):
    save(site, 20, "model_world_size_1_rank_0.pt", "lora_train_meta.json")
    plan = site.plan(20)
    assert served(plan) == Path("/models/Qwen3-8B") and "weights" not in plan.nodes[2].commands
    assert any("the trainer must send them" in change for change in plan.changes)


def test_the_users_own_resume_path_is_a_resume_for_the_servers_too(tmp_path):
    weights = write(tmp_path / "old/global_step_5/actor/huggingface/model.safetensors").parent
    train = {"trainer": {"resume_mode": "resume_path", "resume_from_path": "old/global_step_5/"}}
    site = Site(tmp_path, nodes=2, infer={}, train=train)
    plan = site.plan()
    assert (served(plan), plan.variables["RESUME_ITERATION"]) == (weights, "5")
    assert copy_of(plan)["trainer"]["resume_from_path"] == f"{tmp_path}/old/global_step_5"
    assert tmp_path / "old/global_step_5" in site.job.infer_paths


def test_mindspeed_sends_its_weights_itself(tmp_path):
    site = example(tmp_path, "mindspeed_rl")
    assert served(site.plan(20, name="iter_{:07}")) == Path("/models/Qwen3-30B-A3B")
    assert site.job.infer_paths == (Path("/models/Qwen3-30B-A3B"),)
