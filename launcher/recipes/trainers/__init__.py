"""One module a trainer: where it saves, how it is told of a resume, and what would defeat that."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import ConfigError
from launcher.recipes.base import Recipe
from launcher.recipes.train_config import TrainConfig
from launcher.recipes.trainers.llama_factory import LlamaFactory
from launcher.recipes.trainers.megatron import Megatron
from launcher.recipes.trainers.megatron_bridge import MegatronBridge
from launcher.recipes.trainers.mindspeed_llm import MindSpeedFsdp, MindSpeedLlm
from launcher.recipes.trainers.mindspeed_rl import MindSpeedRl
from launcher.recipes.trainers.openrlhf import OpenRlhf
from launcher.recipes.trainers.swift import Swift
from launcher.recipes.trainers.torchtitan import Torchtitan
from launcher.recipes.trainers.trl import Trl
from launcher.recipes.trainers.verl import Verl, VerlSft

RECIPES: tuple[type[Recipe], ...] = (
    VerlSft,
    Verl,
    MindSpeedRl,
    LlamaFactory,
    Swift,
    Trl,
    OpenRlhf,
    Torchtitan,
    MindSpeedFsdp,
    MegatronBridge,
    MindSpeedLlm,
    Megatron,
)
MONITORS = {kind.monitor: kind for kind in (Verl, MindSpeedRl)}


def is_known(words: Sequence[str]) -> bool:
    return any(kind.runs(words) for kind in RECIPES)


def find_recipe(
    words: Sequence[str],
    cwd: Path,
    environ: Mapping[str, str],
    file: Path | None = None,
    chosen: type[Recipe] | None = None,
) -> Recipe:
    """The command decides, and then the settings. Where monitor_cmd has `chosen` another, the checks say so."""
    config = TrainConfig(file, words, cwd, environ)
    if kind := next((kind for kind in RECIPES if kind.runs(words)), None):
        if (named := kind.named_file(config)) and named != file and os.path.isfile(named):
            with contextlib.suppress(ConfigError):  # its trainer may read what we cannot
                config = TrainConfig(named, words, cwd, environ)
        return kind(config)
    fitting = [kind for kind in MONITORS.values() if kind.reads(config)]
    return (chosen if chosen and (chosen in fitting or not fitting) else [*fitting, Recipe][0])(config)
