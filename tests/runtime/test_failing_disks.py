"""A network disk that fails for a moment, at each place where that could pass for something else."""

import asyncio
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import auth, outage
from launcher.agent.connect import find_token
from launcher.checkpoints.disk import Apply, LockOwner
from launcher.checkpoints.lock import Lock
from launcher.checkpoints.names import LOCK, RECORD, outside
from launcher.checkpoints.operations import Move
from launcher.settings import Settings
from tests.checkpoints.saves import launch, train


@pytest.fixture
def fail_twice(monkeypatch):
    monkeypatch.setattr(outage, "_timeout", 60)
    monkeypatch.setattr(outage, "PAUSE", 0)

    def patch(owner, name):
        real, errors = getattr(owner, name), [errno.EIO, errno.ENOTCONN]

        def call(*args, **options):
            if errors:
                raise OSError(errors.pop(), "the server is away")
            return real(*args, **options)

        monkeypatch.setattr(owner, name, call)

    return patch


@pytest.mark.parametrize("call", [(os, "listdir"), (Path, "open")])
def test_a_node_waits_for_the_disk_that_has_its_token(tmp_path, fail_twice, call):
    token = auth.create_token(auth.stored_token_path(tmp_path))
    fail_twice(*call)
    assert asyncio.run(find_token(Settings(tmp_path, run_dir=tmp_path), {"HOME": str(tmp_path)})) == token


def test_a_shared_folder_is_not_taken_for_another_disk(tmp_path, fail_twice):
    (lock := Lock(tmp_path, 1)).acquire()
    fail_twice(Path, "read_bytes")
    assert LockOwner(tmp_path).serve() == lock.owner
    lock.release()


def test_a_move_is_not_skipped(tmp_path, fail_twice):
    (tmp_path / "step-4").mkdir()
    fail_twice(os, "lstat")
    Apply(tmp_path, Move({"step-4": "set-aside/step-4"})).serve()
    assert os.listdir(tmp_path) == ["set-aside"]


def test_the_drafts_of_a_killed_master_are_removed(tmp_path):
    train(root := tmp_path / "saves", 10)
    outside(root).mkdir()
    for draft in root / f".{RECORD}.0123456789ab", root / f"{LOCK}.01ab", outside(root) / f".{RECORD}.0123456789ab":
        draft.touch()
    launch(root)[0].finish()
    assert [path.name for path in tmp_path.rglob("*launch-cluster*")] == [RECORD]


def test_the_last_error_reaches_a_slow_console():
    program = (
        "import time; from launcher.process import sinks; from launcher.log import logger\n"
        "write = sinks.write_all; sinks.write_all = lambda *args: (time.sleep(0.2), write(*args))\n"
        "sinks.Output(); logger.error('the last words')"
    )
    assert "the last words" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
