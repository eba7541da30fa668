"""A real HF Trainer that notes each step, and meets the fault that the file `order` names. Both launchers run it."""

import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

STEP_SECONDS = 0.2
SAVE_EVERY, COLLECTIVE_TIMEOUT = map(int, sys.argv[1:])
HOST, RANK = socket.gethostname(), int(os.environ["RANK"])


def note(event, step):
    with open("journal.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "step": step, "host": HOST, "time": time.time()}) + "\n")


def is_ordered(kind, step):
    """Only once, and only on the host that the order names. A save is rank 0's, wherever that is."""
    try:
        order = json.loads(Path("order").read_text())
    except FileNotFoundError:
        return False
    if (order["kind"], order["step"]) != (kind, step) or order["host"] not in (HOST, None):
        return False
    Path("order").unlink()
    note("fault", step)
    return True


class Faults(TrainerCallback):
    def on_step_end(self, _, state, control, **__):
        time.sleep(STEP_SECONDS)
        step = state.global_step
        if is_ordered("crash", step):
            raise ValueError("a batch that the model cannot take")
        if is_ordered("hang", step) or is_ordered("dead node", step):
            time.sleep(10**6)
        if is_ordered("bad node", step) or Path(f"{HOST}.broken").exists():
            Path(f"{HOST}.broken").touch()
            raise RuntimeError("error code is 507054: hbm Multi-bit ECC error")
        note("step", step)


class KilledInSaves(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        """The weights are on disk by now, and the rest is not."""
        if RANK == 0 and is_ordered("kill in a save", self.state.global_step):
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_optimizer_and_scheduler(folder)


# HF Trainer does not pass `ddp_timeout` on to a group of CPUs.
torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=COLLECTIVE_TIMEOUT))
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=99, **sizes))
data = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 64
arguments = TrainingArguments(
    "saves",
    use_cpu=True,
    max_steps=10**5,
    save_steps=SAVE_EVERY,
    logging_steps=1,
    report_to=[],
    ddp_backend="gloo",
)
torch.set_num_threads(1)
# What a careful user of torchrun writes: the state is the last file of a save.
whole = sorted(Path("saves").glob("checkpoint-*/trainer_state.json"), key=os.path.getmtime)
trainer = KilledInSaves(model, arguments, train_dataset=data, callbacks=[Faults()])
trainer.train(str(whole[-1].parent) if whole else None)
