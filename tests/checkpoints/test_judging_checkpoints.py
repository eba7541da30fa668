import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.checkpoints.layouts import numbered
from launcher.checkpoints.store import preview
from tests.checkpoints.saves import TRACKER, age, content, cut_short, files, save, snapshot, write

KNOWN = """
    fsdp fsdp-separated fsdp-critic fsdp-sft verl-megatron verl-megatron-2 verl-megatron-fsdp megatron megatron-dist hf
    deepspeed
"""


def chosen(root):
    resume = preview(root).resume
    return resume and resume.step


@pytest.mark.parametrize("tracker", [True, False])
@pytest.mark.parametrize("layout", [*KNOWN.split(), "generic"])
def test_the_newest_by_number_is_taken(root, layout, tracker):
    save(root, 9, layout=layout, tracker=tracker)
    assert chosen(root) == 9
    save(root, 10, 100, layout=layout, tracker=tracker)
    assert chosen(root) == 100


@pytest.mark.parametrize("layout", KNOWN.split())
def test_a_save_cut_anywhere_is_skipped_with_no_tracker_to_help(root, layout):
    save(root, 10, layout=layout, tracker=False)
    for name, data in files(layout, 20).items():
        if name.endswith(("config.json", ".metadata")) and "fsdp" in layout:
            write(root, {name: data})  # Not needed to resume.
            continue
        for cut in b"", data[: len(data) // 2]:
            write(root, {name: cut})
            assert chosen(root) == 10, (name, cut)
        (root / name).unlink()
        assert chosen(root) == 10, name
        write(root, {name: data})
    assert chosen(root) == 20


@pytest.mark.parametrize("layout", ["fsdp", "fsdp-sft", "verl-megatron", "verl-megatron-2", "megatron-dist"])
def test_a_first_save_cut_between_files_is_not_taken(root, layout):
    last = {"fsdp": "extra_state_world_size_2_rank_1", "fsdp-sft": "extra_state_world_size_2_rank_1"}
    saved = files(layout, 10)
    for name, data in saved.items():
        assert chosen(root) is None, name
        write(root, {name: data})
        if last.get(layout, [*saved][-1]) in name:
            break
    assert chosen(root) == 10


@pytest.mark.parametrize("layout", KNOWN.split())
def test_the_tracker_does_not_excuse_a_lost_or_damaged_shard(root, layout):
    save(root, 10, 20, layout=layout)
    for name, data in files(layout, 20).items():
        if name.endswith((".distcp", ".safetensors", "rng.pt", "states.pt")) or "world_size" in name:
            for damage in (root / name).unlink, lambda: write(root, {name: data[:-1]}):  # noqa: B023
                damage()
                assert chosen(root) == 10, name
                write(root, {name: data})
    assert chosen(root) == 20


@pytest.mark.parametrize("layout", ["fsdp", "verl-megatron", "megatron", "deepspeed", "generic"])
def test_an_older_runs_step_above_the_tracker_does_not_count(root, layout):
    save(root, 20, 30, layout=layout)
    age(root, 3600)
    save(root, 10, layout=layout)
    decision = preview(root)
    assert (decision.resume.step, [one.step for one in decision.skipped]) == (10, [30, 20])


@pytest.mark.parametrize("text", [b"", b"\0\0", b"garbage", b"99", b"\xef\xbb\xbf20\r\n"])
def test_a_incomplete_or_stale_tracker_hides_nothing(root, text):
    save(root, 10, 20)
    (root / TRACKER).write_bytes(text)
    assert chosen(root) == 20


def test_a_whole_successor_counts_when_the_trackers_step_was_rotated_out(root):
    save(root, 20, 10)
    shutil.rmtree(root / "global_step_10/actor")
    assert chosen(root) == 20
    (root / "global_step_20/actor/optim_world_size_2_rank_1.pt").unlink()
    assert chosen(root) is None


def test_a_job_may_save_only_its_weights(root):
    write(root, {name: data for name, data in files("fsdp", 5).items() if "optim" not in name and "extra" not in name})
    write(root, {name: data for name, data in files("hf", 4).items() if not name.endswith((".pt", ".pth"))})
    assert chosen(root) == 5
    shutil.rmtree(root / "global_step_5")
    assert chosen(root) == 4


def test_what_people_leave_in_a_step_does_not_spoil_it(root):
    save(root, 10)
    write(root / "global_step_10", {"eval.log": b"", "actor/merged/model.safetensors": b"half", "._data.pt": b""})
    (root / "global_step_10/actor/up").symlink_to("..")
    assert chosen(root) == 10


@pytest.mark.parametrize("folder", ["global_step_3", "iter_0000003", "checkpoint-3", "global_step3"])
@pytest.mark.parametrize(
    ("contents", "counts"),
    [
        ({"state.json": b'{"step": 3}', "notes.txt": b"x", "DONE": b""}, True),
        ({"actor/weights.pt": b"a format of our own"}, True),
        ({"state.json": b'{"step": '}, False),
        ({"state.json": b"{}", "weights.dat": b""}, False),
        ({"state.json": b"{}", "weights.pt.tmp": b"x"}, False),
        ({"weights.ckpt": content("x.pt")[:-5]}, False),
        ({"w-00001-of-00002.safetensors": content(".safetensors")}, False),
        ({"w.index.json": b'{"weight_map": {"w": "w.bin"}}'}, False),
        ({"DONE": b""}, False),
        ({}, False),
    ],
)
def test_a_home_made_layout_needs_only_whole_files(root, folder, contents, counts):
    (root / folder).mkdir()
    write(root / folder, contents)
    assert chosen(root) == (3 if counts else None)


def test_a_series_of_bare_models_is_not_taken_for_incomplete_trainer_saves(root):
    write(root, {f"checkpoint-{step}/model.safetensors": content(".safetensors") for step in (1, 2)})
    assert preview(root).resume.layout == "generic"


def test_hf_state_must_be_of_its_own_step(root):
    save(root, 5, layout="hf")
    (root / "checkpoint-5").rename(root / "checkpoint-6")
    assert list(preview(root).skipped.values()) == ["trainer_state.json is of step 5"]


@given(st.sampled_from(["global_step_{}", "iter_{:07}", "checkpoint-{}", "global_step{}"]), st.integers(0, 10**9))
def test_names_give_their_step_and_near_misses_none(form, number):
    name = form.format(number)
    assert numbered(name)[0] == number
    assert [numbered(other) for other in (f"{name}.tmp", f"tmp-{name}", f"{name}_hf", f"{name}\n")] == [None] * 4


def test_the_command_shows_the_choice_and_changes_nothing(root, cli):
    save(root, 10)
    cut_short(root, 20)
    (root / TRACKER).write_text("")
    before = snapshot(root)
    shown = json.loads(cli("checkpoints", root.name, "--json").stdout)
    assert shown["resume"] == {"step": 10, "path": str(root / "global_step_10"), "layout": "verl-fsdp"}
    assert [(item["path"], item["reason"]) for item in shown["skipped"]] == [
        (str(root / "global_step_20"), "actor/model_world_size_2_rank_1.pt is missing")
    ]
    assert [line.split()[0] for line in cli("checkpoints", root).stdout.splitlines()] == [
        "resume",
        "skip",
        "would",
        "would",
    ]
    assert shown["operations"] == ["move global_step_20 to set-aside/", f"write '10' in {TRACKER}"]
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("path", "step"), [("/a/global_step_7/b/iter_0000120/", "120"), ("checkpoint-8/actor", "8"), ("a/release", "0")]
)
def test_the_command_prints_a_paths_step(cli, path, step):
    assert cli("checkpoints", "--step", path).stdout == f"{step}\n"


@pytest.mark.parametrize("words", [["--step", "ckpt"], ["absent"]])
def test_a_wrong_path_is_named(cli, words):
    done = cli("checkpoints", *words)
    assert (done.returncode, words[-1] in done.stderr, "Traceback" in done.stderr) == (2, True, False)
