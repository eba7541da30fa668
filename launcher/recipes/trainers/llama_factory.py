"""LLaMA-Factory, with a YAML and `key=value` overrides, or with flags."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.recipes.base import is_on
from launcher.recipes.model import Changes, Edit, Problem, Start
from launcher.recipes.shell_syntax import UNKNOWN
from launcher.recipes.train_config import TrainConfig, command_place
from launcher.recipes.trainers.trl import Trl
from launcher.yaml_edit import Keys, escape


def _first_argument(words: Sequence[str]) -> int | None:
    return command_place(words, r"llamafactory-cli|lmf|llamafactory\.cli", "train") or command_place(
        words, r"llamafactory/launcher\.py"
    )


class LlamaFactory(Trl):
    name = "LLaMA-Factory"
    edits_its_file = True

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(_first_argument(words))

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        first = [*command.words, ""][_first_argument(command.words) or 0]
        return command.absolute(first) if first.endswith((".yaml", ".yml")) else None

    @property
    def folder_flag(self) -> str | None:
        return self._overrides.get("output_dir") or super().folder_flag

    @property
    def default_folder(self) -> str | None:
        return None

    def setting(self, name: str) -> Any:
        return self._overrides.get(name, super().setting(name))

    def changes(self, start: Start) -> dict[Keys, Any]:
        changes: dict[Keys, Any] = {}
        if start.folder and not self.keeps_its_folder(start.folder):
            changes["output_dir",] = escape(str(start.folder))
        if start.resume and self.setting("resume_from_checkpoint") != str(start.resume.path):
            changes["resume_from_checkpoint",] = escape(str(start.resume.path))
        if start.resume and is_on(self.setting("overwrite_output_dir")):
            changes["overwrite_output_dir",] = False
        return changes

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        place = _first_argument(self.config.words) or 0
        first = [*self.config.words, "--"][place]
        if first.startswith("-"):
            return super().edit(start, changes, reads_copy=reads_copy)
        edit = Edit()
        has_copy = self.config.file and self.named_file(self.config) == self.config.file and UNKNOWN not in first
        if changes and has_copy and self.config.file and not reads_copy:
            edit.words[place] = str(start.scratch / f"{self.config.file.stem}.yaml")
        for (name,), value in changes.items():
            if name in self._overrides or not has_copy:
                edit.append.append(f"{name}={json.dumps(value, ensure_ascii=False)}")
        return edit

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        yield from super().problems(cards)
        if self.setting("stage") == "ppo":
            yield Problem("LLaMA-Factory cannot resume the stage ppo, so a failure will end the job", fatal=False)

    @property
    def _overrides(self) -> dict[str, str]:
        pairs = (word.partition("=") for word in self.config.words[_first_argument(self.config.words) :])
        return {name: value.strip("\"'") for name, equals, value in pairs if equals and name.isidentifier()}
