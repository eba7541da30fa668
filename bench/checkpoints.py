"""How long `launch-cluster checkpoints` takes on 1,000 steps of 128 shards, and a running job's look at them."""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from launcher.checkpoints.layouts.megatron import TRACKER
from launcher.checkpoints.options import ResumeOptions
from launcher.checkpoints.store import JobStore

STEPS, SHARDS, RUNS = 1000, 128, 5


def shard(root: Path, step: int, rank: int) -> Path:
    return root / f"global_step_{step}/actor/model_world_size_{SHARDS}_rank_{rank}.pt"


def build(root: Path) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", bytes(1000))
    for step in range(1, STEPS + 1):
        shard(root, step, 0).parent.mkdir(parents=True)
        for rank in range(SHARDS):
            shard(root, step, rank).write_bytes(buffer.getvalue())
    (root / TRACKER.name).write_text(str(STEPS))


def row(case: str, action: Callable[[], object], expected: object) -> None:
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        found = action()
        seconds.append(time.perf_counter() - start)
        if found != expected:
            raise SystemExit(f"{case}: found step {found}, not {expected}")
    print(f"{case:<52}{statistics.median(seconds) * 1000:>10.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)

        def command() -> object:
            argv = [sys.executable, "-m", "launcher", "checkpoints", folder, "--json"]
            return json.loads(subprocess.check_output(argv))["resume"]["step"]

        build(root)
        print(f"{f'{STEPS} steps of {SHARDS} shards, median of {RUNS}':<52}{'ms':>10}")
        row("the command, all complete", command, STEPS)
        store = JobStore(root, lambda request: [])
        store.open(ResumeOptions("bench"))
        row("making ready for an attempt", lambda: getattr(store.begin_attempt(0, None), "step", None), STEPS)
        row("a running job's look for a new step", lambda: store.look().step, STEPS)
        for step in range(2, STEPS + 1):
            os.truncate(shard(root, step, step % SHARDS), 500)
        row("the command, a truncated shard in all but the first", command, 1)
        for step in range(2, STEPS + 1):
            shard(root, step, step % SHARDS).unlink()
        row("the command, a missing shard in all but the first", command, 1)


if __name__ == "__main__":
    main()
