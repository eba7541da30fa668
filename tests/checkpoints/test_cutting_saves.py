"""Each layout's save, cut at every file: the resume is never a cut save, an older one than need be, or step 0."""

import itertools
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoints.store import preview
from launcher.errors import LaunchError
from tests.checkpoints.saves import files, launch, save, trackers, write

LAYOUTS = """
    fsdp fsdp-separated fsdp-critic fsdp-sft verl-megatron verl-megatron-2 verl-megatron-fsdp megatron megatron-moe
    megatron-dist megatron-dcp bridge hf swift deepspeed openrlhf accelerate torchtitan lightning ray-train home-made
""".split()  # noqa: SIM905
# A resume reads none of these.
OPTIONAL = ("huggingface/config.json", "fsdp_config.json")


def cuts(layout, step):
    """Each state that a kill can leave, with whether all that a resume reads is there."""
    saved = [*files(layout, step).items()]
    for count, (name, data) in enumerate(saved):
        is_whole = all(later.endswith(OPTIONAL) for later, _ in saved[count:])
        for part in ({}, {name: b""}, {name: data[: len(data) // 2]}) if name[-4:] != "DONE" else ({},):
            yield dict(saved[:count]) | part, is_whole and not part


def remove(root, layout, step):
    for name in files(layout, step):
        (root / name).unlink()
    for folder in sorted((path for path in root.rglob("*") if path.is_dir()), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()


def whole_saves(root, layout, steps, *, tracker, rotation, store):
    tracker |= layout == "ray-train"  # without its list, its names give no step
    for count, step in enumerate(steps):
        save(root, step, layout=layout, tracker=False)
        write(root, trackers(layout, *steps[count * rotation : count + 1]) if tracker else {})
        if rotation and count:
            remove(root, layout, steps[count - 1])
        if store:
            assert store.look().step == step


@pytest.mark.parametrize(("tracker", "rotation"), [*itertools.product([True, False], repeat=2)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_save_gives_way_to_the_whole_one_before_it(root, layout, tracker, rotation):
    for number, (written, is_whole) in enumerate(cuts(layout, 30)):
        whole_saves(folder := root / str(number), layout, [10, 20], tracker=tracker, rotation=rotation, store=None)
        write(folder, written)
        assert preview(folder).resume.step == (30 if is_whole else 20), written.keys()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_save_after_a_rotation_that_went_first_stops_the_job(root, layout):
    """Nothing is left to resume from, and starting at step 0 would hide that."""
    for number, (written, is_whole) in enumerate(cuts(layout, 20)):
        store, _ = launch(folder := root / str(number))
        whole_saves(folder, layout, [10], tracker=True, rotation=True, store=store)
        remove(folder, layout, 10)
        write(folder, written)
        if is_whole:
            assert store.begin_attempt(1, None).step == 20
        else:
            with pytest.raises(LaunchError, match="had completed step 10"):
                store.begin_attempt(1, None)


@settings(max_examples=150)
@given(
    st.sampled_from(LAYOUTS),
    st.booleans(),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.booleans()), min_size=1, max_size=4),
)
def test_any_run_of_crashes_resumes_from_the_last_whole_save(tmp_path_factory, layout, tracker, rotation, crashes):
    root = tmp_path_factory.mktemp("job") / "saves"
    store, step = launch(root)[0], 10
    whole_saves(root, layout, [step], tracker=tracker, rotation=False, store=store)
    for attempt, (saves, cut, replaced) in enumerate(crashes, 1):
        for _ in range(saves):
            whole_saves(root, layout, [step, step := step + 10], tracker=tracker, rotation=rotation, store=None)
        written, _ = (unfinished := [one for one in cuts(layout, step + 10) if not one[1]])[cut % len(unfinished)]
        write(root, written)
        store, resume = launch(root, f"launch {attempt}") if replaced else (store, store.begin_attempt(attempt, None))
        assert resume.step == step
        assert not [name for name in written if (root / name).exists()]
    shutil.rmtree(root)
