"""verl's RL and SFT trainers, configured by Aura's YAML, by their own, or on the command line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoints.layouts.verl import DATA_PARALLEL_SFT
from launcher.checkpoints.names import Search
from launcher.recipes import hydra
from launcher.recipes.base import HydraRecipe
from launcher.recipes.model import Changes, Edit, Problem, Start, Step
from launcher.recipes.train_config import TrainConfig, command_place
from launcher.settings import Settings
from launcher.yaml_edit import Document, Keys, escape, leaves, lookup

MAIN = "verl.trainer.main_ppo"
# The folder's ${...} counts from the root, even where the settings lie under verl_conf.
DEFAULT_FOLDER = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
OWN_FILES = re.compile(r"(ppo_trainer|ppo_megatron_trainer|sft_trainer_engine)(\.yaml)?")
MODEL_ENGINE = "${model_engine}"


class Verl(HydraRecipe):
    name = engine = "verl"
    section = "verl_conf"
    monitor = "start_rl_with_verl_vllm.sh"
    aura_image_folders = ("/MindSpeed", "/Megatron-Bridge/src")
    has_merger = True
    save_key = ("trainer", "default_local_dir")
    input_keys = (
        ("actor_rollout_ref", "model", "path"),
        ("data", "train_files"),
        ("data", "val_files"),
        ("extras", "data_loader", "train_data_path"),
    )
    program = r"verl[./]trainer[./]main_ppo\w*(\.py)?"
    default_names = ("verl_examples", "gsm8k")

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.trainer = (*self.prefix, "trainer")
        self.mode = config.get(*self.trainer, "resume_mode")
        self.from_key = (*self.trainer, "resume_from_path")
        if self.mode != "resume_path":
            self.unused_key = self.from_key
        # Behind a script, or with a file that we were not given, the folder could be anywhere.
        name = config.flag("--config-name", "-cn")
        if config.document or (self.runs(config.words) and (name is None or OWN_FILES.fullmatch(name))):
            names = dict(zip(("project_name", "experiment_name"), self.default_names, strict=True))
            config.assume(hydra.apply_overrides({"trainer": names}, {self.prefix + self.save_key: DEFAULT_FOLDER}))

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, cls.program))

    @classmethod
    def reads(cls, config: TrainConfig) -> bool:
        signs = [("verl_conf",), ("actor_rollout_ref",), ("trainer", "default_local_dir"), ("trainer", "resume_mode")]
        return any(config.raw(*keys) for keys in signs)

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        folder = command.flag("--config-path", "-cp") or ""
        is_absolute = folder.startswith("/")  # a relative one counts from verl's own package
        return hydra.named_file(folder, command.flag("--config-name", "-cn"), Path()) if is_absolute else None

    @property
    def start_over(self) -> bool:
        return bool(self.mode == "disable")

    @property
    def initial_step(self) -> Step | None:
        path = self.config.path(*self.from_key) if self.mode == "resume_path" else None
        found = re.search(r"global_step_(\d+)$", path.name) if path else None
        return Step(int(found[1]), path) if path and found else None

    def own_program(self, root: Path) -> tuple[str, ...]:
        return "-m", MAIN

    def has_key(self, keys: Keys) -> bool:
        return "trainer" in keys

    def changes(self, start: Start) -> dict[Keys, Any]:
        # Paths are made absolute, since each Ray actor would count them from its own folder.
        changes = {self.prefix + self.save_key: escape(str(start.folder))} if start.folder else {}
        if start.resume:
            changes |= {(*self.trainer, "resume_mode"): "resume_path", self.from_key: escape(str(start.resume.path))}
        return changes

    def inherited_changes(self) -> Iterator[tuple[str, Document, dict[Keys, Any]]]:
        """Hydra cannot resolve verl's ${model_engine} below verl_conf, so copies of its files spell the engine out."""
        if not self.prefix or any(word.startswith("model_engine=") for word in self.config.words):
            return
        engine = "megatron" if self._uses_megatron else "dp"
        for name, document in self.config.inherited.items():
            entries = leaves({"defaults": lookup(document.data, ["defaults"])})
            changes = {keys: text.replace(MODEL_ENGINE, engine) for keys, text in entries if MODEL_ENGINE in str(text)}
            if changes and "/" not in name:
                yield name, document, changes

    def aura_variables(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        defaults = {"HCCL_BUFFSIZE": "200", "HCCL_CONNECT_TIMEOUT": "1800", "HCCL_EXEC_TIMEOUT": "1800"}
        variables = {name: environ.get(f"{name}_TRAIN") or default for name, default in defaults.items()}
        variables |= {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False", "TRITON_DISABLE_AUTOTUNE": "1"}
        if not settings.separated:
            variables |= dict.fromkeys(("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"), "auto")
        if self._uses_megatron:
            return variables | {"WEIGHT_SAVE_STRATEGY": "megatron", "TORCH_COMPILE_DISABLE": "1"}
        return variables | {"WEIGHT_SAVE_STRATEGY": "fsdp"}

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

    @property
    def _uses_megatron(self) -> bool:
        strategy = self.config.get(*self.prefix, "actor_rollout_ref", "actor", "strategy")
        return strategy == "megatron" or "megatron" in (self.config.file or Path()).stem


class VerlSft(Verl):
    """Resumed at the end of an epoch, it loads a data loader that is used up, and so skips the next epoch."""

    program = r"verl[./]trainer[./]sft_trainer(_ray)?(\.py)?"
    default_names = ("gsm8k-sft", "test")
    minds_epochs = True

    def search(self, folder: Path) -> Search:
        config = self.config
        is_on_ray = any("sft_trainer_ray" in word for word in config.words)
        has_other_engine = any(re.match(r"engine=(?!fsdp)", word) for word in config.words) or config.document
        shares_data = (
            is_on_ray or has_other_engine or config.get("engine", "ulysses_sequence_parallel_size") not in (None, 1)
        )
        return replace(super().search(folder), trainer="" if shares_data else DATA_PARALLEL_SFT)

    def changes(self, start: Start) -> dict[Keys, Any]:
        if start.resume and start.resume.ends_an_epoch:
            start = replace(start, resume=start.resume._replace(path=start.scratch / start.resume.path.name))
        return super().changes(start)

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        """It is shown the save without the data loader's state, and begins the next epoch as an unbroken run would."""
        edit = super().edit(start, changes, reads_copy=reads_copy)
        if (resume := start.resume) and resume.ends_an_epoch:
            names = (name for name in resume.entries if not re.fullmatch(r"data_\d+\.pt", name))
            edit.links = {start.scratch / resume.path.name / name: resume.path / name for name in names}
        return edit


def _count(value: object) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
