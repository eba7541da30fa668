"""The job's trainer: its recipe, and its command with the recipe's changes in it."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError
from launcher.recipes import aura, hydra
from launcher.recipes.base import Recipe
from launcher.recipes.model import Edit, Problem, Start
from launcher.recipes.shell import INTERPRETER, Line
from launcher.recipes.train_config import TrainConfig
from launcher.recipes.trainers import MONITORS, find_recipe, is_known
from launcher.settings import Settings
from launcher.yaml_edit import Keys


@dataclass(frozen=True)
class Trainer:
    """The command is `line` or `program`, then `arguments`. With no trainer, all three are empty."""

    recipe: Recipe
    arguments: tuple[str, ...]
    file: Path | None  # that train_config_name names
    line: Line | None = None
    program: tuple[str, ...] = ()
    script: Path | None = None  # the file that `program` runs
    built_in: bool = False
    own_script: bool = False

    @property
    def exists(self) -> bool:
        return bool(self.line or self.program or self.arguments)

    @property
    def saves_to(self) -> Path | None:
        return self.recipe.saves_to if not self.line or self.line.names_its_folder else None

    @property
    def is_direct(self) -> bool:
        """The command is one Python program, and not a script or a line that runs some."""
        if self.line:
            return self.line.is_direct
        first = os.path.basename([*self.arguments, ""][0])
        return self.built_in or (
            not self.program and bool(INTERPRETER.fullmatch(first) or is_known(self.arguments[:2]))
        )

    @property
    def _reads_copy(self) -> bool:
        return self.built_in or "TRAIN_CONFIG" in " ".join((self.line.text if self.line else "", *self.arguments))

    def edit(self, start: Start, changes: Mapping[Keys, Any]) -> Edit:
        return self.recipe.edit(start, changes, reads_copy=self._reads_copy)

    def argv(self, copy: Path | None, edit: Edit) -> tuple[str, ...]:
        """`copy` is the train YAML with the recipe's changes made."""
        original = self.recipe.config.file
        flags = hydra.config_flags(copy, original) if self.built_in and copy and original else []
        first = len(self.recipe.config.words) - len(self.arguments)
        arguments = (*flags, *edit.apply(self.arguments, first), *edit.append)
        return self.line.argv(arguments, edit.words) if self.line else (*self.program, *arguments)

    def problems(self, on_resume: Start | None, *, folder_is_given: bool) -> Iterator[Problem]:
        """`on_resume` is how a restart will start."""
        config, line = self.recipe.config, self.line or Line("")
        overrides = (
            self.edit(on_resume, self.recipe.changes(on_resume)).append if on_resume and self.recipe.engine else []
        )
        names_folder = self.recipe.folder_flag and not folder_is_given
        if (line.is_ambiguous and (overrides or names_folder)) or (overrides and line.main_is_a_guess):
            yield Problem('several commands in train_cmd could be the trainer; put "$@" after the one that is')
        if line.drops_arguments and (overrides or self.arguments):
            yield Problem(
                """`bash -c` in train_cmd would drop the trainer's arguments; write bash -c '... "$@"' bash"""
            )
        named = (config.absolute(word.rpartition("=")[2]) for word in config.words)
        needs_copy = on_resume and self.recipe.changes(on_resume) and not (overrides or self.recipe.edits_its_file)
        if needs_copy and not self._reads_copy and config.file and config.file in named:
            problem = f"the command names {config.file}, but a resume is written in a copy of it"
            yield Problem(f'{problem}; name "$TRAIN_CONFIG" in its place', fatal=self.recipe.start_over)
        if self.script and not os.path.isfile(self.script):
            fix = "keep base.conf in Aura's configs/ folder, or set train_cmd" if self.built_in else "fix monitor_cmd"
            yield Problem(f"the trainer {self.script} does not exist; {fix}", missing=True)


def find_trainer(settings: Settings, file: Path | None, args: Sequence[str], environ: Mapping[str, str]) -> Trainer:
    root, args = settings.root, tuple(args)
    chosen = MONITORS.get(os.path.basename(settings.monitor_cmd))
    if settings.monitor_cmd and not chosen:
        if settings.train_cmd:
            raise ConfigError(f"monitor_cmd={settings.monitor_cmd} and train_cmd each name a trainer; keep one")
        script, *words = _own_script(settings)
        recipe = find_recipe(args, root, environ, file)
        return Trainer(recipe, args, file, program=("bash", script, *words), script=Path(script), own_script=True)
    if settings.train_cmd:
        line = Line(settings.train_cmd, root, {**environ, **({"TRAIN_CONFIG": str(file)} if file else {})}, is_known)
        recipe = find_recipe([*line.main.words, *args], line.main.cwd, environ, file, chosen)
        if line.is_ambiguous and not recipe.engine:  # each is told of a resume as it starts, if the folder is its own
            recipe = Recipe(TrainConfig(file, recipe.config.words, line.main.cwd, environ))
        return Trainer(recipe, args, file, line=line)
    recipe = find_recipe(args, root, environ, file, chosen)
    if chosen and not file:
        recipe = find_recipe([*recipe.own_program(root), *args], root, environ, file, chosen)
    if chosen or (recipe.engine and not args):
        return _built_in(settings, recipe, args, file)
    return Trainer(recipe, args, file)


def _built_in(settings: Settings, recipe: Recipe, args: tuple[str, ...], file: Path | None) -> Trainer:
    auras = aura.entry_point(settings.root)
    program: tuple[str, ...] = (str(auras or settings.root / aura.ENTRY_POINTS[0]),)
    if not auras and not recipe.prefix:
        program = recipe.own_program(settings.root)
    script = None if program[0] == "-m" else Path(program[0])
    if script and not file:
        raise ConfigError(f"monitor_cmd={settings.monitor_cmd} needs train_config_name")
    return Trainer(recipe, args, file, program=(sys.executable, *program), script=script, built_in=True)


def _own_script(settings: Settings) -> list[str]:
    """The script's path and any words after it. The bash scripts looked for it in scripts/."""
    try:
        name, *words = shlex.split(settings.monitor_cmd)
    except ValueError as error:
        raise ConfigError(f"monitor_cmd={settings.monitor_cmd}: {str(error).lower()}") from None
    folders = (settings.root / "scripts", settings.root)
    choices = [[str(folder / name), *words] for folder in folders]
    choices += [[str(folder / settings.monitor_cmd)] for folder in folders]
    return next((choice for choice in choices if os.path.isfile(choice[0])), choices[0])
