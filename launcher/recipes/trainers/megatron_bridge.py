"""Megatron-Bridge's recipes, which take `section.key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.checkpoints.names import Search
from launcher.recipes.base import HydraRecipe, is_on
from launcher.recipes.model import Start
from launcher.recipes.train_config import command_place
from launcher.yaml_edit import Keys, escape

# Each of its own recipes saves in NAME/checkpoints below this.
EXPERIMENTS = "nemo_experiments"
OWN_SETTING = re.compile(r"\+*(checkpoint\.(save|load|pretrained_checkpoint)|train\.train_iters)=")


class MegatronBridge(HydraRecipe):
    name = "Megatron-Bridge"
    folder_flags = ("--save_dir",)
    save_key = ("checkpoint", "save")

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, r"run_recipe\.py")) or any(map(OWN_SETTING.match, words))

    @property
    def folder_flag(self) -> str | None:
        return None if self.save_key in self.config.overrides else super().folder_flag

    @property
    def default_folder(self) -> str | None:
        return EXPERIMENTS if command_place(self.config.words, r"run_recipe\.py") else None

    def search(self, folder: Path) -> Search:
        return Search(folders=("*/checkpoints",) if self._is_default(folder) else ("",))

    def has_key(self, keys: Keys) -> bool:
        return True

    def changes(self, start: Start) -> dict[Keys, Any]:
        settings: dict[str, Any] = {}
        if start.folder and start.folder != self.saves_to:
            settings["save"] = escape(str(start.folder))
        if start.resume:
            settings |= {"load": escape(str(start.resume.path.parent)), "finetune": False}
            for part in ("optim", "rng"):
                is_saved = self.config.get("checkpoint", f"save_{part}")
                settings |= {f"load_{part}": True} if is_saved is None or is_on(is_saved) else {}
            settings |= {"ckpt_step": None} if self.config.get("checkpoint", "ckpt_step") is not None else {}
        return {("checkpoint", name): value for name, value in settings.items()}

    def _is_default(self, folder: Path) -> bool:
        return folder == self.config.absolute(EXPERIMENTS)
