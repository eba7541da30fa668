"""verl, configured by Aura's YAML, by its own, or on the command line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.recipes import hydra
from launcher.recipes.model import Problem, Step
from launcher.recipes.plain import Recipe
from launcher.recipes.train_config import TrainConfig
from launcher.yaml_edit import Keys, escape

MAIN = "verl.trainer.main_ppo"
# The folder's ${...} counts from the root, even where the settings lie under verl_conf.
DEFAULT_FOLDER = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
DEFAULT_NAMES = {"project_name": "verl_examples", "experiment_name": "gsm8k"}


class Verl(Recipe):
    engine = "verl"
    section = "verl_conf"
    save_key = ("trainer", "default_local_dir")
    input_keys = (
        ("actor_rollout_ref", "model", "path"),
        ("data", "train_files"),
        ("data", "val_files"),
        ("extras", "data_loader", "train_data_path"),
    )

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.trainer = (*self.prefix, "trainer")
        self.mode = config.get(*self.trainer, "resume_mode")
        self.from_key = (*self.trainer, "resume_from_path")
        if self.mode != "resume_path":
            self.unused_key = self.from_key
        # Behind a script, or with a file that we were not given, the folder could be anywhere.
        if config.document or (MAIN in config.words and not any(map(hydra.CONFIG_FLAG.match, config.words))):
            defaults = hydra.apply_overrides({"trainer": DEFAULT_NAMES}, {self.prefix + self.save_key: DEFAULT_FOLDER})
            config.assume(defaults)

    @staticmethod
    def recognises(config: TrainConfig) -> bool:
        signs = [("verl_conf",), ("actor_rollout_ref",), ("trainer", "default_local_dir"), ("trainer", "resume_mode")]
        return any(config.raw(*keys) for keys in signs) or MAIN in config.words

    @property
    def saves_to(self) -> Path | None:
        return self.config.path(*self.prefix, *self.save_key)

    @property
    def start_over(self) -> bool:
        return bool(self.mode == "disable")

    @property
    def initial_step(self) -> Step | None:
        path = self.config.path(*self.from_key) if self.mode == "resume_path" else None
        found = re.search(r"global_step_(\d+)$", path.name) if path else None
        return Step(int(found[1]), path) if path and found else None

    def changes(self, folder: Path | None, resume: Step | None) -> dict[Keys, Any]:
        # Paths are made absolute, since each Ray actor would count them from its own folder.
        changes = {self.prefix + self.save_key: escape(str(folder))} if folder else {}
        if resume:
            changes |= {(*self.trainer, "resume_mode"): "resume_path", self.from_key: escape(str(resume.path))}
        return changes

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        yield from super().problems(cards)
        yield from self._size_problems(cards)
        config = self.config
        is_known = config.get(*self.from_key) is not None or config.raw(*self.from_key) is None
        if self.mode == "resume_path" and is_known and not self.initial_step:
            yield Problem(f"resume_mode is resume_path, so {config.name(*self.from_key)} must end in global_step_N")
        if config.get(*self.trainer, "save_freq") in (-1, 0):
            name = config.name(*self.trainer, "save_freq")
            yield Problem(f"{name} turns saving off, so a restart would begin again", fatal=False)

    def _size_problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        nodes_key, each_key = (*self.trainer, "nnodes"), (*self.trainer, "n_gpus_per_node")
        nodes, each = _count(self.config.get(*nodes_key)), _count(self.config.get(*each_key))
        there = f"{self.config.name(*nodes_key)} is {nodes}, but the job has {len(cards)} train node(s)"
        if nodes > len(cards):
            yield Problem(f"{there}; lower it or add nodes, or verl will wait for ever")
        elif 0 < nodes < len(cards) and (self.prefix or not self.config.raw("rollout", "nnodes")):
            yield Problem(f"{there}, so some will be idle", fatal=False)
        most = sorted(cards, reverse=True)[: nodes or 1][-1]
        if any(cards) and each > most:
            yield Problem(
                f"{self.config.name(*each_key)} is {each}, but a train node has only {most} card(s) for training; "
                "lower it, or verl will wait for ever"
            )


def _count(value: object) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
