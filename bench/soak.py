"""Random real faults on three hosts with Ray, and then many restarts of one launch, looking for leaks."""

import argparse
import time

from bench.restart import fresh
from tests.bed.faults import soak
from tests.bed.jobs import SteppingJob


def footprint(job):
    """Of the launchers and Ray on each host: the agent's MB, descriptors and threads, and all processes and ports."""
    rows = []
    for index, host in enumerate(job.hosts):
        (agent,) = job.runs[index].process.children()
        ports = len(host.run("ss", "-ltnH").splitlines())
        rows.append((agent.memory_info().rss >> 20, agent.num_fds(), agent.num_threads(), len(host.processes()), ports))
    return rows


def settled_footprint(job):
    """The least of several looks, since threads and Ray's workers come and go."""
    looks = [time.sleep(0.7) or footprint(job) for _ in range(3)]
    return [tuple(map(min, zip(*rows, strict=True))) for rows in zip(*looks, strict=True)]


def restarts(count):
    with fresh(SteppingJob, 3, max_retries=count + 20, dashboard="false") as job:
        job.start_all()
        job.await_save()
        looks = []
        for batch in (10, count):
            for _ in range(batch):
                job.recovers_from(lambda: job.write("order", "crash"))
            looks.append(settled_footprint(job))
        job.finish()
    print(f"MB, descriptors and threads of each agent, and processes and ports on its host, {count} restarts apart")
    for index, (before, after) in enumerate(zip(*looks, strict=True)):
        print(f"node {index}: {before} then {after}")
        assert after[0] <= before[0] + 3 and all(now <= then for now, then in zip(after[1:], before[1:], strict=True))


def faults(seed, count):
    settings = {"node_timeout": 8, "hang_timeout": 20, "max_retries": 10 * count, "max_stalled_retries": 0}
    with fresh(SteppingJob, 3, dashboard="false", **settings) as job:
        soak(job, seed, count, report=lambda line: print(line, flush=True), ray=True)
        assert not [line for host in job.hosts for line in host.run("ss", "-ltnH").splitlines()]
        print(f"{count} faults, {len(job.journal('start'))} trainers, {len(job.journal('step'))} steps: all in order")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--restarts", type=int, default=200)
    options = parser.parse_args()
    if options.faults:
        faults(options.seed, options.faults)
    if options.restarts:
        restarts(options.restarts)
