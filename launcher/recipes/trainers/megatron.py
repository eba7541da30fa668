"""Megatron-LM's training scripts."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.checkpoints.layouts.megatron import RELEASE
from launcher.recipes.base import Recipe
from launcher.recipes.model import Changes, Edit, Problem, Start
from launcher.recipes.train_config import command_place, is_within

SCRIPT = r"(pretrain|posttrain|finetune)_\w+\.py"
OWN_FLAG = re.compile(
    r"--(micro-batch-size|train-iters|train-samples|no-load-optim|seq-length|(tensor|pipeline)-model-parallel-size)(=|$)"
)
# What converters write, and what a job that loads its own folder begins with.
INITIAL_NAMES = (RELEASE, "iter_0000001", "iter_0000000")


def initial_weights(load: Path | None, save: Path | None) -> list[Path]:
    is_shared = load and save and is_within(load, save) and is_within(save, load)
    return [load / name for name in INITIAL_NAMES] if load and is_shared else []


class Megatron(Recipe):
    name = "Megatron-LM"
    folder_flags = ("--save",)
    save_key = ("save",)
    subfolders = ("",)

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        saves = any(re.match("--save(=|$)", word) for word in words)
        is_script = command_place(words, SCRIPT) and any(
            word.startswith(("--load", "--save-interval")) for word in words
        )
        # Other trainers share a flag or so.
        own_flags = {found[1] for found in map(OWN_FLAG.match, words) if found}
        return saves and bool(is_script or len(own_flags) >= (1 if command_place(words, SCRIPT) else 2))

    @property
    def load(self) -> Path | None:
        return self.config.absolute(self.config.flag("--load") or "")

    def has(self, flag: str) -> bool:
        return self.config.flag(flag) is not None

    def initial_weights(self) -> list[Path]:
        return initial_weights(self.load, self.saves_to) if self.has("--finetune") else []

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = Edit()
        self.set_folder(edit, start.folder)
        if start.resume:
            # It takes the step from the folder's tracker.
            self.load_from(edit, start.resume.path.parent)
            unloaded = (f"--no-load-{part}" for part in ("optim", "rng") if not self.has(f"--no-save-{part}"))
            # Each takes the step, the optimizer or the data position from somewhere other than the checkpoint.
            self.drop_switches(edit, "--finetune", "--load-main-params-from-ckpt", *unloaded)
            self.drop_flags(edit, "--ckpt-step", "--override-ckpt-iteration")
        return edit

    def load_from(self, edit: Edit, folder: Path) -> None:
        if not self.load or os.path.realpath(self.load) != os.path.realpath(folder):
            self.drop_flags(edit, "--load")
            edit.append += ["--load", str(folder)]

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        if self.has("--no-save-optim"):
            yield Problem("--no-save-optim is given, so a resume begins with a new optimizer", fatal=False)
