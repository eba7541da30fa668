"""The quick commands, as whole processes, on a small cluster and on large ones."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 9
COMMAND = Path(sys.executable).with_name("launch-cluster")


def seconds(folder, *args):
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        subprocess.run(
            [COMMAND, *args], cwd=folder, env=os.environ | {"HOME": str(folder)}, capture_output=True, check=True
        )
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def write_job(folder, size):
    """`size` hosts, keys in the YAML, and attempts in the event log."""
    hosts = ["127.0.0.1", *(f"198.18.{n // 250}.{n % 250 + 1}" for n in range(size - 1))]
    (folder / "hosts.conf").write_text("".join(f"{host},{n},{int(n == 0)}\n" for n, host in enumerate(hosts)))
    (folder / "base.conf").write_text("train_cmd=python train.py\ncards_per_node=8\n")
    (folder / "train.yaml").write_text("".join(f"group{n}:\n  rate: {n}  # why\n" for n in range(size)))
    events = [{"event": "launch", "nodes": size, "checkpoint_dir": None}]
    events += [{"event": kind, "number": n, "step": n} for n in range(size) for kind in ("attempt", "running")]
    lines = (json.dumps(event | {"format": 1, "time": n, "launch": "a"}) + "\n" for n, event in enumerate(events))
    (folder / "runs").mkdir()
    (folder / "runs/events.jsonl").write_text("".join(lines))


def main():
    sizes = (3, 1024, 10240)
    lines = ["--help", "env", "plan", "plan --json", "devices", "report", "config get train.yaml group2.rate"]
    lines += ["config set train.yaml group2.rate=5", "manifest --image train:1 --nodes {}", "init new", "token"]
    print(f"milliseconds, median of {ROUNDS}\n{'hosts, YAML keys or attempts':<40}" + "".join(f"{n:>8}" for n in sizes))
    with tempfile.TemporaryDirectory() as top:
        for size in sizes:
            Path(top, str(size)).mkdir()
            write_job(Path(top, str(size)), size)
        for line in lines:
            times = (seconds(Path(top, str(size)), *line.format(size).split()) for size in sizes)
            print(f"{line.format('N'):<40}" + "".join(f"{1000 * one:8.0f}" for one in times))


if __name__ == "__main__":
    main()
