"""A real HF Trainer on a tiny model, for tests. It kills itself at the steps given after --die-at."""

import argparse
import os
import signal
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--die-at", type=int, nargs="*", default=[])
args = parser.parse_args()
attempt = int(os.environ.get("LAUNCH_ATTEMPT", 0))


class Die(TrainerCallback):
    def on_step_end(self, _, state, control, **__):
        if args.die_at[attempt : attempt + 1] == [state.global_step]:
            # As a save that the kill cut short would leave it.
            incomplete = Path(args.output_dir, f"checkpoint-{state.global_step}")
            incomplete.mkdir(exist_ok=True)
            (incomplete / "model.safetensors").write_bytes(b"\x40" + bytes(20))
            os.kill(os.getpid(), signal.SIGKILL)


set_seed(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (40, 8))]
options = TrainingArguments(
    args.output_dir, max_steps=14, save_steps=4, per_device_train_batch_size=4, use_cpu=True, report_to=[]
)
Trainer(model, options, train_dataset=data, callbacks=[Die()]).train()
model.save_pretrained(f"{args.output_dir}-final")
