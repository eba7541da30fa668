"""A trainer that is seen only once it runs, as inside a script: what it shows of the job, and how it is resumed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from launcher.checkpoints.names import Search
from launcher.errors import ConfigError
from launcher.recipes.base import Recipe
from launcher.recipes.model import Edit, Start
from launcher.recipes.train_config import is_within
from launcher.recipes.trainers import find_recipe
from launcher.yaml_edit import edit as edit_yaml


@dataclass(frozen=True)
class Observation:
    """What the checkpoint folder's rules need to know of a trainer."""

    name: str  # empty for a program that only names an output folder
    folder: Path | None
    search: Search
    start_over: bool
    protected: tuple[Path, ...]
    initial: tuple[Path, ...]
    minds_epochs: bool

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None) -> "Observation":
        protected = tuple(dict.fromkeys(recipe.protected(folder)))
        search = recipe.search(folder) if folder else Search()
        return cls(
            recipe.name,
            folder,
            search,
            recipe.start_over,
            protected,
            tuple(recipe.initial_weights()),
            recipe.minds_epochs,
        )

    def to_json(self) -> dict[str, Any]:
        paths = {name: [*map(str, getattr(self, name))] for name in ("protected", "initial")}
        return asdict(self) | paths | {"folder": self.folder and str(self.folder)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Observation":
        globs = {name: tuple(data["search"][name]) for name in ("folders", "companions")}
        search = Search(**data["search"] | globs)
        paths = {name: tuple(map(Path, data[name])) for name in ("protected", "initial")}
        return cls(**{**data, **paths, "search": search, "folder": data["folder"] and Path(data["folder"])})


def recognise(argv: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> Recipe | None:
    """None for a program that neither is a known trainer nor names an output folder."""
    try:
        recipe = find_recipe(argv, cwd, environ)
        return recipe if recipe.name or recipe.saves_to else None
    except ConfigError:
        return None


def is_the_jobs(recipe: Recipe, folder: Path) -> bool:
    """A script may run other trainers too, whose folders are not ours to change."""
    own = recipe.saves_to
    return not own or is_within(own, folder) or (is_within(folder, own) and bool(recipe.name))


def is_dated_anew(recipe: Recipe, folder: Path) -> bool:
    """Its folder is the job's but for a date or a time, as with `--output_dir out/$(date +%s)`."""
    own = recipe.saves_to
    return bool(own) and re.sub(r"\d[\d:._T-]{4,}\d", "", str(own)) == re.sub(r"\d[\d:._T-]{4,}\d", "", str(folder))


def edit_for(recipe: Recipe, start: Start) -> Edit:
    """Its command is changed as it starts, so its YAML is copied then."""
    if start.folder and recipe.saves_to and is_within(recipe.saves_to, start.folder):
        start = replace(start, folder=recipe.saves_to)
    changes, config = recipe.changes(start), recipe.config
    edit = recipe.edit(start, changes, reads_copy=False)
    if not recipe.name:
        recipe.set_folder(edit, start.folder)
    if recipe.edits_its_file and edit.words and config.document:
        (copy,) = filter(None, edit.words.values())
        edit.files[Path(copy)] = edit_yaml(config.document, changes).text
    return edit
