import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.recipes.shell import UNKNOWN, bash, main_statement

SHOW = "printf '[%s]' a"
ARGUMENTS = ("b c", "$(echo no); `x` 'q\" # \n", "")
SHOWN = "[a]" + "".join(f"[{argument}]" for argument in ARGUMENTS)


@pytest.mark.parametrize(
    "line",
    [
        SHOW,
        f'{SHOW} # it\'s "$@" in a comment',
        f"{SHOW}\n",
        f"{SHOW} ; ",
        f"{SHOW} \\\n",
        f"{SHOW};# comment\n\n# more",
        f"cd / && X='#;|' {SHOW} 2>&1 | tee /dev/null | cat",
        f"{SHOW} & wait",
        f"{SHOW} || exit 3",
        f"if true; then {SHOW}; fi",
        f"( {SHOW} )",
        f'X=$(echo ")" | cat) Y=${{Z:-a;b}} {SHOW}',
        f"{SHOW} <<END\nit's text\nEND",
        f"X='$@' {SHOW}",
        f'{SHOW} "$@"; true',
    ],
)
def test_arguments_reach_the_trainer_unchanged(line):
    assert subprocess.run(bash(line, ARGUMENTS), capture_output=True, text=True, check=True).stdout == SHOWN


def test_arguments_go_to_the_trainer_and_not_to_what_follows_it():
    argv = bash("echo trainer.nnodes=1; echo finished", ["x"])
    assert subprocess.check_output(argv, text=True) == "trainer.nnodes=1 x\nfinished\n"


def test_a_crash_is_not_hidden_by_tee():
    assert subprocess.run(bash("bash -c 'exit 7' 2>&1 | tee /dev/null"), check=False).returncode == 7


def test_a_plain_line_is_run_verbatim():
    assert bash("python 'a b.py' # c") == ("bash", "-c", "python 'a b.py' # c")


@given(st.lists(st.text(st.sampled_from("a $\\\"'#;|&()\n`{}*名")), max_size=4))
def test_quoted_words_are_read_as_the_shell_reads_them(words):
    assert main_statement(shlex.join(["run", *words]), Path(), {}).words == ["run", *words]


@given(st.text(st.sampled_from("a $\\\"'#;|&()\n`{}<=")))
def test_any_line_gets_an_answer(line):
    assert bash(line, ["x"])[-1] == "x"


def test_variables_and_folders_are_followed_as_far_as_they_can_be_known():
    line = "export A=$HOME/x; cd sub && run \"$A/$B\" ${C:-c} '$A' $(date) $D"
    statement = main_statement(line, Path("/job"), {"HOME": "/me", "B": "b"})
    assert statement.words == ["run", "/me/x/b", "c", "$A", UNKNOWN, UNKNOWN]
    assert statement.cwd == Path("/job/sub")
