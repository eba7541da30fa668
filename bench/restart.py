"""From a trainer's failure to its successor's first line on three hosts, beside torchrun; and noticing a lost node."""

import json
import re
import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.bed import Bed, wait_until
from tests.bed.jobs import Job, SeparatedJob, SteppingJob

ROUNDS = 7
# The same script under both launchers. Its first line is noted on each node where it runs.
TRAINER = """
import time; now = time.time()
import json, os, sys
def note(event, moment):
    with open("times.jsonl", "a") as file:
        file.write(json.dumps([event, moment]) + "\\n")
note("line", now)
if "--tasks" in sys.argv:
    import ray
    ray.init()
    ips = os.environ["VC_WORKER_HOSTS"].split(",")
    ray.get([ray.remote(lambda: 0).options(resources={f"node:{ip}": 0.01}).remote() for ip in ips])
    note("tasks", time.time())
while not (os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK")) == "0" and os.path.exists("crash")):
    time.sleep(0.01)
step = open("crash").read()
os.remove("crash")
os.makedirs(f"saves/global_step_{step}")
open(f"saves/global_step_{step}/state", "w").write(step)
note("failure", time.time())
os._exit(1)
"""


@contextmanager
def fresh(kind=Job, *hosts, **settings):
    with tempfile.TemporaryDirectory() as folder, Bed(folder) as bed:
        yield kind(bed, *hosts, **settings)


def moments(job, event):
    path = Path(job.root, "times.jsonl")
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [moment for name, moment in entries if name == event]


def crash(job, number):
    job.write("crash", str(number))
    return wait_until(lambda: moments(job, "failure")[number - 1 :], 30, job.outputs)[0]


def restarts(job, event, each, fault=crash):
    """The median time from a failure until `event` has been noted `each` more times."""
    gaps = []
    for number in range(1, ROUNDS + 1):
        wait_until(lambda number=number: len(moments(job, event)) >= number * each, 120, job.outputs)
        time.sleep(1.5)
        failed = fault(job, number)
        wait_until(lambda number=number: len(moments(job, event)) >= (number + 1) * each, 120, job.outputs)
        gaps.append(max(moments(job, event)) - failed)
    return statistics.median(gaps)


def ours(event, fault=crash, **settings):
    command = "python trainer.py" + " --tasks" * (event == "tasks")
    with fresh(Job, 3, train_cmd=command, checkpoint_dir="saves", max_stalled_retries=0, **settings) as job:
        job.write("trainer.py", TRAINER)
        job.start_all()
        return restarts(job, event, 3 if settings else 1, fault)


def kill_a_raylet(job, number):
    job.write(f"saves/global_step_{number}/state", "progress, so that there is no back-off")
    (raylet,) = job.find(2, "raylet/raylet")
    raylet.kill()
    return time.time()


def torchrun():
    with fresh(Job, 3) as job:
        job.write("trainer.py", TRAINER)
        for index, host in enumerate(job.hosts):
            host.set_names({peer.name: peer.ip for peer in job.hosts})
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={job.hosts[0].ip}:29400", "--rdzv-id=bench"]
            job.runs[index] = host.start("torchrun", "--nnodes=3", "--max-restarts=99", *meeting, "trainer.py")
        return restarts(job, "line", 3)


def noticing(fault):
    with fresh(SteppingJob, 3, ray="false") as job:
        job.start_all()
        job.await_save()
        fault(job)
        began = time.monotonic()
        job.runs[0].expect("was lost")
        return time.monotonic() - began


def last_server_to_trainer():
    with fresh(SeparatedJob) as job:
        job.start_all(env={"STAND_IN_VLLM_DELAY": 10})
        started = job.seen(0)["started"]
        return started - max(float(re.search(r"listening at (\S+)", job.runs[index].output)[1]) for index in range(2))


def main():
    print(f"3 hosts, Ray and its dashboard up, median of {ROUNDS} failures")
    theirs = torchrun()
    print(f"torchrun: failure to the first line on all nodes          {theirs:5.2f} s")
    for what, seconds in (("on the master", ours("line")), ("on all nodes", ours("line", run_on="all"))):
        print(f"launch-cluster: failure to the first line {what:<15} {seconds:5.2f} s   {theirs / seconds:.1f}x")
    print(f"failure to a Ray task on every node, warm                 {ours('tasks'):5.2f} s")
    print(f"a killed raylet to a Ray task on every node, cold         {ours('tasks', kill_a_raylet):5.2f} s")
    killed = noticing(lambda job: job.runs[2].send(signal.SIGKILL))
    print(f"a killed launcher is noticed and the attempt cleared in   {killed:5.2f} s")
    silent = noticing(lambda job: job.hosts[2].cut_off())
    print(f"a silent node, with node_timeout=30s, in                  {silent:5.2f} s")
    gap = statistics.median(last_server_to_trainer() for _ in range(3))
    print(f"the last server listening to the trainer's first line     {gap:5.2f} s")


if __name__ == "__main__":
    main()
