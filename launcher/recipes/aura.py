"""What Ascend's Aura adds around verl and MindSpeed-RL: its layout, its variables and the rest of its YAML."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.recipes.base import Recipe
from launcher.recipes.model import Problem
from launcher.recipes.train_config import TrainConfig, is_within
from launcher.settings import Settings
from launcher.yaml_edit import Keys, load_yaml, lookup

ENTRY_POINTS = ("aura/start.py", "aura/aura/start.py")
RUNTIME_ENV = "configs/train/msrl_conf/envs/runtime_env.yaml"


def entry_point(root: Path) -> Path | None:
    return next(filter(os.path.isfile, (root / name for name in ENTRY_POINTS)), None)


def runtime_env(root: Path) -> dict[str, str]:
    """The variables that Aura keeps for MindSpeed-RL's workers."""
    variables = lookup(load_yaml(root / RUNTIME_ENV), ["env_vars"]) if os.path.isfile(root / RUNTIME_ENV) else None
    return {name: str(value) for name, value in variables.items()} if isinstance(variables, dict) else {}


def instances(config: TrainConfig, kind: str, *below: str) -> list[Keys]:
    """The path of each train, agent or infer instance's `executor_kwargs`, or of a map below it."""
    listed = config.raw(f"{kind}_instances")
    count = len(listed) if isinstance(listed, list) else 0
    paths = [(f"{kind}_instances", index, "executor_kwargs", *below) for index in range(count)]
    return [keys for keys in paths if isinstance(config.raw(*keys), dict)]


def endpoint_changes(config: TrainConfig, values: Mapping[str, Any]) -> dict[Keys, Any]:
    engines = filter(config.is_written, instances(config, "infer", "engine_kwargs"))
    return {(*keys, name): value for keys in engines for name, value in values.items()}


def train_variables(settings: Settings, recipe: Recipe, environ: Mapping[str, str]) -> dict[str, str]:
    variables = {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1", "USE_PD": "0", "LOG_WORKLOAD_ENABLE": "0"}
    return variables | {"RL_TRAIN_BACKEND": recipe.engine} | recipe.aura_variables(settings, environ)


def source_folders(recipe: Recipe, environ: Mapping[str, str]) -> list[str]:
    """The third parties that Aura runs from source, as its image and env.conf place them."""
    named = (environ.get(f"{name}_PATH") for name in ("RLLM", *recipe.aura_sources))
    return [*filter(os.path.isdir, recipe.aura_image_folders), *filter(None, named)]


def mode_problems(settings: Settings, recipe: Recipe, chosen: type[Recipe]) -> Iterator[Problem]:
    """`chosen` is the recipe that monitor_cmd names, if it names one."""
    config, mode, engine = recipe.config, settings.work_mode, chosen.engine
    chooser = f"monitor_cmd={settings.monitor_cmd}" if settings.monitor_cmd else "the rest of the file"
    if engine != recipe.engine:
        yield Problem(f"{chooser} runs {engine}, but the trainer's settings are for {recipe.engine}; change one")
    allowed = (None, mode, "dummy_train" if mode == "one_step_off" else mode)
    for keys in instances(config, "train"):
        if (written := config.get(*keys, "work_mode")) not in allowed:
            yield Problem(f"work_mode is {mode}, but {config.name(*keys, 'work_mode')} is {written}; change one")
        for key in ("train_engine", "rl_framework"):
            if engine and engine == recipe.engine and (written := config.get(*keys, key)) not in (None, engine):
                yield Problem(f"{chooser} is for {engine}, but {config.name(*keys, key)} is {written}; change one")
    if mode in chosen.lacking_modes:
        yield Problem(f"{chosen.name} has no work_mode={mode}; use one_step_off")
    keys = (*recipe.prefix, "actor_rollout_ref", "hybrid_engine")
    # Without Aura, verl can separate its rollout inside one Ray cluster, which to us is hybrid.
    if (recipe.prefix or settings.separated) and config.is_written(keys) and config.get(*keys) is settings.separated:
        yield Problem(f"work_mode is {mode}, so {config.name(*keys)} must be {str(not settings.separated).lower()}")
    for keys in instances(config, "agent"):
        if config.get(*keys, "traj_proxy_url"):
            name = config.name(*keys, "traj_proxy_url")
            yield Problem(f"{name} is set, but the launcher registers no model there; use setup_cmd", fatal=False)


def erasure_problems(settings: Settings, recipe: Recipe, checkpoint_dir: Path | None) -> Iterator[Problem]:
    """In the separated modes the trainer deletes every file below weight_save_dir when it starts."""
    config = recipe.config
    parents = [(*recipe.prefix, "extras"), (*recipe.prefix, "generate_config")]
    parents += instances(config, "train", "rollout_config")
    emptied = {config.path(*keys, "weight_save_dir"): (*keys, "weight_save_dir") for keys in reversed(parents)}
    for folder, keys in emptied.items():
        if not folder:
            continue
        danger = f"is inside {config.name(*keys)}, which the trainer empties whenever it starts"
        if checkpoint_dir and is_within(checkpoint_dir, folder):
            safe = folder.parent / ("saved_checkpoints" if folder.name == "checkpoints" else "checkpoints")
            yield Problem(
                f"the checkpoint folder {checkpoint_dir} {danger}; move any checkpoints out of it, "
                f"and add this line to base.conf: checkpoint_dir={safe}"
            )
        if recipe.initial_step and is_within(recipe.initial_step.path, folder):
            yield Problem(f"{recipe.initial_step.path} {danger}; move it out, and update resume_from_path")


def data_parallel_problems(variables: Mapping[str, str], size: int | None) -> Iterator[Problem]:
    if size and variables.get("VLLM_DP_SIZE", str(size)) != str(size):
        yield Problem(
            f"{RUNTIME_ENV} has VLLM_DP_SIZE {variables['VLLM_DP_SIZE']}, but inference has {size} data-parallel "
            f"ranks; run: launch-cluster config set {RUNTIME_ENV} VLLM_DP_SIZE={size}",
            fatal=False,
        )
