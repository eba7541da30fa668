"""Saves as torchtitan does."""

import os

import torch
import toy
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

model = toy.make_model()
optimizer = torch.optim.AdamW(model.parameters())


def state(step):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)


loaded = {"step": 0}
if path := os.environ.get("RESUME_PATH"):
    checkpoint.load(loaded := state(0), checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
for step in range(loaded["step"] + 1, toy.STEPS + 1):
    optimizer.zero_grad()
    toy.loss_at(model, step).backward()
    optimizer.step()
    if step % toy.SAVE_EVERY == 0:
        checkpoint.save(state(step), checkpoint_id=f"out/checkpoint/step-{step}")
torch.save(model.state_dict(), "final.pt")
