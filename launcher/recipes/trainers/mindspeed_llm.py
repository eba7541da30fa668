"""MindSpeed-LLM: Megatron with conversion, LoRA and DPO of its own, and a second back end on FSDP2."""

import re
from collections.abc import Sequence
from pathlib import Path

from launcher.checkpoints.layouts.megatron import RELEASE, TRACKER
from launcher.recipes.base import Recipe
from launcher.recipes.model import Changes, Edit, Start
from launcher.recipes.train_config import TrainConfig, command_place
from launcher.recipes.trainers.megatron import Megatron

OWN_FLAG = re.compile(r"--(stage|lora-\w+|enable-hf2mg-convert|is-instruction-dataset|tokenizer-name-or-path)\b")


def frozen_copy(edit: Edit, initial: Sequence[Path], folder: Path) -> Path | None:
    """A folder whose tracker names the initial weights for good, where their own moves on with the training."""
    if weights := next(filter(Path.is_dir, initial), None):
        edit.links[folder / weights.name] = weights
        edit.files[folder / TRACKER.name] = RELEASE if weights.name == RELEASE else str(int(weights.name[5:]))
        return folder
    return None


class MindSpeedLlm(Megatron):
    name = "MindSpeed-LLM"

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return super().runs(words) and any(map(OWN_FLAG.match, words))

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = super().edit(start, changes, reads_copy=reads_copy)
        if not start.resume or not self.load:
            return edit
        is_moved = "--load" in edit.append
        if is_moved and self.has("--enable-hf2mg-convert"):
            # It would look for Hugging Face's files in the folder that it now loads.
            self.drop_switches(edit, "--enable-hf2mg-convert")
            if self.has("--enable-mg2hf-convert") and not self.has("--hf-cfg-dir"):
                self.set_flag(edit, "--hf-cfg-dir", str(self.load))
        if self.config.flag("--stage") == "dpo" and not self.has("--ref-model"):
            # The reference model follows --load, and must stay the initial one.
            reference = (
                self.load if is_moved else frozen_copy(edit, self.initial_weights(), start.scratch / "reference")
            )
            edit.append += ["--ref-model", str(reference)] if reference else []
        return edit

    def load_from(self, edit: Edit, folder: Path) -> None:
        """With the filter a save holds only the adapter, which is laid over the base model."""
        if self.has("--lora-ckpt-filter"):
            return self.set_flag(edit, "--lora-load", str(folder))
        self.drop_flags(edit, "--lora-load")
        return super().load_from(edit, folder)


class MindSpeedFsdp(Recipe):
    name = "MindSpeed-LLM"
    folder_flags = ("--training.output_dir",)
    save_key = ("training", "output_dir")
    subfolders = ("checkpoints",)

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, r"train_fsdp2\.py"))

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        first = [*command.words, ""][command_place(command.words, r"train_fsdp2\.py") or 0]
        return command.absolute(first) if first.endswith((".yaml", ".yml")) else None

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = Edit()
        self.set_folder(edit, start.folder)
        if start.resume:
            self.set_flag(edit, "--training.resume_from_checkpoint", str(start.resume.path))
        return edit
