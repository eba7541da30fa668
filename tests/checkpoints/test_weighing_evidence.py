"""Whole saves that a rule would reject, and incomplete ones that look whole."""

import json
import shutil
import subprocess

import pytest

from launcher.checkpoints.layouts.verl import DATA_PARALLEL_SFT
from launcher.checkpoints.names import Search
from launcher.checkpoints.store import preview
from launcher.errors import LaunchError
from tests.checkpoints.saves import TRACKER, content, files, launch, save, snapshot, train, visible, write


def chosen(root):
    resume = preview(root).resume
    return resume and resume.step


def put(folder, *names, **state):
    write(folder, {name: content(name, **state) for name in names})


def hf_save(root, step, ranks, **state):
    put(root / f"checkpoint-{step}", "model.safetensors", "optimizer.pt", *(f"rng_state_{n}.pth" for n in range(ranks)))
    put(root / f"checkpoint-{step}", "training_args.bin", **state)
    write(root / f"checkpoint-{step}", {"trainer_state.json": b'{"global_step": %d}' % step})


def zero_save(root, step, ranks, **state):
    put(root / f"global_step{step}", *(f"zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in range(ranks)))
    put(root / f"global_step{step}", "mp_rank_00_model_states.pt", **state)
    write(root, {"latest": b"global_step%d" % step})


@pytest.mark.parametrize("tracker", [True, False])
@pytest.mark.parametrize(
    "folders",
    [
        [f"{e % 2:02}_{p:03}_{e:03}" for p in range(2) for e in range(8)],
        [f"{t:02}_{t % 2:03}" for t in range(4)],
        [f"{t:02}_{e:03}" for t in range(2) for e in range(4)],
    ],
    ids=["TP 2, PP 2, EP 8", "TP 4, EP 2", "a full grid"],
)
def test_a_mixture_of_experts_needs_no_full_grid(root, folders, tracker):
    put(root / "iter_0000010", *(f"mp_rank_{folder}/model_optim_rng.pt" for folder in folders))
    write(root, {TRACKER: b"10"} if tracker else {})
    assert chosen(root) == 10


@pytest.mark.parametrize("tracker", [True, False])
def test_megatrons_torch_formats_end_without_metadata_json(root, tracker):
    save(root, 10, layout="megatron-dcp", tracker=tracker)
    assert chosen(root) == 10


def test_an_index_outweighs_the_numbering_of_its_shards(root):
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2)]
    save(root, 10, layout="verl-megatron")
    put(folder := root / "global_step_10/actor/huggingface", *names)
    assert chosen(root) is None
    write(folder, {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(names))}).encode()})
    assert chosen(root) == 10


@pytest.mark.parametrize(
    ("extra", "watched"), [({}, True), ({}, False), ({"train.log": b""}, False), ({"notes.txt": b""}, True)]
)
def test_a_trainers_only_save_of_bare_weights_is_resumed(root, extra, watched):
    store, _ = launch(root)
    for step in 10, 20:
        shutil.rmtree(root / "checkpoint-10", ignore_errors=True)
        put(root / f"checkpoint-{step}", "config.json", "model.safetensors")
        write(root / f"checkpoint-{step}", extra)
        if watched:
            store.look()
    assert store.begin_attempt(1, None).step == 20


def test_a_lone_save_that_only_a_rule_of_ours_rejects_stops_the_job_and_stays(root):
    store, _ = launch(root)
    write(root / "step_10", {"weights.dat": b"1", "extra.dat": b""})
    with pytest.raises(LaunchError, match=r"extra\.dat is empty"):
        store.begin_attempt(1, None)
    assert visible(root) == ["step_10"]


def test_the_same_files_are_a_cut_save_where_the_trainer_is_known_to_be_hugging_faces(root):
    store, _ = launch(root, search=Search(trainer="hf-trainer"))
    put(root / "checkpoint-10", "config.json", "model.safetensors")
    assert store.begin_attempt(1, None) is None


def test_a_first_save_is_dropped_once_its_own_trainer_misses_the_rest_of_it(root):
    store, _ = launch(root)
    put(root / "checkpoint-10", "config.json", "model.safetensors")
    assert store.begin_attempt(1, store.look().step).step == 10
    store.note_failure("FileNotFoundError: 'saves/checkpoint-10/typo.bin'", "1", stepped=False)
    assert store.begin_attempt(2, 10).step == 10
    store.note_failure("FileNotFoundError: 'saves/checkpoint-10/trainer_state.json'", "2", stepped=False)
    assert store.begin_attempt(3, 10) is None
    assert visible(root / "set-aside") == ["checkpoint-10"]


@pytest.mark.parametrize(("reached", "resumed"), [(9, None), (10, None), (11, 10), (None, 10)])
@pytest.mark.parametrize(
    ("name", "written", "missed"),
    [
        ("step-10", "weights.pt", "my-state.json"),
        ("iter_0000010", "mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"),
    ],
)
def test_a_first_save_is_dropped_for_any_missing_file_if_no_later_step_was_printed(
    root, name, written, missed, reached, resumed
):
    store, _ = launch(root)
    put(root / name, written)
    assert store.begin_attempt(1, store.look().step).step == 10
    for error in f"KeyError: missing key in {root}/{name}/{written}", f"PermissionError: '{root}/{name}/lock'":
        store.note_failure(error, error, stepped=False, reached=reached)
        assert store.begin_attempt(2, 10).step == 10
    store.note_failure(f"FileNotFoundError: '{root}/{name}/{missed}'", "2", stepped=False, reached=reached)
    resume = store.begin_attempt(3, 10)
    assert (resume and resume.step) == resumed
    assert (root / ("" if resumed else "set-aside") / name / written).exists()


@pytest.mark.parametrize(
    "contents",
    [
        ["iter_0000010/mp_rank_00/model_optim_rng.pt", "iter_0000010/mp_rank_02/model_optim_rng.pt"],
        ["global_step_10/actor/fsdp_config.json", "global_step_10/actor/new_format.pt", "global_step_10/data.pt"],
        ["global_step_10/actor/model_world_size_1_rank_0.pt"],
    ],
)
def test_a_rule_that_rejects_every_save_yields_to_the_trainers_commit(root, contents):
    put(root, *contents)
    write(root, {TRACKER: b"10"})
    assert chosen(root) == 10


@pytest.mark.parametrize("writer", [hf_save, zero_save])
def test_the_first_save_on_fewer_ranks_is_whole(root, writer):
    writer(root, 10, 8)
    store, _ = launch(root)
    writer(root, 20, 4)
    assert store.begin_attempt(1, None).step == 20
    writer(root, 30, 4)
    writer(root, 40, 2)  # within one attempt, that is half the ranks dying
    assert store.begin_attempt(2, None).step == 30
    writer(root, 40, 3)
    assert store.begin_attempt(3, None).step == 30


@pytest.mark.parametrize(("writer", "key"), [(hf_save, "num_processes"), (zero_save, "dp_world_size")])
def test_a_save_that_says_how_many_ranks_wrote_it_is_held_to_that(root, writer, key):
    writer(root, 10, 4, **{key: 8})
    assert chosen(root) is None
    writer(root, 10, 8, **{key: 8})
    writer(root, 20, 4, **{key: 8})
    assert chosen(root) == 10
    writer(root, 30, 7, **{key: 7})
    assert chosen(root) == 30


@pytest.mark.parametrize("layout", ["verl-megatron", "megatron-dist", "fsdp", "generic"])
def test_whole_saves_above_a_tracker_that_has_stopped_count(root, layout):
    save(root, 10, layout=layout)
    save(root, 20, 30, layout=layout, tracker=False)
    assert launch(root)[1].step == 30
    assert "set-aside" not in visible(root)


@pytest.mark.parametrize("layout", ["verl-megatron", "generic"])
def test_a_folder_copied_without_its_record_keeps_its_newest_step(root, layout):
    save(root, 90, layout=layout, tracker=False)
    launch(root)
    save(root, 100, layout=layout, tracker=False)
    subprocess.run("mkdir copy && cp -r saves/* copy", shell=True, cwd=root.parent, check=True)
    assert launch(root.with_name("copy"))[1].step == 100


def test_a_rotated_step_of_verls_async_modes_holds_no_weights(root):
    save(root, 20, layout="fsdp", tracker=False)
    put(root / "global_step_10", "data.pt", "transfer_queue/metadata.json", "transfer_queue/controller_state.pkl")
    write(root, {TRACKER: b"10"})
    put(root / "global_step_20", "transfer_queue/metadata.json")
    assert chosen(root) == 20
    shutil.rmtree(root / "global_step_20")
    assert chosen(root) is None


@pytest.mark.parametrize("folder", ["checkpoint-20", "iter_0000020", "global_step_20", "step-20"])
@pytest.mark.parametrize("name", ["args.json", "metadata.json"])
def test_what_a_trainer_writes_first_is_no_save(root, folder, name):
    put(root / folder, name)
    write(root, {TRACKER: b"20"})
    assert list(preview(root).skipped.values()) == ["it holds no weights"]


def test_hugging_faces_sign_of_an_unfinished_save_is_heeded(root):
    save(root, 10, 20, layout="hf")
    write(root, {"checkpoint-20/checkpoint-is-incomplete.txt": b"It is still being written."})
    assert chosen(root) == 10


@pytest.mark.parametrize("marker", ["DONE", ".complete", "_SUCCESS", "saved.marker"])
def test_a_marker_that_earlier_saves_have_is_needed(root, marker):
    for step in 10, 20:
        put(root / f"step_{step}", "model.pt")
        write(root, {f"step_{step}/{marker}": b""})
    put(root / "step_30", "model.pt")
    assert chosen(root) == 20


def test_what_people_left_in_an_earlier_save_is_not_needed(root):
    put(root / "step_10", "model.pt", "merged/model.safetensors", "eval_results.json", "run.log")
    put(root / "step_20", "model.pt")
    assert chosen(root) == 20


@pytest.mark.parametrize("lost", ["data_1.pt", "optim_*"])
def test_verls_sft_tracker_does_not_vouch_for_every_rank(root, lost):
    for step in 10, 20:
        save(root, step, layout="fsdp-sft")
        put(root / f"global_step_{step}", "data_1.pt")
    for path in (root / "global_step_20").glob(lost):
        path.unlink()
    assert chosen(root) == 10


def test_a_first_save_of_verls_sft_needs_every_ranks_data_where_each_has_its_own(root):
    store, _ = launch(root, search=Search(trainer=DATA_PARALLEL_SFT))
    save(root, 10, layout="fsdp-sft")
    assert store.look().step is None
    put(root / "global_step_10", "data_1.pt")
    assert store.look().step == 10


def test_a_critics_saves_are_judged_and_moved_with_the_actors(root):
    search = Search(folders=("",), companions=(str(critic := root.with_name("critic")),))
    store = train(root, 10, 20, layout="megatron", search=search)
    save(critic, 10, layout="megatron")
    write(critic, dict([*files("megatron", 20).items()][:2]))
    assert store.begin_attempt(1, None).step == 10
    assert visible(root) == visible(critic) == ["iter_0000010", TRACKER, "set-aside"]
    assert (root / TRACKER).read_text() == (critic / TRACKER).read_text() == "10"


def test_bridges_own_pointer_follows_a_roll_back_and_goes_with_a_new_job(root):
    train(root, 10, 20, layout="bridge")
    launch(root, "second", resume_from="10")
    assert snapshot(root)["latest_train_state.pt"] == snapshot(root)["iter_0000010/train_state.pt"]
    launch(root, "third", fresh=True)
    assert visible(root) == ["set-aside"]


def test_weights_that_were_merged_into_an_earlier_save_are_not_needed(root):
    save(root, 10, 20)
    put(root / "global_step_10", "actor/huggingface/model.safetensors")
    assert chosen(root) == 20


def test_a_committed_save_may_be_in_another_format(root):
    save(root, 10, layout="megatron")
    save(root, 20, layout="megatron-dist")
    assert chosen(root) == 20


def test_a_shape_that_the_trainer_keeps_to_takes_the_place_of_a_rotated_one(root):
    store, _ = launch(root)
    for step, names in (10, ["model.pt", "ema.pt"]), (20, ["model.pt"]), (30, ["model.pt"]):
        put(root / f"step_{step}", *names)
        shutil.rmtree(root / f"step_{step - 10}", ignore_errors=True)
        store.look()
    assert store.begin_attempt(1, None).step == 30


def test_a_tracker_that_stopped_long_ago_still_vouches_for_the_kinds_that_a_job_saves(root):
    put(root, *(f"global_step_{step}/actor/model_world_size_1_rank_0.pt" for step in range(1, 7)))
    write(root, {TRACKER: b"1"})
    assert chosen(root) == 6


def test_each_disk_that_held_a_whole_save_needs_the_next(root, tmp_path):
    for disk in root, tmp_path / "peer":
        save(disk, 10, 20, layout="hf")
    (tmp_path / "peer/checkpoint-20/optimizer.pt").unlink()
    assert launch(root, peers=[tmp_path / "peer"])[1].step == 10
