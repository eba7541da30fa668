"""What Ascend's Aura adds around verl and MindSpeed-RL: its layout, its variables and the rest of its YAML."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.recipes.model import Problem
from launcher.recipes.plain import Recipe
from launcher.recipes.train_config import TrainConfig, is_within
from launcher.settings import Settings
from launcher.yaml_edit import Document, Keys, leaves, load_yaml, lookup

MONITORS = {"start_rl_with_verl_vllm.sh": "verl", "start_rl_with_msrl_vllm.sh": "mindspeed_rl"}
ENTRY_POINTS = ("aura/start.py", "aura/aura/start.py")
RUNTIME_ENV = "configs/train/msrl_conf/envs/runtime_env.yaml"
MODEL_ENGINE = "${model_engine}"
MINDSPEED_PATHS = ("VLLM", "VLLM_ASCEND", "MINDSPEED_RL", "MEGATRON", "MINDSPEED", "MINDSPEED_LLM")
VERL_IMAGE_PATHS = ("/MindSpeed", "/Megatron-Bridge/src")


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


def inherited_changes(recipe: Recipe) -> Iterator[tuple[str, Document, dict[Keys, Any]]]:
    """Hydra cannot resolve verl's ${model_engine} below verl_conf, so copies of its files spell the engine out."""
    config = recipe.config
    if recipe.prefix != ("verl_conf",) or any(word.startswith("model_engine=") for word in config.words):
        return
    engine = "megatron" if _uses_megatron(recipe) else "dp"
    for name, document in config.inherited.items():
        entries = leaves({"defaults": lookup(document.data, ["defaults"])})
        changes = {keys: text.replace(MODEL_ENGINE, engine) for keys, text in entries if MODEL_ENGINE in str(text)}
        if changes and "/" not in name:
            yield name, document, changes


def train_variables(settings: Settings, recipe: Recipe, environ: Mapping[str, str]) -> dict[str, str]:
    variables = {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1", "USE_PD": "0", "LOG_WORKLOAD_ENABLE": "0"}
    variables["RL_TRAIN_BACKEND"] = recipe.engine
    if recipe.engine != "verl":
        return variables | {"WEIGHT_SAVE_STRATEGY": "assemble"}
    for name, default in (("HCCL_BUFFSIZE", "200"), ("HCCL_CONNECT_TIMEOUT", "1800"), ("HCCL_EXEC_TIMEOUT", "1800")):
        variables[name] = environ.get(f"{name}_TRAIN") or default
    variables |= {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False", "TRITON_DISABLE_AUTOTUNE": "1"}
    if not settings.separated:
        variables |= dict.fromkeys(("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"), "auto")
    if _uses_megatron(recipe):
        return variables | {"WEIGHT_SAVE_STRATEGY": "megatron", "TORCH_COMPILE_DISABLE": "1"}
    return variables | {"WEIGHT_SAVE_STRATEGY": "fsdp"}


def source_folders(recipe: Recipe, environ: Mapping[str, str]) -> list[str]:
    """The third parties that Aura runs from source, as env.conf places them."""
    is_verl = recipe.engine == "verl"
    names = ("RLLM",) if is_verl else ("RLLM", *MINDSPEED_PATHS)
    in_image = filter(os.path.isdir, VERL_IMAGE_PATHS if is_verl else ())
    return [*in_image, *filter(None, (environ.get(f"{name}_PATH") for name in names))]


def mode_problems(settings: Settings, recipe: Recipe) -> Iterator[Problem]:
    config, mode = recipe.config, settings.work_mode
    engine = MONITORS.get(os.path.basename(settings.monitor_cmd), recipe.engine)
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
    if engine == "mindspeed_rl" and mode == "fully_async":
        yield Problem("MindSpeed-RL has no work_mode=fully_async; use one_step_off")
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


def _uses_megatron(recipe: Recipe) -> bool:
    strategy = recipe.config.get(*recipe.prefix, "actor_rollout_ref", "actor", "strategy")
    return strategy == "megatron" or "megatron" in (recipe.config.file or Path()).stem
