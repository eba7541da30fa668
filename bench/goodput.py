"""The training time that one seeded schedule of faults costs a real HF Trainer, under us and under torchrun."""

import argparse
import json
import random
import shutil
import signal
import statistics
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from bench import goodput_at_scale
from bench.restart import fresh
from tests.bed import wait_until
from tests.bed.jobs import SteppingJob

FAULTS = {"crash": 4, "kill in a save": 2, "hang": 1, "bad node": 1, "dead node": 1}
SAVE_EVERY = 20
# Seconds of silence that both launchers are told to take for a lost node, and for a hang.
NODE_TIMEOUT, HANG_TIMEOUT = 15, 30
SETTINGS = {
    # The time limit for a collective stays at torch's default.
    "train_cmd": f"python goodput_trainer.py {SAVE_EVERY} 1800",
    "checkpoint_dir": "saves",
    "run_on": "ranks",
    "ray": "false",
    "spare_nodes": 1,
    "preload": "transformers.trainer, transformers.models.llama.modeling_llama",
}


class Ours:
    def __init__(self, **timeouts):
        self.settings = SETTINGS | timeouts

    def start(self, job):
        job.start_all()

    def replace(self, job, index, spare):
        """The launcher does so by itself."""

    def make_spare(self, job, index):
        if job.runs[index].running:
            job.hosts[0].run("launch-cluster", "include", job.hosts[index].ip)
        else:
            job.start(index)


class Torchrun:
    """With a person on call, who swaps a bad or dead node for the spare in no time.

    Alone, it would start a rank on a bad node for ever. And with a spare in its rendezvous, the three agents take the
    two places from one another after a crash, which can go on for minutes.
    """

    settings = SETTINGS

    def start(self, job):
        self.start_agent(job, 0)
        self.start_agent(job, 1)

    def start_agent(self, job, index):
        heartbeats = f"keep_alive_interval={NODE_TIMEOUT // 3},keep_alive_max_attempt=3"
        conf = f"last_call_timeout=1,join_timeout=86400,{heartbeats}"
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={job.hosts[0].ip}:29400", "--rdzv-id=bench"]
        options = ["--nnodes=2", "--max-restarts=999", *meeting, f"--rdzv-conf={conf}"]
        # Without the first, its restarts fail on Gloo, which finds the last attempt's addresses in the store.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1, "GLOO_SOCKET_IFNAME": "eth0"}
        trainer = ["goodput_trainer.py", SAVE_EVERY, HANG_TIMEOUT]
        job.runs[index] = job.hosts[index].start("torchrun", *options, *trainer, env=env)

    def replace(self, job, index, spare):
        if job.runs[index].running:
            job.runs[index].send(signal.SIGTERM)
        self.start_agent(job, spare)

    def make_spare(self, job, index):
        """It stays idle until it is needed."""


LAUNCHERS = {
    "torchrun": Torchrun(),
    "ours": Ours(node_timeout=NODE_TIMEOUT, hang_timeout=HANG_TIMEOUT),
    "ours, default timeouts": Ours(),
}


def schedule(seed):
    """Each fault's kind and step, and which of the two training hosts it strikes."""
    chance, step = random.Random(seed), 0
    kinds = [kind for kind, count in FAULTS.items() for _ in range(count)]
    for kind in chance.sample(kinds, len(kinds)):
        step += chance.randint(60, 80)
        yield kind, step - step % SAVE_EVERY if kind == "kill in a save" else step, chance.randrange(2)


def reach(job, step):
    """When both ranks had made this step."""
    made = wait_until(lambda: [each for each in job.journal("step") if each["step"] == step][1:], 200, job.outputs)
    return made[0]["time"]


def name_hosts(job):
    for host in job.hosts:
        host.set_names({peer.name: peer.ip for peer in job.hosts})


def lost_seconds(launcher, seed):
    """For each kind, the time from each fault until the job passed the step that it had reached, less that one step."""
    lost = defaultdict(list)
    with fresh(SteppingJob, 3, **launcher.settings) as job:
        shutil.copy(Path(__file__).with_name("goodput_trainer.py"), job.root)
        name_hosts(job)
        launcher.start(job)
        for number, (kind, step, choice) in enumerate(schedule(seed)):
            reach(job, step - 10)
            training = sorted({int(each["host"].removeprefix("host")) for each in job.journal("step")[-4:]})
            # torchrun cannot outlive its rendezvous host, so that is never the node that goes.
            index = training[-1] if kind.endswith("node") else training[choice]
            host = job.hosts[index]
            job.write("order", json.dumps({"kind": kind, "step": step, "host": None if "save" in kind else host.name}))
            struck = wait_until(lambda number=number: job.journal("fault")[number:], 60, job.outputs)[0]["time"]
            if kind == "dead node":
                host.lose_power()
                job.runs[index].wait()
            if kind.endswith("node"):
                launcher.replace(job, index, spare=({0, 1, 2} - {*training}).pop())
            lost[kind].append(reach(job, step + 1) - struck)
            print(f"  {kind} at step {step}: {lost[kind][-1]:.1f} s", flush=True)
            # The node is repaired, and comes back as the spare.
            if kind == "dead node":
                host.power_on()
            if kind.endswith("node"):
                (job.root / f"{host.name}.broken").unlink(missing_ok=True)
                launcher.make_spare(job, index)
        steps = [each["time"] for each in job.journal("step")]
    one_step = statistics.median(later - earlier for earlier, later in pairwise(steps[::2]))
    return {kind: [seconds - one_step for seconds in lost[kind]] for kind in FAULTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("launchers", nargs="*", help=f"any of {list(LAUNCHERS)}; all by default")
    options = parser.parse_args()
    lost = {}
    for name in options.launchers or LAUNCHERS:
        print(name, flush=True)
        lost[name] = lost_seconds(LAUNCHERS[name], options.seed)
    print(f"\n{'Seconds lost':<20}", *(f"{name:>24}" for name in lost))
    for kind, count in FAULTS.items():
        print(f"{f'{count} x {kind}':<20}", *(f"{sum(each[kind]):24.1f}" for each in lost.values()))
    print(f"{'in all':<20}", *(f"{sum(map(sum, each.values())):24.1f}" for each in lost.values()))
    goodput_at_scale.report(
        {name: {kind: statistics.mean(times) for kind, times in each.items()} for name, each in lost.items()}
    )


if __name__ == "__main__":
    main()
