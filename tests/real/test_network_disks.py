"""A job whose checkpoints and run_dir lie on MooseFS, while that misbehaves."""

import signal
import time

import pytest

from tests.bed.jobs import SteppingJob
from tests.bed.moosefs import HARD, SOFT, MooseFS

pytestmark = pytest.mark.real


def job_on_moosefs(bed, options, **settings):
    folders = {"checkpoint_dir": "mount/checkpoints", "run_dir": "mount/runs"}
    job, disk = SteppingJob(bed, 2, ray="false", **folders | settings), MooseFS(bed)
    for host in job.hosts:
        disk.mount(host, options)
    return job, disk


def finish(job):
    job.write("finish", "")
    assert job.statuses() == [0, 0], job.outputs()
    job.check_journal()


def test_a_job_outlasts_an_outage_of_a_soft_mount(bed):
    job, disk = job_on_moosefs(bed, SOFT, max_retries=2)
    job.start_all()
    job.await_save()
    with disk.outage():
        time.sleep(25)
    job.await_save(2)
    finish(job)


def test_a_hung_mount_stops_no_heartbeat(bed):
    job, disk = job_on_moosefs(bed, HARD, node_timeout=3)
    job.start_all()
    job.await_save()
    with disk.outage():
        job.find(0, "stepper.py")[-1].kill()
        time.sleep(12)
    job.await_save(2)
    finish(job)
    assert len(job.journal("start")) == 2 and not any("silent" in run.output for run in job.runs.values())


def test_two_interrupts_end_a_launcher_under_a_hung_mount(bed):
    job, disk = job_on_moosefs(bed, HARD)
    master = job.start_all()[0]
    job.await_save()
    with disk.outage():
        for _ in range(2):
            time.sleep(2)
            master.send(signal.SIGINT)
        assert master.wait(40) == 130


def test_a_folder_that_this_host_remembers_as_missing_is_found(bed):
    job, disk = job_on_moosefs(bed, f"{HARD},mfsnegentrycacheto=8")
    for name in "checkpoints", "runs":
        job.hosts[0].run("test", "!", "-e", disk.path / name)
        job.hosts[1].run("mkdir", disk.path / name)
    job.start_all()
    job.await_save()
    finish(job)
