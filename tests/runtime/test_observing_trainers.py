"""Trainers inside scripts and lines that the launcher does not read."""

import signal

import pytest

from tests.bed import wait_until
from tests.bed.jobs import CountingJob, Job

MEGATRON = """
ARGS="--finetune --load init"
mkdir -p work && cd work && ln -sf ../starts ../crashed .
python ../pretrain_gpt.py $ARGS --save {folder} {flags} | tee log
"""


def megatron(folder="ckpt", flags="--crash-at 7"):
    return MEGATRON.format(folder=folder, flags=flags)


@pytest.mark.parametrize("folder", ["ckpt", "ckpt/$(date +%s%N)"])
def test_megatron_inside_a_script_is_found_and_resumed(bed, folder):
    job = CountingJob(bed, script=megatron(folder))
    output = job.launch()
    assert "Megatron-LM saves in" in output and "starting Megatron-LM without --finetune --load init" in output
    assert job.starts == [0, 6]
    assert len({path.parent for path in job.root.glob("work/ckpt/**/iter_*")}) == 1


def test_a_later_launch_holds_the_trainer_until_it_knows_the_folder(bed):
    job = CountingJob(bed, script=megatron(), max_retries=0, clean_old_ckpt=1)
    job.launch(status=1)
    job.launch()
    assert job.starts == [0, 6]
    assert job.attempts("number", "resumed_from") == [(0, None), (1, 6)]
    job.launch()  # a new job, whose folder the settings do not name
    assert job.starts == [0, 6, 0] and (job.root / "work/ckpt/set-aside/iter_0000012").is_dir()


def test_a_new_master_learns_the_folder_from_its_workers(bed):
    job = CountingJob(bed, script=megatron(flags="--steps 60 --pause 0.1"), hosts=2)
    job.start_all()
    wait_until((job.root / "work/ckpt/iter_0000006").exists)
    job.runs[0].send(signal.SIGKILL)
    job.runs[0].wait()
    job.start(0)
    job.expect(0)
    assert len(job.starts) == 2 and job.starts[1] >= 3


@pytest.mark.parametrize(
    "line",
    [
        "pushd sub && python ../counter.py --output_dir out --crash-at 7",
        "bash run.sh",
        "cd sub && python wrapper.py",
    ],
)
def test_a_folder_is_taken_once_a_program_has_saved_in_it(bed, line):
    counter = "python ../counter.py --output_dir out --crash-at 7"
    job = CountingJob(bed, line, f"python -c '' --output_dir data; cd sub; {counter}")
    job.write("sub/wrapper.py", f"import os; exit(os.system('{counter}') > 0)")
    job.launch()
    assert (job.root / "sub/starts").read_text().split() == ["0", "6"]
    assert not (job.root / "data").exists() and not (job.root / "out").exists()


def test_a_second_trainer_in_another_folder_is_left_alone_and_ends_the_retries(bed):
    job = CountingJob(bed, script=megatron("first", "") + "python ../pretrain_gpt.py $ARGS --save second --crash-at 7")
    assert "runs a second trainer" in job.launch(status=1)
    assert job.starts == [0, 0]


def test_a_script_that_replaces_pythonpath_is_resumed(bed):
    job = CountingJob(bed, script=f"export PYTHONPATH=.\n{megatron()}")
    job.launch()
    assert job.starts == [0, 6]


def test_a_trainer_that_the_hook_cannot_reach_is_stopped_with_the_reason(bed):
    script = megatron(flags="--crash-at 10 --pause 0.3")
    job = CountingJob(bed, script=f"unset PYTHONPATH LAUNCH_CLUSTER_HOOK_FOLDER\n{script}")
    output = job.launch(status=1)
    assert "end that with :$PYTHONPATH" in output and "did not resume" in output
    assert (job.root / "work/ckpt/latest_checkpointed_iteration.txt").read_text().strip() == "9"


def test_the_users_own_sitecustomize_still_runs(bed):
    job = CountingJob(bed, script="python -c 'import sitecustomize as s; print(s.WORD)'")
    job.write("site/sitecustomize.py", "WORD = 'the users own'")
    assert "the users own" in job.launch(env={"PYTHONPATH": job.root / "site"})


def test_a_script_that_has_the_resume_flag_is_given_it(bed):
    script = "from argparse import *\np = ArgumentParser()\np.add_argument('--resume_from_checkpoint')\n"
    script += "print(p.parse_args())"
    job = CountingJob(bed, "python own.py", checkpoint_dir="out")
    job.write("own.py", script)
    job.write("out/step_5/state.json", "{}")
    assert f"resume_from_checkpoint='{job.root}/out/step_5'" in job.launch()


def test_a_script_on_hf_trainer_that_knows_of_no_resume_ends_with_the_same_weights(bed):
    job = Job(bed, 1, ray="false", train_cmd="python tiny_hf.py --output_dir killed --die-at 6 11")
    job.add_trainer("tiny_hf.py")
    job.hosts[0].run("python", "tiny_hf.py", "--output_dir", "calm")
    job.start(0)
    job.expect(0)
    assert [attempt["resumed_from"] for attempt in job.report()["attempts"]] == [None, 4, 8]
    calm, killed = ((job.root / f"{name}-final/model.safetensors").read_bytes() for name in ("calm", "killed"))
    assert calm == killed


def test_a_converters_folder_is_not_taken_for_the_jobs(bed):
    job = CountingJob(bed, script="python convert.py --output_dir stage1; python counter.py --output_dir out")
    job.write("convert.py", "")
    (job.root / "stage1/step-50").mkdir(parents=True)
    (job.root / "stage1/step-50/weights.bin").write_text("1")
    job.launch("--fresh")
    assert job.starts == [0] and [path.name for path in (job.root / "stage1").iterdir()] == ["step-50"]


def test_a_trial_run_in_another_folder_is_no_failed_resume(bed):
    trial = "python counter.py --output_dir trial --steps 2 --ignore-resume"
    script = f"{trial} && python counter.py --output_dir out --crash-at 7"
    job = CountingJob(bed, script=script, checkpoint_dir="out")
    job.launch()
    assert job.starts == [0, 0, 0, 6]


def test_a_later_program_keeps_the_later_save_that_it_names(bed):
    script = "python counter.py --output_dir out --crash-at 7 && python show.py --resume_from_checkpoint out/step-12"
    job = CountingJob(bed, script=script, checkpoint_dir="out")
    parser = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--resume_from_checkpoint')"
    job.write("show.py", f"{parser}; print('shown', *vars(parser.parse_args()).values())")
    assert "shown out/step-12" in job.launch()
