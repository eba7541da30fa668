"""The checkpoint folder's rules, through whole launches."""

import signal

from tests.bed.jobs import Job, SteppingJob

SAVE_NEXT = (
    'step=$(( RESUME_ITERATION > 0 ? RESUME_ITERATION + 1 : 1 )); echo "began at $RESUME_ITERATION"; '
    'mkdir -p "$CHECKPOINT_DIR/global_step_$step"; echo x > "$CHECKPOINT_DIR/global_step_$step/rank_$NODE_RANK.txt"'
)


def launch(job, *args, **options):
    job.start_all(*args, **options)
    job.expect(0)
    return job.runs[0].output


def test_flags_and_launch_ids_decide_where_a_launch_begins(bed):
    job = Job(bed, 2, ray="false", train_cmd=SAVE_NEXT, checkpoint_dir="saves")
    assert "began at -1" in launch(job)
    assert "began at 1" in launch(job)
    assert "began at 1" in launch(job, "--resume-from", "1")
    assert "began at 2" in launch(job, "--set", "clean_old_ckpt=1", "--resume")
    assert "began at -1" in launch(job, "--fresh", env={"LAUNCH_ID": "x"})
    assert list(job.root.glob("saves/set-aside/**/global_step_3"))
    assert "already finished" in launch(job, "--fresh", env={"LAUNCH_ID": "x"})
    assert job.start(1, env={"LAUNCH_ID": "x"}).wait() == 0


def test_a_second_live_job_on_one_folder_is_refused(bed):
    job = SteppingJob(bed, 1, ray="false", node_timeout=3)
    job.start_all()
    job.await_save()
    second = Job(bed, 2, folder=job.root / "second", ray="false", train_cmd="true", checkpoint_dir="../checkpoints")
    second.start_all("--fresh")
    second.expect(2)
    assert "another job is running on the checkpoint folder" in second.runs[1].output
    job.finish()


def test_a_step_incomplete_on_one_nodes_own_disk_is_skipped_on_all(bed):
    tear = '[ "$LAUNCH_ATTEMPT$NODE_RANK" = 01 ] && cd /tmp/own && mkdir global_step_2'
    tear += " && : > global_step_2/empty.pt && sleep 1 && exit 1"
    second = '[ "$LAUNCH_ATTEMPT$NODE_RANK" = 00 ] && cp -r /tmp/own/global_step_{1,2}'
    job = Job(
        bed, 2, ray="false", run_on="all", train_cmd=f"{SAVE_NEXT}; {second}; {tear}; true", checkpoint_dir="/tmp/own"
    )
    assert "began at 1" in launch(job)
    assert all(list(host.path("/tmp/own").glob("set-aside/**/global_step_2")) for host in job.hosts)


def test_an_interrupted_job_resumes_from_its_last_save_despite_clean_old_ckpt(bed):
    job = SteppingJob(bed, 1, ray="false", clean_old_ckpt=1)
    job.start_all()
    job.await_save()
    job.runs[0].send(signal.SIGINT)
    job.expect(130)
    job.recovers_from(job.start_all)
    job.finish()
    assert job.journal("start")[1]["step"] == job.journal("stopped")[0]["step"]
    text = job.hosts[0].run("launch-cluster", "report")
    assert "got SIGINT" in text
    assert f"resumed from step {job.journal('stopped')[0]['step']}" in text


def test_a_flag_that_could_not_act_is_refused(bed):
    job = Job(bed, 2, ray="false", train_cmd=SAVE_NEXT)
    assert job.start(0, "--resume-from", "1").wait() == 2 and "set checkpoint_dir" in job.runs[0].output
    job.start(0, "--set", "checkpoint_dir=saves")
    job.start(1, "--set", "checkpoint_dir=saves", "--fresh")
    job.expect(2)
    assert "started with --fresh, but the master was not" in job.runs[1].output
