"""OpenRLHF, which loads DeepSpeed's `latest` only when it is asked to. Its newer flags have a dot."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.checkpoints.names import Search
from launcher.recipes.base import Recipe
from launcher.recipes.model import Changes, Edit, Problem, Start
from launcher.recipes.train_config import TrainConfig, command_place

MODULE = r"openrlhf[./]cli[./]train_(\w+)(\.py)?"


class OpenRlhf(Recipe):
    name = "OpenRLHF"
    save_key = ("ckpt_path",)
    subfolders = ("", "_actor")

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._has_dots = any(re.match(r"--[a-z]+\.[a-z]", word) for word in config.words)
        self.folder_flags = ("--ckpt.path",) if self._has_dots else ("--ckpt_path",)

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, MODULE))

    @property
    def default_folder(self) -> str | None:
        return next(
            (f"ckpt/checkpoints_{found[1]}" for word in self.config.words if (found := re.search(MODULE, word))), None
        )

    def search(self, folder: Path) -> Search:
        return replace(super().search(folder), exclusive=True)

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = Edit()
        self.set_folder(edit, start.folder)
        load = "--ckpt.load_enable" if self._has_dots else "--load_checkpoint"
        if start.resume and self.config.flag(load) is None:
            edit.append.append(load)
        return edit

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        flag = self.config.flag
        if (
            flag("--ckpt.save_steps", "--save_steps") in (None, "-1")
            or flag("--ckpt.disable_ds", "--disable_ds_ckpt") == ""
        ):
            yield Problem("OpenRLHF's flags turn its checkpoints off, so a restart would begin again", fatal=False)
