"""Jobs whose trainer would overwrite or rotate away the saves that matter."""

from tests.bed.jobs import CountingJob
from tests.bed.runs import command_line, wait_until


def test_a_trainer_that_saves_outside_checkpoint_dir_is_not_restarted_over_its_saves(bed):
    job = CountingJob(bed, "python counter.py --output_dir b --crash-at 10 --keep-one", checkpoint_dir="a")
    assert "but checkpoint_dir is" in job.launch(status=1)
    assert job.starts == [0] and (job.root / "b/step-9").exists()


def test_a_second_trainer_is_stopped_before_it_overwrites_its_saves(bed):
    second = "RESUME_PATH= python counter.py --output_dir b --crash-at 10 --keep-one"
    job = CountingJob(bed, script=f"set -e\npython counter.py --output_dir a --pause 0.15\n{second}")
    job.launch(status=1)
    assert "since saves are there" in job.launch(status=2)
    assert job.starts == [0, 0, 12] and (job.root / "b/step-9").exists()


def test_the_last_save_before_a_nan_outlives_the_trainers_rotation(bed):
    job = CountingJob(bed, "python nan.py --keep-one --steps 40 --pause 0.12", checkpoint_dir="out")
    counter = (job.root / "counter.py").read_text().replace("step % 3", "step % 20")
    job.write("nan.py", counter.replace("1.0E+00", "{'nan' if step > 21 else '1.0E+00'}"))
    assert "set-aside/step-20 is kept" in job.launch()
    assert not (job.root / "out/step-20").exists()
    job.launch("--resume-from", "out/set-aside/step-20", "--", "--steps", "21")
    assert job.starts == [0, 20]


def test_the_trainer_dies_with_all_of_the_launchers_processes(bed):
    job = CountingJob(bed, "exec python counter.py --silent --steps 500 --pause 0.1", checkpoint_dir="out")
    job.start_all()
    wait_until((job.root / "starts").exists, 30, job.outputs)
    ours = [process for process in job.hosts[0].processes() if "counter.py" not in command_line(process)]
    for act in ("suspend", "kill"):
        for process in ours:
            getattr(process, act)()
    job.expect_nothing_left(10)


def test_a_first_save_that_was_cut_between_two_files_costs_one_more_attempt(bed):
    job = CountingJob(bed, "python counter.py --crash-at 3 --between-files", checkpoint_dir="out")
    assert "the trainer misses state.json in it" in job.launch()
    assert job.starts == [0, 0]
    assert (job.root / "out/set-aside/step-3/weights.bin").exists()
