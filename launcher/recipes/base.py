"""What a recipe is. As it stands, it serves any trainer."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from launcher.checkpoints.names import Search
from launcher.recipes import hydra
from launcher.recipes.model import Changes, Edit, Problem, Start, Step
from launcher.recipes.shell_syntax import UNKNOWN
from launcher.recipes.train_config import TrainConfig, is_hub_name, is_within
from launcher.settings import Settings
from launcher.yaml_edit import Document, Keys, escape

RESUME_FLAG = "--resume_from_checkpoint"


class Recipe:
    """Knows only Hugging Face's `output_dir`; the trainer learns of a resume from RESUME_PATH, or from the hook."""

    name = ""  # the trainer's, where it is known
    folder_flags: tuple[str, ...] = ("--output_dir",)
    save_key: Keys = ("output_dir",)
    input_keys: tuple[Keys, ...] = ()
    unused_key: Keys = ()  # a path that is written but not loaded
    subfolders: tuple[str, ...] = ()  # Search.folders, counted from the trainer's own folder
    edits_its_file = False  # the YAML that its command names is copied, and the copy is named in its place
    minds_epochs = False  # a save that ends an epoch is resumed in another way

    # For the trainers that Aura runs.
    engine = ""  # as its files spell it
    section = ""  # where they keep the engine's settings
    monitor = ""  # the monitor_cmd that selects it
    aura_sources: tuple[str, ...] = ()
    aura_image_folders: tuple[str, ...] = ()
    reads_runtime_env = False
    lacking_modes: tuple[str, ...] = ()
    sends_weights = False  # of a resumed step, to the inference servers
    has_merger = False  # verl's, which makes weights that vLLM can load

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.prefix: Keys = (self.section,) if isinstance(config.raw(self.section), dict) else ()

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        """Whether this command starts the trainer."""
        return False

    @classmethod
    def reads(cls, config: TrainConfig) -> bool:
        """Whether these settings are the trainer's, whatever the command."""
        return False

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        """The YAML that the command tells it to read."""
        return None

    @property
    def folder_flag(self) -> str | None:
        return self.config.flag(*self.folder_flags)

    @property
    def default_folder(self) -> str | None:
        return None

    @property
    def saves_to(self) -> Path | None:
        if flag := self.folder_flag:
            return self.config.absolute(flag)
        if self.config.raw(*self.prefix, *self.save_key) is not None:
            return self.config.path(*self.prefix, *self.save_key)
        return self.config.absolute(self.default_folder or "")

    @property
    def start_over(self) -> bool:
        return False

    @property
    def initial_step(self) -> Step | None:
        """A checkpoint that the user's own settings resume from."""
        return None

    def initial_weights(self) -> list[Path]:
        """Those that may lie among its saves, and are named like one."""
        return []

    def search(self, folder: Path) -> Search:
        """Where the saves lie, when `folder` is the job's."""
        own = self.saves_to
        if not self.subfolders or (own and own != folder and is_within(folder, own)):
            return Search()
        below = os.path.relpath(own.resolve(), folder.resolve()) if own and self.keeps_its_folder(folder) else ""
        paths = (os.path.normpath(os.path.join(re.sub(r"([*?[])", r"[\1]", below), glob)) for glob in self.subfolders)
        return Search(folders=tuple("" if path == "." else path for path in paths))

    def keeps_its_folder(self, folder: Path) -> bool:
        """The job's folder may hold the trainer's, or be a part of it."""
        own = self.saves_to
        return bool(own and (is_within(own, folder) or is_within(folder, own)))

    def inputs(self) -> Iterator[tuple[Keys, Path]]:
        """The weights and data that the trainer reads from this machine."""
        for keys in (self.prefix + keys for keys in self.input_keys):
            value = self.config.get(*keys)
            for text in value if isinstance(value, list) else [value]:
                is_local = isinstance(text, str) and not is_hub_name(text, self.config.cwd)
                if is_local and (path := self.config.absolute(text)):
                    yield keys, path

    def protected(self, folder: Path | None) -> list[Path]:
        """What it loads: its known inputs, and whatever else it names inside the checkpoint folder."""
        named = self.config.paths(but=self.unused_key) if folder else []
        paths = [path for path in named if folder and is_within(path, folder) and not is_within(folder, path)]
        paths += [path for _, path in self.inputs()]
        return [*paths, *([self.initial_step.path] if self.initial_step else [])]

    def changes(self, start: Start) -> dict[Keys, Any]:
        """What must differ from the user's YAML, for the trainer to save and begin as `start` says."""
        if self.name:
            return {}
        wanted = {self.save_key: start.folder, ("resume_from_checkpoint",): start.resume and start.resume.path}
        return {keys: escape(str(path)) for keys, path in wanted.items() if path and keys[0] in self.config.data}

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        """What must differ in its command. `reads_copy` says that it reads the YAML with `changes` made."""
        edit = Edit()
        # A fixed checkpoint would take every restart back to the same old step.
        if start.resume and re.search(r"checkpoint-\d+/?$", self.config.flag(RESUME_FLAG) or ""):
            self.set_flag(edit, RESUME_FLAG, str(start.resume.path))
        return edit

    def inherited_changes(self) -> Iterator[tuple[str, Document, dict[Keys, Any]]]:
        """To the files that its YAML inherits from, each with the name for its copy."""
        yield from ()

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        """`cards` counts each train node's. They are all 0 on hosts with only CPUs."""
        for keys, path in self.inputs():
            if not os.path.exists(must_exist(keys, path)):
                yield Problem(f"{self.config.name(*keys)}: {path} does not exist here", fatal=False, missing=True)

    def own_program(self, root: Path) -> tuple[str, ...]:
        """The arguments for Python that run it without Aura."""
        return ()

    def aura_variables(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        return {}

    def set_flag(self, edit: Edit, name: str, value: str) -> None:
        """The last of two uses counts, so the user's words stay."""
        if self.config.flag(name) != value:
            edit.append += [name, value]

    def drop_flags(self, edit: Edit, *names: str) -> None:
        """With their values. What only the shell knows may hold further flags, so it stays."""
        for flag, *values in self.config.flag_places(*names):
            known = takewhile(lambda place: not self.config.words[place].startswith(UNKNOWN), values[1:])
            edit.words |= dict.fromkeys([flag, *values[:1], *known])

    def drop_switches(self, edit: Edit, *names: str) -> None:
        edit.words |= dict.fromkeys(places[0] for places in self.config.flag_places(*names))

    def set_folder(self, edit: Edit, folder: Path | None) -> None:
        if folder and not self.keeps_its_folder(folder):
            written = (name for name in self.folder_flags if self.config.flag(name) is not None)
            self.set_flag(edit, next(written, self.folder_flags[0]), str(folder))


class HydraRecipe(Recipe):
    """A change that the YAML copy cannot deliver goes last on the command line."""

    folder_flags: tuple[str, ...] = ()
    subfolders = ("",)

    def keeps_its_folder(self, folder: Path) -> bool:
        return False

    def has_key(self, keys: Keys) -> bool:
        """Hydra refuses a plain override of a key that its files lack."""
        return False

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        config = self.config
        is_hydra = self.runs(config.words) or any(map(hydra.CONFIG_FLAG.match, config.words))
        is_lost = not config.document or (
            (is_hydra or reads_copy) and not (reads_copy and hydra.has_last_word(config.document))
        )
        overrides = [
            hydra.override(keys, value, exists=self.has_key(keys))
            for keys, value in changes.items()
            if (is_lost or keys in config.overrides) and config.overrides.get(keys, ...) != value
        ]
        return Edit(append=overrides)


def must_exist(keys: Keys, path: Path) -> Path:
    """For one of a recipe's inputs. Megatron's datasets are named by a prefix."""
    return path.parent if keys[-1].endswith("data_path") else path


def is_on(value: object) -> bool:
    """A flag with no value is on."""
    return str(value).lower() in ("", "true", "1", "yes", "y", "t")
