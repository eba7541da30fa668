import os

import torch
import toy
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = toy.make_model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
done = 0
if path := os.environ.get("RESUME_PATH"):
    accelerator.load_state(path)
    done = int(path.rpartition("_")[2])
for step in range(done + 1, toy.STEPS + 1):
    accelerator.backward(toy.loss_at(model, step))
    optimizer.step()
    optimizer.zero_grad()
    if step % toy.SAVE_EVERY == 0:
        accelerator.save_state(f"out/step_{step}")
torch.save(model.state_dict(), "final.pt")
