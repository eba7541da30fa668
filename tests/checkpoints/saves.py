"""Writes checkpoints as trainers do, and launches jobs on them."""

import io
import json
import os
import zipfile

from launcher.checkpoints.disk import serve
from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.store import JobStore

TRACKER = "latest_checkpointed_iteration.txt"


def content(name):
    if name.endswith(".json"):
        return b'{"a": [1, 2]}'
    if name.endswith(".safetensors"):
        header = json.dumps({"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
        return len(header).to_bytes(8, "little") + header + b"1234"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", name)
    return buffer.getvalue()


def files(layout, step):
    """A save's files by path, in the order of their writing. The tracker comes after them."""
    shards = [f"{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "optim", "extra_state") for rank in (0, 1)]
    actor = [f"actor/{name}" for name in (*shards, "huggingface/config.json", "fsdp_config.json")]
    distributed = ["__0_0.distcp", "__1_0.distcp", ".metadata", "metadata.json"]
    folder, names = {
        "fsdp": (f"global_step_{step}", [*actor, "data.pt"]),
        "fsdp-separated": (f"global_step_{step}", actor),
        "fsdp-critic": (f"global_step_{step}", [*actor, *(f"critic/{name}" for name in shards), "data.pt"]),
        "fsdp-sft": (f"global_step_{step}", [*shards, "data_0.pt"]),
        "verl-megatron": (
            f"global_step_{step}",
            ["data.pt", "actor/huggingface/model.safetensors", *(f"actor/dist_ckpt/{name}" for name in distributed)],
        ),
        "verl-megatron-2": (
            f"global_step_{step}",
            [
                "data.pt",
                "actor/model/huggingface/model.safetensors",
                *(f"actor/{part}/dist_ckpt/{name}" for part in ("optimizer", "extra") for name in distributed),
                "actor/ckpt_contents.json",
            ],
        ),
        "verl-megatron-fsdp": (
            f"global_step_{step}",
            [
                "data.pt",
                *(f"actor/model/dist_ckpt/{name}" for name in distributed[:3]),
                "actor/ckpt_contents.json",
            ],
        ),
        "megatron": (
            f"iter_{step:07}",
            [
                f"mp_rank_0{t}_00{p}/{name}.pt"
                for name in ("distrib_optim", "model_optim_rng")
                for t in "01"
                for p in "01"
            ],
        ),
        "megatron-dist": (f"iter_{step:07}", ["common.pt", *distributed]),
        "hf": (
            f"checkpoint-{step}",
            [
                "config.json",
                "model.safetensors",
                "optimizer.pt",
                "rng_state_0.pth",
                "trainer_state.json",
                "rng_state_1.pth",
            ],
        ),
        "deepspeed": (
            f"global_step{step}",
            ["mp_rank_00_model_states.pt", *(f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in "01")],
        ),
        "generic": (f"global_step_{step}", ["state.json"]),
    }[layout]
    special = {"trainer_state.json": b'{"global_step": %d}' % step, ".metadata": b"\x80\x04__0_0.distcp __1_0.distcp."}
    return {f"{folder}/{name}": special.get(name.split("/")[-1]) or content(name) for name in names}


def write(root, contents):
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def save(root, *steps, layout="fsdp", tracker=True):
    for step in steps:
        write(root, files(layout, step))
        if tracker and layout == "deepspeed":
            (root / "latest").write_text(f"global_step{step}")
        elif tracker and layout != "hf":
            (root / TRACKER).write_text(str(step))


def tear(root, step, layout="fsdp"):
    """Leave a save as a kill in its first file would."""
    name, data = next(iter(files(layout, step).items()))
    write(root, {name: data[:-3]})


def age(folder, seconds):
    """As if all of it had been written that much earlier."""
    for path in folder.rglob("*"):
        os.utime(path, ns=(0, path.stat().st_mtime_ns - seconds * 10**9))


def snapshot(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def visible(root):
    return sorted(path.name for path in root.iterdir() if not path.name.startswith("."))


def launch(root, launch_id="first", *, peers=(), known=None, description=None, **flags):
    """Opens the folder and begins an attempt. Each of `peers` stands for the same path on another node's disk."""

    def ask_peers(request):
        text = json.dumps(request)
        answers = [serve(json.loads(text.replace(str(root), str(peer)))) for peer in peers]
        return json.loads(json.dumps(answers))

    store = JobStore(root, ask_peers)
    attempts = store.open(ResumeOptions(launch_id, description or {"command": "train"}, **flags))
    return store, store.begin_attempt(attempts, known)


def train(root, *steps, finish=False, layout="fsdp", **options):
    """A whole launch that saves `steps`."""
    store, _ = launch(root, **options)
    save(root, *steps, layout=layout)
    store.finish() if finish else store.look()
    return store
