import os

import deepspeed
import torch
import toy

deepspeed.init_distributed("gloo")
model = toy.make_model()
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}, "steps_per_print": 1}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
if path := os.environ.get("RESUME_PATH"):
    engine.load_checkpoint(*os.path.split(path))
while engine.global_steps < toy.STEPS:
    engine.backward(toy.loss_at(engine, engine.global_steps, engine.global_rank))
    engine.step()
    if engine.global_steps % toy.SAVE_EVERY == 0:
        engine.save_checkpoint("out")
if engine.global_rank == 0:
    torch.save(model.state_dict(), "final.pt")
