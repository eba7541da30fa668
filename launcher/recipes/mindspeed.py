"""MindSpeed-RL, configured by Aura's YAML or by its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.recipes.model import Problem, Step
from launcher.recipes.plain import Recipe
from launcher.recipes.train_config import TrainConfig
from launcher.yaml_edit import Keys, escape

MAIN = "cli/train_grpo.py"
LOAD = ("actor_config", "load")
REFERENCE = ("rl_config", "integrated_mode_config", "ref_model_load_path")
SEPARATE_REFERENCE = ("ref_config", "load")


class MindSpeed(Recipe):
    engine = "mindspeed_rl"
    section = "msrl_conf"
    save_key = ("actor_config", "save")
    input_keys = (LOAD, REFERENCE, ("megatron_training", "tokenizer_name_or_path"), ("megatron_training", "data_path"))

    @staticmethod
    def recognises(config: TrainConfig) -> bool:
        return bool(config.raw("msrl_conf") or config.raw("actor_config"))

    def changes(self, folder: Path | None, resume: Step | None) -> dict[Keys, Any]:
        changes: dict[Keys, Any] = {self.save_key: escape(str(folder))} if folder else {}
        if resume:
            # Megatron takes the step from the folder's tracker, and `finetune` would reset it to 0.
            changes |= {LOAD: escape(str(resume.path.parent)), ("actor_config", "finetune"): False}
            # The reference model follows `load` unless it is pinned, and must stay the initial one.
            references = {
                REFERENCE: self._pinned(REFERENCE) or self._pinned(LOAD),
                SEPARATE_REFERENCE: self._pinned(SEPARATE_REFERENCE),
            }
            changes |= {keys: text for keys, text in references.items() if text}
        return {self.prefix + keys: value for keys, value in changes.items()}

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        yield from super().problems(cards)
        keys = (*self.prefix, "rl_config", "actor_resource", "num_npus")
        wanted = self.config.get(*keys)
        if isinstance(wanted, int) and 0 < sum(cards) < wanted:
            yield Problem(f"{self.config.name(*keys)} is {wanted}, but the train nodes have only {sum(cards)} card(s)")

    def _pinned(self, keys: Keys) -> Any:
        path = self.config.path(*self.prefix, *keys)
        return escape(str(path)) if path else self.config.raw(*self.prefix, *keys)
