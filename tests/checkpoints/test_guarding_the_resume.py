"""A trainer that ignores its checkpoint, a checkpoint that does not load, and the launcher's own files."""

import errno
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.checkpoints import operations
from launcher.checkpoints.fallback import Death, Fallback
from launcher.checkpoints.lock import Lock
from launcher.checkpoints.names import KEPT, RECORD, Search
from launcher.checkpoints.store import preview
from launcher.errors import ConfigError
from tests.checkpoints.saves import TRACKER, age, content, cut_short, launch, save, snapshot, train, visible, write

IN_LOADING = "RuntimeError: PytorchStreamReader failed reading file data/3"


def saves(root):
    return {name: data for name, data in snapshot(root).items() if not name.startswith((".", "set-aside"))}


@pytest.fixture(params=["hard links", "no hard links"])
def any_disk(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    return request.param


def test_a_large_save_is_copied_only_where_no_restart_waits_for_that(root, any_disk, monkeypatch):
    monkeypatch.setattr(operations, "MOST_COPIED", 10)
    save(root, 20, layout="hf")
    before, (store, _) = snapshot(root / "checkpoint-20"), launch(root)
    assert (root / KEPT).exists() == (any_disk == "hard links")
    assert snapshot(store.keep_below(25)) == before


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("layout", ["hf", "fsdp", "lightning", "openrlhf"])
def test_the_only_save_outlives_a_trainer_that_starts_again_and_rotates_it_away(root, any_disk, layout, killed):
    save(root, 20, layout=layout)
    before, (store, _) = saves(root), launch(root)
    for name in before:
        (root / name).unlink()
    save(root, 5, layout=layout)
    assert "5" in store.look().lower.name
    if killed:
        assert preview(root).resume.step == 20
        assert launch(root, "second")[1].step == 20
        assert before.items() <= saves(root).items()
    else:
        store.undo_attempt()
        store.close()
        assert saves(root) == before


def test_an_old_save_that_is_written_again_shows_a_lower_start_and_one_that_is_added_to_does_not(root):
    save(root, 10, 20, layout="hf")
    age(root, 60)
    store, _ = launch(root)
    write(root, {"checkpoint-10/scores.json": b"{}"})
    assert store.look().lower is None
    save(root, 10, layout="hf")
    assert store.look().lower == root / "checkpoint-10"


def test_a_file_that_is_overwritten_in_place_is_kept_as_a_copy(root):
    write(root, {"last.ckpt": content(".ckpt", global_step=20, optimizer_states=[])})
    store, _ = launch(root)
    write(root, {"last.ckpt": content(".ckpt", global_step=5, optimizer_states=[])})
    assert store.look().lower == root / "last.ckpt"
    store.undo_attempt()
    assert launch(root, "second")[1].step == 20


@pytest.mark.parametrize("proof", ["save", "output"])
def test_a_proven_resume_frees_the_room_of_its_checkpoint(root, proof):
    save(root, 20, layout="hf")
    store, _ = launch(root)
    assert (root / "checkpoint-20/optimizer.pt").stat().st_nlink == 2
    save(root, 30, layout="hf") if proof == "save" else store.note_resumed()
    assert store.look().resumed
    assert (root / "checkpoint-20/optimizer.pt").stat().st_nlink == 1


def test_a_resume_point_that_is_saved_again_proves_nothing(root):
    save(root, 10, layout="hf")
    age(root, 60)
    store, _ = launch(root)
    save(root, 10, 20, layout="hf")
    seen = store.look()
    assert (seen.step, seen.resumed, seen.lower) == (20, False, None)


def die(store, *errors, stepped=False):
    """The step that each next attempt is given."""
    steps = []
    for error in errors:
        store.note_failure(error, error, stepped=stepped)
        steps.append(store.begin_attempt(1, store.look().step).step)
    return steps


@pytest.mark.parametrize("layout", ["fsdp", "hf", "ray-train", "openrlhf"])
def test_the_save_before_is_tried_and_both_are_kept(root, layout):
    save(root, 10, 20, layout=layout)
    before, (store, _) = saves(root), launch(root)
    assert die(store, IN_LOADING, IN_LOADING) == [20, 10]
    store.note_resumed()
    store.close()
    kept = {name.removeprefix("set-aside/") for name in snapshot(root)}
    assert before.keys() <= kept
    assert launch(root, "second")[1].step == 10


@pytest.mark.parametrize("layout", ["fsdp", "hf", "ray-train", "openrlhf"])
def test_the_newest_comes_back_when_the_one_before_dies_the_same_way(root, layout):
    save(root, 10, 20, layout=layout)
    before, (store, _) = saves(root), launch(root)
    assert die(store, *["ImportError: no torch"] * 7) == [20, 20, 10, 20, 20, 20, 20]
    assert saves(root) == before


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_a_launch_that_ends_while_an_older_save_is_tried_loses_nothing(root, ending):
    save(root, 10, 20, 30)
    store, _ = launch(root)
    assert die(store, *[IN_LOADING] * 3) == [30, 20, 10]
    if ending == "closed":
        store.close()
        assert (root / TRACKER).read_text() == "30"
    assert launch(root, "second")[1].step == 30


def test_attempts_that_took_a_step_are_no_reason_to_go_back(root):
    save(root, 10, 20)
    assert die(launch(root)[0], *[IN_LOADING] * 4, stepped=True) == [20] * 4


@given(st.lists(st.sampled_from(["load failed", "bad import", "timeout", None]), max_size=30))
def test_a_step_is_passed_over_once_at_most_and_never_on_one_death(errors):
    state, step, passed, previous = Fallback(), 90, [], None
    for error in errors:
        if error is None:
            state, step = state.after_progress(), 90
        else:
            cause = state.cause and state.cause.error  # which has already ended two attempts from a newer save
            state, move = state.after(Death(step, "save", error, error), has_older=True)
            if move == "back":
                assert error in (previous, cause)
                passed.append(step)
            step = {"back": step - 10, "undo": 90, "stay": step}[move]
        previous = error
    assert len(passed) == len({*passed})


def test_a_new_folder_is_empty_for_the_trainer_and_still_the_jobs(root):
    (lock := Lock(root, 0)).acquire()
    store, _ = launch(root, start_over=True, clean=True)
    lock.move(out=store.own_files.is_outside)
    assert os.listdir(root) == []
    with pytest.raises(ConfigError, match="another job is running"):
        Lock(root, 0).acquire()
    assert os.listdir(root) == []
    save(root, 10)
    lock.release()
    assert launch(root, "second", start_over=True, clean=True)[1].step == 10
    assert os.listdir(root.parent) == [root.name] and (root / RECORD).exists()


def test_set_aside_leaves_too_for_a_trainer_that_refuses_it(root):
    store, _ = launch(root)
    cut_short(root, 10)
    store.begin_attempt(1, None)
    store.note_failure("ValueError: Output directory (saves) already exists and is not empty.", "", stepped=False)
    store.begin_attempt(2, None)
    assert os.listdir(root) == []
    save(root, 10)
    store.look()
    assert visible(root / "set-aside") == ["global_step_10"]


def test_a_trainer_that_rotates_every_entry_sees_only_its_own(root):
    store = train(root, 10, layout="deepspeed", search=Search(exclusive=True))
    cut_short(root, 20, "deepspeed")
    store.begin_attempt(1, None)
    save(root, 20, layout="deepspeed")
    assert (store.look().step, sorted(os.listdir(root))) == (20, ["global_step10", "global_step20", "latest"])
    store.finish()
    assert visible(root / "set-aside") == ["global_step20"] and os.listdir(root.parent) == [root.name]


@pytest.fixture
def full(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 0))


def test_room_is_made_only_from_what_this_job_left_unfinished(root, log, request):
    save(root, 10, 20)
    cut_short(root, 25)  # before the job, so nobody's that we know
    store, _ = launch(root, resume_from="10")
    save(root, 12)
    cut_short(root, 14)
    store.begin_attempt(1, None)
    assert visible(root / "set-aside") == ["global_step_14", "global_step_20", "global_step_25"]
    request.getfixturevalue("full")
    store.begin_attempt(2, None)
    assert visible(root / "set-aside") == ["global_step_20", "global_step_25"]
    assert visible(root) == ["global_step_10", "global_step_12", TRACKER, "set-aside"]
    assert "never rotate what earlier attempts left: global_step_10" in log.text


def test_a_save_that_was_once_whole_is_never_deleted_for_room(root, full):
    store = train(root, 10, 20)
    cut_short(root, 20)
    assert store.begin_attempt(1, None).step == 10
    assert visible(root / "set-aside") == ["global_step_20"]


def test_a_place_that_once_held_an_unfinished_save_may_later_hold_a_whole_one(root, request):
    store = train(root, 10)
    cut_short(root, 20)
    store.begin_attempt(1, None)
    shutil.rmtree(root / "set-aside")
    save(root, 20)
    request.getfixturevalue("full")
    launch(root, "second", resume_from="10")
    assert visible(root / "set-aside") == ["global_step_20"]
