"""A trainer for tests that counts steps, prints them as Megatron does, and saves the count. Flags make it misbehave.

Under the name pretrain_gpt.py it resumes as Megatron does: only from --load's tracker, and not with --finetune.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", "--save", default=os.environ["CHECKPOINT_DIR"])
parser.add_argument("--load")
parser.add_argument("--finetune", action="store_true")
parser.add_argument("--name", default="step-{}")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--stop-at", type=int, help="and exit 0")
parser.add_argument("--crash-at", type=int, help="once")
parser.add_argument("--by", default="raise RuntimeError('told to crash')")
parser.add_argument("--between-files", action="store_true", help="where it crashes in a save")
parser.add_argument("--keep-one", action="store_true")
parser.add_argument("--ignore-resume", action="store_true")
parser.add_argument("--silent", action="store_true")
parser.add_argument("--want-empty", action="store_true")
parser.add_argument("--padding", type=int, default=0)
parser.add_argument("--pause", type=float, default=0.02)
args = parser.parse_args()
folder, path = Path(args.output_dir), None if args.ignore_resume else os.environ["RESUME_PATH"]
is_megatron = "pretrain_gpt" in sys.argv[0]
if is_megatron:
    args.name, tracker = "iter_{:07}", Path(args.load, "latest_checkpointed_iteration.txt")
    path = None if args.finetune else Path(args.load, args.name.format(int(tracker.read_text())))
if args.want_empty and not path and os.listdir(folder):
    raise ValueError(f"Output directory ({folder}) already exists and is not empty.")
done = json.loads(Path(path, "state.json").read_text())["step"] if path else 0
with open("starts", "a") as starts:
    print(done, file=starts)
signal.signal(signal.SIGTERM, lambda *_: (Path("signalled").touch(), sys.exit()))


def crash():
    Path("crashed").touch()
    exec(args.by)


for step in range(done + 1, (args.stop_at or args.steps) + 1):
    time.sleep(args.pause)
    if not args.silent:
        print(f" iteration {step:8}/{args.steps:8} | lm loss: 1.0E+00 |")
    is_crash = step == args.crash_at and not Path("crashed").exists()
    if step % 3 == 0:
        (save := folder / args.name.format(step)).mkdir(parents=True, exist_ok=True)
        (save / "weights.bin").write_bytes(b"1" * (args.padding + 1))
        if is_crash and args.between_files:
            crash()
        (save / "state.json").write_text(json.dumps({"step": step})[: 5 if is_crash else None])
        if is_megatron:
            (folder / tracker.name).write_text(str(step))
        for other in folder.glob(args.name.format("*")) if args.keep_one and not is_crash else ():
            shutil.rmtree(other) if other != save else None
    if is_crash:
        crash()
