"""Which programs are taken for the job's trainer, and what they are told."""

import shlex

import pytest

from launcher.recipes import observed
from launcher.recipes.model import Edit, Start, Step
from launcher.recipes.shell import Line
from launcher.recipes.shell_syntax import UNKNOWN


def recognise(line, cwd):
    return observed.recognise(shlex.split(line), cwd, {})


@pytest.mark.parametrize(
    ("own", "save", "earlier", "is_the_jobs"),
    [
        ("out/sft", "out/sft/checkpoint-3", None, True),
        ("out/dpo", "out/sft/checkpoint-3", None, False),
        ("out/dpo", None, "out/sft", False),
        ("out/20270102-1010", "out/20270101-0900/checkpoint-3", None, True),
        ("out", "elsewhere/checkpoint-3", None, True),
    ],
)
def test_a_stage_is_not_given_anothers_save(tmp_path, own, save, earlier, is_the_jobs):
    recipe = recognise(f"trl sft --output_dir {own}", tmp_path)
    start = Start(folder=tmp_path / "out", resume=save and Step(3, tmp_path / save), scratch=tmp_path)
    assert observed.is_the_jobs(recipe, start, earlier and tmp_path / earlier) == is_the_jobs


@pytest.mark.parametrize(
    "line", ["python train.py --save out --micro-batch-size 4", "fairseq-hydra-train checkpoint.save_interval=100"]
)
def test_one_common_flag_does_not_name_a_trainer(tmp_path, line):
    assert recognise(line, tmp_path) is None


def test_a_dropped_flag_leaves_the_shells_words_after_it(tmp_path):
    words = ["python", "pretrain_gpt.py", "--save", "out", "--load", "init", UNKNOWN, "--finetune", UNKNOWN]
    start = Start(folder=tmp_path / "out", resume=Step(3, tmp_path / "out/iter_0000003"), scratch=tmp_path)
    edit: Edit = observed.recognise(words, tmp_path, {}).edit(start, {}, reads_copy=False)
    assert [words[place] for place in sorted(edit.words)] == ["--load", "init", "--finetune"]


@pytest.mark.parametrize("file", ["venv/bin/activate", "/usr/local/Ascend/ascend-toolkit/set_env.sh"])
def test_sourcing_an_environment_keeps_the_folder(tmp_path, file):
    assert Line(f"source {file} && python train.py", tmp_path).main.cwd == tmp_path


def test_a_redirection_is_no_part_of_a_folders_name():
    assert UNKNOWN in Line("python train.py --output_dir out>log").main.words[-1]
