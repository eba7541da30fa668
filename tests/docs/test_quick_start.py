"""The commands of the README and of its Chinese version."""

import re
import shlex

import pytest

from launcher.cli import COMMANDS
from launcher.settings import load_settings
from tests.bed import wait_until
from tests.docs.pages import ROOT, blocks

ENGLISH, CHINESE = ((ROOT / name).read_text() for name in ("README.md", "README.zh-CN.md"))
TRY_IT, _, BASE_CONF, OPERATE = blocks(ENGLISH)


def test_both_languages_have_the_same_commands():
    english, chinese = ([shlex.split(block, comments=True) for block in blocks(page)] for page in (ENGLISH, CHINESE))
    assert chinese == english


def test_the_first_commands_crash_and_resume(bed):
    (host,) = bed.add(1)
    install, commands = TRY_IT.split("\n", 1)
    assert install == "pip install ."  # scripts/setup has done so
    commands = commands.replace("--set ", "--set dashboard=false --set ")  # it is most of Ray's start
    output = host.run("bash", "-ec", f"exec 2>&1; {commands}", cwd=bed.folder)
    assert all(text in output for text in ("resuming from step 20", "the job is finished", "suspect:")), output


def test_a_job_of_ones_own_is_started_watched_and_stopped(bed):
    (host,) = bed.add(1)
    (bed.folder / "configs").mkdir()
    (bed.folder / "configs/base.conf").write_text(BASE_CONF)
    (bed.folder / "configs/hosts.conf").write_text("localhost\n")
    (bed.folder / "train.py").write_text("import signal; signal.pause()")
    output = host.run("bash", "-ec", f"exec 2>&1; {OPERATE}", cwd=bed.folder)
    assert "train: rank 0" in output and "Health:" in output, output
    # The launcher answers `down` just before it exits.
    wait_until(lambda: not host.processes(), 10, lambda: str(host.processes()))


@pytest.mark.parametrize("line", sorted({*re.findall(r"`launch-cluster ([^`]+)`", ENGLISH + CHINESE)}))
def test_commands_in_the_text_exist_with_their_flags(cli, line):
    words = line.split()
    command = words[:1] if words[0] in COMMANDS else []
    assert command or words[0].startswith("--")
    flags = {word for word in words if word.startswith("--")}
    assert not flags or flags <= {*re.findall(r"--[\w-]+", cli(*command, "--help").stdout)}


def test_the_chinese_table_of_settings_is_valid(tmp_path):
    lines = re.findall(r"^\| `(\w+=[^`]+)` \|", CHINESE, re.M)
    (conf := tmp_path / "base.conf").write_text("")
    assert len(load_settings(str(conf), lines).overridden) == len(lines) > 0
