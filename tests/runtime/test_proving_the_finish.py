"""Exit 0 from a wrapper is not the trainer's."""

import json
import signal

import pytest

from tests.bed import wait_until
from tests.bed.jobs import CountingJob

COUNTER = "python counter.py --output_dir out"
SILENT = f"{COUNTER} --silent --crash-at 7"
NO_HOOK = "unset PYTHONPATH LAUNCH_CLUSTER_HOOK_FOLDER"
KILL = "--by 'os.kill(os.getpid(), 9)'"


def is_finished(job):
    return json.loads((job.root / "out/.launch-cluster.json").read_text())["finished"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"{SILENT} 2>&1 | tee log", 1),
        (f"{SILENT} {KILL} | tee log", 137),
        (f"python -c 'import time; time.sleep(1)'; {SILENT} 2>&1 | tee log", 1),
        (f"{SILENT} {KILL}; echo 'import time; time.sleep(1)' > score.py; python score.py", 137),
        (f"echo 'import os, sys; os.system(sys.argv[1])' > wrap.py; python wrap.py '{SILENT}'", 1),
        (f"nohup {SILENT} --pause 0.5 > log 2>&1 & python -c 'print(1)'", 1),
        (f"{SILENT} --by 'raise SystemExit(3)' > log 2>&1; echo done", 3),
        (f"{SILENT} --by 'os._exit(4)' & wait", 4),
        (f"nohup {SILENT} {KILL} > log 2>&1 &", 137),
        (f"(sleep 0.5; {SILENT} | tee log) &", 1),
        (f"{NO_HOOK}; setsid -f {SILENT} {KILL}", 137),
        (f"{NO_HOOK}; {SILENT} 2>&1 | tee log", 1),
        (f"{NO_HOOK}; {COUNTER} --crash-at 7 {KILL} | tee log", 1),
    ],
)
def test_a_crash_that_the_script_hides_is_a_failure(bed, script, status):
    job = CountingJob(bed, "sh run.sh", script, checkpoint_dir="out", clean_old_ckpt=1, max_retries=0)
    job.launch(status=status)
    assert not is_finished(job)
    job.launch()
    assert job.starts == [0, 6] and is_finished(job)
    assert (job.root / "out/step-12").is_dir()


@pytest.mark.parametrize(
    "script",
    [
        f"python -c 'exit(1)' || true; {COUNTER} --silent; python -c 'exit(1)'; true",
        f"python -m http.server -b 127.0.0.1 & {COUNTER} --silent",
        f"python -c 'import time; time.sleep(999)' & {COUNTER} --silent; kill $!",
        f"while true; do sleep 1; done & tail -f /dev/null & {COUNTER} --silent",
        f"{SILENT} || {SILENT}",
        f"python -m http.server -b 127.0.0.1 0 & sleep 2; {COUNTER} --silent; kill $!",
        f"python -m http.server -b 127.0.0.1 0 & sleep 2; {COUNTER}",
        f"{COUNTER}; python -m http.server -b 127.0.0.1 0 &",
        f"{NO_HOOK}; {COUNTER}; python -c 'a = type(str(), (), dict(__del__=lambda _: 1 / 0))()'",
        f"{COUNTER} --silent --crash-at 12 --steps 13 --by 'os._exit(0)' | cat",
    ],
)
def test_helpers_neither_fail_a_job_nor_keep_it_waiting(bed, script):
    job = CountingJob(bed, script=script, checkpoint_dir="out", max_retries=0)
    job.launch()
    assert is_finished(job)


def test_a_trainer_in_the_background_is_signalled_like_any(bed):
    job = CountingJob(bed, f"nohup {COUNTER} --steps 9999 > log 2>&1 &")
    job.start(0).expect("waiting for what it left running: python counter.py")
    wait_until((job.root / "out/step-3").exists)
    job.runs[0].send(signal.SIGINT)
    job.expect(130)
    assert (job.root / "signalled").exists() and not is_finished(job)


def test_a_trainer_that_stops_short_of_its_total_is_not_recorded_as_finished(bed):
    job = CountingJob(bed, COUNTER, clean_old_ckpt=1)
    job.write("counter.py", (job.root / "counter.py").read_text().replace('"and exit 0"', '"", default=7'))
    assert "exited 0 at step 7 of 12, short of its total" in job.launch()
    assert not is_finished(job) and "at step 7 of 12" in job.report()["message"]
    job.launch()
    assert job.starts == [0, 6]


@pytest.mark.real
def test_a_job_that_was_submitted_to_ray_is_followed_and_resumed(bed):
    submit = 'ray job submit --address "http://$MASTER_ADDR:8260" --no-wait --'
    entry = "sh -c 'cd $0; export RESUME_PATH=$1 CHECKPOINT_DIR=out; python counter.py --crash-at 7 --pause 0.3'"
    line = f"""{submit} {entry} "$PWD" "$RESUME_PATH" """
    job = CountingJob(
        bed, line if bed.guarded else line.replace("$MASTER_ADDR", "127.0.0.1"), ray="true", checkpoint_dir="out"
    )
    assert "iteration       12/" in job.launch()
    assert job.starts == [0, 6]
    assert job.attempts("ended_by", "last_step") == [("trainer", 7), ("finished", 12)]
