"""torchtitan, which resumes by itself from the newest `step-N` in its folder. Its flags differ with each release."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.recipes.base import Recipe
from launcher.recipes.model import Changes, Edit, Start
from launcher.recipes.train_config import command_place

IN_TOML = re.compile(r"""^\s*dump_folder\s*=\s*["']([^"'\n]+)["']""", re.MULTILINE)


class Torchtitan(Recipe):
    name = "torchtitan"
    folder_flags = ("--output-dir", "--dump_folder", "--job.dump_folder")
    save_key = ("dump_folder",)
    subfolders = ("*",)

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, r"torchtitan[./]train(\.py)?"))

    @property
    def default_folder(self) -> str | None:
        if (toml := self.config.flag("--job.config_file")) is None:
            return "outputs"
        with contextlib.suppress(OSError, ValueError):
            found = IN_TOML.search((self.config.cwd / toml).read_text())
            return found[1] if found else "outputs"
        return None

    def initial_weights(self) -> list[Path]:
        """Its seed checkpoint."""
        folder = self.saves_to
        return [folder / (self.config.flag("--checkpoint.folder") or "checkpoint") / "step-0"] if folder else []

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = Edit()
        if self.folder_flag or self.config.flag("--job.config_file") is None:
            self.set_folder(edit, start.folder)
        elif start.folder and not self.keeps_its_folder(start.folder):
            self.set_flag(edit, "--job.dump_folder", str(start.folder))
        if start.resume:
            self.drop_flags(edit, "--checkpoint.exclude_from_loading")
            for name in ("--resume-step", "--checkpoint.load_step"):
                if self.config.flag(name) is not None:
                    self.set_flag(edit, name, str(start.resume.number))
        return edit
