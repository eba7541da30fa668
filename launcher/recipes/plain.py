"""Any trainer. The recipes for particular ones build on this."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.recipes.model import Problem, Step
from launcher.recipes.train_config import TrainConfig, is_hub_name
from launcher.yaml_edit import Keys, escape

RESUME_FLAG = "--resume_from_checkpoint"


class Recipe:
    """Knows only Hugging Face's `output_dir`; the trainer learns of a resume from RESUME_PATH."""

    engine = ""  # as Aura's files spell it
    section = ""  # where Aura's files keep the engine's settings
    save_key: Keys = ("output_dir",)
    input_keys: tuple[Keys, ...] = ()
    unused_key: Keys = ()  # a path that is written but not loaded

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.prefix: Keys = (self.section,) if isinstance(config.raw(self.section), dict) else ()

    @property
    def folder_flag(self) -> str | None:
        return self.config.flag("--output_dir", "--output-dir")

    @property
    def saves_to(self) -> Path | None:
        flag = self.folder_flag
        return self.config.absolute(flag) if flag else self.config.path(*self.prefix, *self.save_key)

    @property
    def start_over(self) -> bool:
        return False

    @property
    def initial_step(self) -> Step | None:
        """A checkpoint that the user's own settings resume from."""
        return None

    def inputs(self) -> Iterator[tuple[Keys, Path]]:
        """The weights and data that the trainer reads from this machine."""
        for keys in (self.prefix + keys for keys in self.input_keys):
            value = self.config.get(*keys)
            for text in value if isinstance(value, list) else [value]:
                is_local = isinstance(text, str) and not is_hub_name(text, self.config.cwd)
                if is_local and (path := self.config.absolute(text)):
                    yield keys, path

    def changes(self, folder: Path | None, resume: Step | None) -> dict[Keys, Any]:
        """What must differ from the user's settings, for the trainer to save in `folder` and begin at `resume`."""
        wanted = {self.save_key: folder, ("resume_from_checkpoint",): resume and resume.path}
        present = self.config.data
        return {keys: escape(str(path)) for keys, path in wanted.items() if path and keys[0] in present}

    def resume_arguments(self, resume: Step | None) -> list[str]:
        """A fixed --resume_from_checkpoint would take every restart back to the same old step."""
        fixed = re.search(r"checkpoint-\d+/?$", self.config.flag(RESUME_FLAG) or "")
        return [RESUME_FLAG, str(resume.path)] if resume and fixed else []

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        """`cards` counts each train node's. They are all 0 on hosts with only CPUs."""
        for keys, path in self.inputs():
            if not os.path.exists(must_exist(keys, path)):
                yield Problem(f"{self.config.name(*keys)}: {path} does not exist here", fatal=False, missing=True)


def must_exist(keys: Keys, path: Path) -> Path:
    """For one of a recipe's inputs. Megatron's datasets are named by a prefix."""
    return path.parent if keys[-1].endswith("data_path") else path
