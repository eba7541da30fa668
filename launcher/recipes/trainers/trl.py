"""TRL's command and scripts. The other trainers on HF Trainer build on this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoints.layouts import hf_trainer
from launcher.checkpoints.names import Search
from launcher.recipes.base import RESUME_FLAG, Recipe, is_on
from launcher.recipes.model import Changes, Edit, Problem, Start
from launcher.recipes.train_config import TrainConfig, command_place

METHODS = ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation")


class Trl(Recipe):
    name = "TRL"
    subfolders: tuple[str, ...] = ("",)

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        script = rf"trl[./]scripts[./]({'|'.join(METHODS)})(\.py)?"
        return bool(command_place(words, "trl", *METHODS) or command_place(words, script))

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        return command.absolute(command.flag("--config") or "")

    @property
    def default_folder(self) -> str | None:
        return "trainer_output" if self.is_described else None

    @property
    def is_described(self) -> bool:
        """All its settings are in sight, so one that is absent has its default."""
        named = self.named_file(self.config)
        return named == self.config.file if named else self.config.flag("--config") is None

    def setting(self, name: str) -> Any:
        flag = self.config.flag(f"--{name}")
        return self.config.get(name) if flag is None else flag

    def search(self, folder: Path) -> Search:
        return replace(super().search(folder), trainer=hf_trainer.NAME)

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = Edit()
        self.set_folder(edit, start.folder)
        if start.resume:
            self.set_flag(edit, RESUME_FLAG, str(start.resume.path))
        return edit

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        if is_on(self.setting("save_only_model")):
            yield Problem("save_only_model is on, so a resume begins with a new optimizer", fatal=False)
        if str(self.setting("save_strategy")).lower() in ("no", "false"):
            yield Problem("save_strategy turns saving off, so a restart would begin again", fatal=False)
