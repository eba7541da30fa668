"""A trainer that prints 1 GB of step lines: under the launcher, which also logs it, beside `| tee` and a plain file."""

import statistics

from bench.restart import fresh
from tests.bed.jobs import Job

ROUNDS = 5
TRAINER = """
import sys, time
began, padding = time.monotonic(), "x" * 150
for step in range(5_000_000):
    sys.stdout.write(f" iteration {step:8}/ 5000000 | lm loss: 1.0E+00 {padding}\\n")
sys.stdout.flush()
open("seconds", "w").write(str(time.monotonic() - began))
"""
WAYS = {
    "python > file": "python trainer.py > console",
    "python | tee log > file": "python trainer.py | tee log > console",
    "launch-cluster > file": "launch-cluster -- python trainer.py > console",
}


def measure(line, unbuffered):
    with fresh(Job, 1, ray="false") as job:
        job.write("trainer.py", TRAINER)
        job.hosts[0].start("sh", "-c", line, env={"PYTHONUNBUFFERED": unbuffered}).wait(600)
        assert (job.root / "console").stat().st_size == 995_000_000
        return float((job.root / "seconds").read_text())


if __name__ == "__main__":
    print(f"the trainer's own seconds for 5 million lines, median of {ROUNDS}\n{'':<26}a write a line    buffered")
    # The ways take turns, so that a slow spell of the machine falls on all.
    rounds = [{name: (measure(line, "1"), measure(line, "")) for name, line in WAYS.items()} for _ in range(ROUNDS)]
    for name in WAYS:
        seconds = [statistics.median(one[name][way] for one in rounds) for way in (0, 1)]
        print(f"{name:<26}{seconds[0]:14.2f}{seconds[1]:12.2f}")
