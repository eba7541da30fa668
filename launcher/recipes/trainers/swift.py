"""ms-swift, which saves in a new vN-DATE folder at each start."""

import re
from collections.abc import Sequence
from pathlib import Path

from launcher.recipes.base import is_on
from launcher.recipes.model import Changes, Edit, Start
from launcher.recipes.train_config import TrainConfig, command_place
from launcher.recipes.trainers.trl import Trl


def _first_argument(words: Sequence[str]) -> int | None:
    return command_place(words, "swift", "sft", "pt", "rlhf") or command_place(
        words, r"swift[./]cli[./](sft|pt|rlhf)(\.py)?"
    )


class Swift(Trl):
    name = "ms-swift"
    subfolders = ("", "v[0-9]*")

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(_first_argument(words))

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        first = [*command.words, ""][_first_argument(command.words) or 0]
        return super().named_file(command) if first.startswith("-") else command.absolute(first)

    @property
    def default_folder(self) -> str | None:
        model = str(self.setting("model") or "").rstrip("/")
        is_plain = self.is_described and model and not re.search("/snapshots/|___", model)
        return f"output/{model.rpartition('/')[2]}" if is_plain else None

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = super().edit(start, changes, reads_copy=reads_copy)
        # They are for beginning from another job's checkpoint: no optimizer, and with both, step 0.
        for name in ("resume_only_model", "ignore_data_skip"):
            if start.resume and is_on(self.setting("resume_only_model")) and is_on(self.setting(name)):
                self.set_flag(edit, f"--{name}", "false")
        return edit
