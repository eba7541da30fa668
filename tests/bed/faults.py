"""Real faults for a running SteppingJob. Each takes the job, a node, and the arguments that launchers were given."""

import random
import signal
import time

from tests.bed.runs import wait_until


def order(what):
    return lambda job, *_: job.write("order", what)


def kill_raylet(job, node, *_):
    job.find(node, "raylet/raylet")[0].kill()


def kill_launcher(job, node, *args):
    job.runs[node].send(signal.SIGKILL)
    job.start(node, *args)


def kill_agent(job, node, *args):
    """The inner of the launcher's two processes."""
    job.runs[node].process.children()[0].kill()
    assert job.runs[node].wait() == 137
    job.start(node, *args)


def kill_all(job, _, *args):
    for run in job.runs.values():
        run.send(signal.SIGKILL)
    job.expect_nothing_left(20)
    job.start_all(*args)


def evict(job, node, *args):
    job.runs[node].send(signal.SIGTERM)
    assert job.runs[node].wait() == 143, job.outputs()
    assert not job.hosts[node].processes()
    job.start(node, *args)


def partition(job, node, *_):
    worker = job.runs[node or 1]
    noticed = worker.output.count("is gone")
    job.hosts[node].cut_off()
    worker.expect("is gone", noticed + 1)
    wait_until(lambda: not job.find(0, "stepper.py"), 30, job.outputs)
    job.hosts[node].reconnect()


def fill_disk(job, *_):
    """Needs the checkpoints on a small disk of their own, on the master. The launcher may meet it first."""
    failures = job.runs[0].output.count("OSError: [Errno 28]")
    job.hosts[0].run("sh", "-c", "cat /dev/zero > checkpoints/ballast 2> /dev/null; true")
    job.runs[0].expect("OSError: [Errno 28]", failures + 1)
    job.hosts[0].run("rm", "checkpoints/ballast")


FAULTS = {
    **{what: order(what) for what in ("crash", "die-in-save", "hang", "crash-in-actor")},
    "kill-raylet": kill_raylet,
    "kill-launcher": kill_launcher,
    "kill-agent": kill_agent,
    "kill-all": kill_all,
    "evict": evict,
    "partition": partition,
    "fill-disk": fill_disk,
}
NEED_RAY = ("crash-in-actor", "kill-raylet")


def soak(job, seed, count, report, ray=False):
    """Run a job to its end through `count` faults, with every kind among any run of as many as there are kinds."""
    chance = random.Random(seed)
    kinds = [kind for kind in FAULTS if ray or kind not in NEED_RAY]
    job.hosts[0].run("sh", "-c", "mkdir checkpoints && mount -t tmpfs -o size=256m tmpfs checkpoints")
    job.start_all()
    job.await_save()
    deck = []
    for number in range(count):
        deck = deck or chance.sample(kinds, len(kinds))
        kind, node = deck.pop(), chance.randrange(len(job.hosts))
        time.sleep(chance.uniform(0, 0.5))
        began = time.monotonic()
        job.recovers_from(lambda kind=kind, node=node: FAULTS[kind](job, node))
        job.check_journal()
        report(f"{number + 1:3} {kind:<15} node {node}  saving again after {time.monotonic() - began:.1f} s")
    job.finish()
