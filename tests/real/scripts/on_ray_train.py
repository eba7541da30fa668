"""Ray Train finds its own checkpoint, by the run's name."""

import os
import tempfile

import torch
import toy
from ray import train
from ray.train.torch import TorchTrainer

ROOT = os.getcwd()


def loop():
    model = toy.make_model()
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if checkpoint := train.get_checkpoint():
        done, weights, moments = torch.load(f"{checkpoint.path}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, toy.STEPS + 1):
        optimizer.zero_grad()
        toy.loss_at(model, step).backward()
        optimizer.step()
        if step % toy.SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((step, model.state_dict(), optimizer.state_dict()), f"{folder}/state.pt")
                train.report({"step": step}, checkpoint=train.Checkpoint.from_directory(folder))
    torch.save(model.state_dict(), f"{ROOT}/final.pt")


TorchTrainer(loop, run_config=train.RunConfig(name="run", storage_path=f"{ROOT}/out")).fit()
