import ast
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from launcher.checkpoints.damage import fault_in
from launcher.checkpoints.lock import Lock
from launcher.checkpoints.store import preview
from tests.checkpoints.saves import TRACKER, cut_short, launch, save, train

torch = pytest.importorskip("torch")


def safetensors_save(path):
    from safetensors.torch import save_file

    save_file({"a": torch.ones(3), "b": torch.ones(5, 5)}, path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("model.pt", lambda path: torch.save({"w": torch.zeros(40)}, path)),
        ("model.safetensors", safetensors_save),
        ("model.npy", lambda path: np.save(path, np.ones((4, 5)))),
        ("model.npz", lambda path: np.savez(path, w=np.ones(4))),
        ("state.pkl", lambda path: path.write_bytes(pickle.dumps({"step": 3}))),
    ],
)
def test_a_real_file_is_whole_and_every_cut_of_it_is_not(tmp_path, name, writer):
    path = tmp_path / name
    writer(path)
    assert fault_in(str(path)) is None
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert fault_in(str(path)), size


def test_torchs_old_format_is_accepted(tmp_path):
    torch.save(torch.ones(4), tmp_path / "old.pkl", _use_new_zipfile_serialization=False)
    assert fault_in(str(tmp_path / "old.pkl")) is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_needs_every_shard_that_its_index_names(root):
    from torch.distributed import checkpoint

    writer = checkpoint.FileSystemWriter(root / "global_step_1", thread_count=4)
    checkpoint.save({"a": torch.ones(9), "b": torch.ones(9), "step": 1}, storage_writer=writer)
    assert preview(root).resume.step == 1
    (root / "global_step_1/__0_1.distcp").unlink()
    assert list(preview(root).skipped.values()) == ["__0_1.distcp is missing"]


def test_hf_trainer_saves_beside_our_files_and_finds_what_we_leave(root):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    def run(resume):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
        data = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(8)]
        options = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2, "report_to": [], "use_cpu": True}
        Trainer(model, TrainingArguments(str(root), **options), train_dataset=data).train(resume)
        return model.lm_head.weight

    Lock(root, 0).acquire()
    store, _ = launch(root)
    weights = run(None)
    assert (store.look().step, preview(root).resume.layout) == (3, "hf-trainer")
    for name in "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json":
        shutil.move(root / "checkpoint-3" / name, root.parent)
        assert preview(root).resume.step == 2, name
        shutil.move(root.parent / name, root / "checkpoint-3")
    os.truncate(root / "checkpoint-3/optimizer.pt", 1000)
    assert get_last_checkpoint(root) != str(root / "checkpoint-2")
    assert store.begin_attempt(1, None).path == Path(get_last_checkpoint(root)) == root / "checkpoint-2"
    assert torch.equal(run(True), weights)


def test_verls_own_finder_accepts_what_we_leave(root, verl):
    source = ast.parse((verl / "verl/utils/checkpoint/checkpoint_manager.py").read_text())
    source.body = [node for node in source.body if isinstance(node, ast.FunctionDef)]
    functions = {"os": os, "torch": torch}
    exec(compile(source, "verl", "exec"), functions)
    find = functions["find_latest_ckpt_path"]

    store = train(root, 10, 20)
    cut_short(root, 30)
    for attempt, text in enumerate([b"", b"30", b"\xef\xbb\xbf20", None], 1):
        (root / TRACKER).unlink() if text is None else (root / TRACKER).write_bytes(text)
        assert str(store.begin_attempt(attempt, 20).path) == find(str(root)) == str(root / "global_step_20")
    launch(root, "second", resume_from="10")
    assert find(str(root)) == str(root / "global_step_10")
    store, _ = launch(root, "third", fresh=True)
    assert find(str(root)) is None
    save(root, 5, tracker=False)
    store.begin_attempt(1, None)
    assert find(str(root)) == str(root / "global_step_5")
