"""Choosing the recipe, and building the trainer's command so that the recipe's changes reach it."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError
from launcher.recipes import aura, hydra, mindspeed, shell, verl
from launcher.recipes.model import Problem, Step
from launcher.recipes.plain import Recipe
from launcher.recipes.train_config import TrainConfig
from launcher.settings import Settings
from launcher.yaml_edit import Keys

ENGINES = (verl.Verl, mindspeed.MindSpeed)


@dataclass(frozen=True)
class Trainer:
    """The command is `line` or `program`, then `arguments`. With no trainer, all three are empty."""

    recipe: Recipe
    arguments: tuple[str, ...]
    line: str = ""
    program: tuple[str, ...] = ()
    script: Path | None = None  # the file that `program` runs
    built_in: bool = False
    own_script: bool = False

    @property
    def exists(self) -> bool:
        return bool(self.line or self.program or self.arguments)

    @property
    def _reads_copy(self) -> bool:
        return self.built_in or "TRAIN_CONFIG" in " ".join((self.line, *self.arguments))

    def argv(self, copy: Path | None, changes: Mapping[Keys, Any], resume: Step | None) -> tuple[str, ...]:
        """`copy` is the train YAML with `changes` made."""
        original = self.recipe.config.file
        flags = hydra.config_flags(copy, original) if self.built_in and copy and original else []
        overrides = [
            hydra.override(keys, value, exists=self.recipe.engine == "verl" and "trainer" in keys)
            for keys, value in self.overrides(changes).items()
        ]
        arguments = (*flags, *self.arguments, *overrides, *self.recipe.resume_arguments(resume))
        return shell.bash(self.line, arguments) if self.line else (*self.program, *arguments)

    def overrides(self, changes: Mapping[Keys, Any]) -> dict[Keys, Any]:
        """The changes that the YAML copy cannot deliver, which go last on the command line."""
        config = self.recipe.config
        if not self.recipe.engine:
            return {}
        is_hydra = verl.MAIN in config.words or any(map(hydra.CONFIG_FLAG.match, config.words))
        if config.document is None:
            is_lost = True
        elif is_hydra or self.built_in:
            is_lost = not (self._reads_copy and hydra.has_last_word(config.document))
        else:
            is_lost = False
        return {
            keys: value
            for keys, value in changes.items()
            if (is_lost or keys in config.overrides) and config.overrides.get(keys) != value
        }

    def problems(self, on_resume: Mapping[Keys, Any], *, folder_is_given: bool) -> Iterator[Problem]:
        """`on_resume` are the changes that a restart will need."""
        config, line, overrides = self.recipe.config, shell.Line(self.line), self.overrides(on_resume)
        yield from line.problems()
        names_folder = self.recipe.folder_flag and not folder_is_given
        if (line.is_ambiguous and (overrides or names_folder)) or (overrides and line.may_not_be_verl):
            yield Problem('several commands in train_cmd could be the trainer; put "$@" after the one that is')
        if line.drops_arguments and (overrides or self.arguments):
            yield Problem(
                """`bash -c` in train_cmd would drop the trainer's arguments; write bash -c '... "$@"' bash"""
            )
        named = (config.absolute(word.rpartition("=")[2]) for word in config.words)
        if on_resume and not (overrides or self._reads_copy) and config.file and config.file in named:
            problem = f"the command names {config.file}, but a resume is written in a copy of it"
            yield Problem(f'{problem}; name "$TRAIN_CONFIG" in its place', fatal=self.recipe.start_over)
        if self.script and not os.path.isfile(self.script):
            fix = "keep base.conf in Aura's configs/ folder, or set train_cmd" if self.built_in else "fix monitor_cmd"
            yield Problem(f"the trainer {self.script} does not exist; {fix}", missing=True)


def find_trainer(settings: Settings, file: Path | None, args: Sequence[str], environ: Mapping[str, str]) -> Trainer:
    root, args = settings.root, tuple(args)
    named = aura.MONITORS.get(os.path.basename(settings.monitor_cmd))
    if settings.monitor_cmd and not named:
        if settings.train_cmd:
            raise ConfigError(f"monitor_cmd={settings.monitor_cmd} and train_cmd each name a trainer; keep one")
        script, *words = _own_script(settings)
        recipe = _recipe(TrainConfig(file, args, root, environ), None)
        return Trainer(recipe, args, program=("bash", script, *words), script=Path(script), own_script=True)
    line = settings.train_cmd
    main = shell.Line(line, root, environ).main
    implied = [verl.MAIN] if named == "verl" and not line and not file else []
    recipe = _recipe(TrainConfig(file, [*implied, *main.words, *args], main.cwd, environ), named)
    if line:
        return Trainer(recipe, args, line=line)
    if named or (recipe.engine and not args):
        return _built_in(settings, recipe, args)
    return Trainer(recipe, args)


def _recipe(config: TrainConfig, named: str | None) -> Recipe:
    """What the settings look like decides; where monitor_cmd names another engine, the checks say so."""
    recognised = [engine for engine in ENGINES if engine.recognises(config)]
    candidates: list[type[Recipe]] = [engine for engine in recognised or ENGINES if engine.engine == named]
    candidates += [*recognised, Recipe]
    return candidates[0](config)


def _built_in(settings: Settings, recipe: Recipe, args: tuple[str, ...]) -> Trainer:
    script = aura.entry_point(settings.root)
    is_verl = recipe.engine == "verl"
    if not recipe.config.file and (script or not is_verl):
        raise ConfigError(f"monitor_cmd={settings.monitor_cmd} needs train_config_name")
    if not script and not recipe.prefix:
        if is_verl:
            return Trainer(recipe, args, program=(sys.executable, "-m", verl.MAIN), built_in=True)
        script = settings.root / mindspeed.MAIN
    script = script or settings.root / aura.ENTRY_POINTS[0]
    return Trainer(recipe, args, program=(sys.executable, str(script)), script=script, built_in=True)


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
