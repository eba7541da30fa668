"""MindSpeed-RL, configured by Aura's YAML or by its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoints.names import Search
from launcher.recipes import hydra
from launcher.recipes.base import HydraRecipe, is_on
from launcher.recipes.model import Changes, Edit, Problem, Start
from launcher.recipes.train_config import TrainConfig, command_place, is_within
from launcher.recipes.trainers.megatron import initial_weights
from launcher.recipes.trainers.mindspeed_llm import frozen_copy
from launcher.settings import Settings
from launcher.yaml_edit import Keys, escape

SCRIPT = r"cli/train_(grpo|dapo|ppo|dpo)\.py"
COMMON, ACTOR, CRITIC = "megatron_training", "actor_config", "critic_config"
INTEGRATED_REFERENCE = ("rl_config", "integrated_mode_config", "ref_model_load_path")
SEPARATE_REFERENCE = ("ref_config", "load")


class MindSpeedRl(HydraRecipe):
    name = "MindSpeed-RL"
    engine = "mindspeed_rl"
    section = "msrl_conf"
    monitor = "start_rl_with_msrl_vllm.sh"
    aura_sources = ("VLLM", "VLLM_ASCEND", "MINDSPEED_RL", "MEGATRON", "MINDSPEED", "MINDSPEED_LLM")
    reads_runtime_env = True
    lacking_modes = ("fully_async",)
    sends_weights = True

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._method = str(config.get(*self.prefix, COMMON, "stage")).removeprefix("ray_")
        # DPO has one model, and keeps its settings with the common ones.
        self._actor = COMMON if self._method == "dpo" else ACTOR
        self._reference: Keys = (COMMON, "ref_model") if self._method == "dpo" else INTEGRATED_REFERENCE
        self.save_key = (self._actor, "save")
        self.input_keys = (
            (self._actor, "load"),
            self._reference,
            (COMMON, "tokenizer_name_or_path"),
            (COMMON, "data_path"),
        )

    @classmethod
    def runs(cls, words: Sequence[str]) -> bool:
        return bool(command_place(words, SCRIPT))

    @classmethod
    def reads(cls, config: TrainConfig) -> bool:
        return bool(config.raw("msrl_conf") or config.raw(ACTOR) or config.raw(COMMON))

    @classmethod
    def named_file(cls, command: TrainConfig) -> Path | None:
        script = command.cwd / command.words[(command_place(command.words, SCRIPT) or 1) - 1]
        folder = command.flag("--config-path", "-cp") or "../configs"
        return hydra.named_file(folder, command.flag("--config-name", "-cn"), script.parent)

    def own_program(self, root: Path) -> tuple[str, ...]:
        return (str(root / f"cli/train_{self._method if self._method in ('dapo', 'ppo', 'dpo') else 'grpo'}.py"),)

    def aura_variables(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        return {"WEIGHT_SAVE_STRATEGY": "assemble"}

    def initial_weights(self) -> list[Path]:
        return initial_weights(self._path(self._actor, "load"), self.saves_to)

    def search(self, folder: Path) -> Search:
        critic = self._critic_folder(folder)
        return replace(super().search(folder), companions=(str(critic),) if critic else ())

    def changes(self, start: Start) -> dict[Keys, Any]:
        changes: dict[Keys, Any] = {}
        for role, folder in ((self._actor, start.folder), (CRITIC, start.folder and self._critic_folder(start.folder))):
            if folder:
                changes[role, "save"] = escape(str(folder))
            if folder and start.resume:
                # Megatron takes the step from the folder's tracker, and `finetune` would reset it to 0.
                changes |= {(role, "load"): escape(str(folder)), (role, "finetune"): False}
                saved = (part for part in ("optim", "rng") if not is_on(self._setting(role, f"no_save_{part}")))
                changes |= {(role, f"no_load_{part}"): False for part in saved}
        if start.resume:
            changes |= self._references(start, Edit())
        return {self.prefix + keys: value for keys, value in changes.items()}

    def edit(self, start: Start, changes: Changes, *, reads_copy: bool) -> Edit:
        edit = super().edit(start, changes, reads_copy=reads_copy)
        if start.resume:
            self._references(start, edit)
        return edit

    def problems(self, cards: Sequence[int]) -> Iterator[Problem]:
        yield from super().problems(cards)
        keys = (*self.prefix, "rl_config", "actor_resource", "num_npus")
        wanted = self.config.get(*keys)
        if isinstance(wanted, int) and 0 < sum(cards) < wanted:
            yield Problem(f"{self.config.name(*keys)} is {wanted}, but the train nodes have only {sum(cards)} card(s)")
        initial = self.initial_weights()
        is_pinned = self._path(*self._reference) not in (None, self.saves_to)
        if initial and any(initial[0].parent.glob("iter_*")) and not (is_pinned or any(map(Path.is_dir, initial))):
            name = self.config.name(*self.prefix, self._actor, "load")
            yield Problem(
                f"{name} is also the folder that it saves in, and holds no converted weights (iter_0000001 or release),"
                " so the reference model would become the trained one; give the initial weights a folder of their own"
            )

    def _references(self, start: Start, edit: Edit) -> dict[Keys, Any]:
        """The reference model follows `load` unless it is pinned, and must stay the initial one."""
        references = {}
        for keys, fallback in ((self._reference, (self._actor, "load")), (SEPARATE_REFERENCE, SEPARATE_REFERENCE)):
            source = keys if self.config.raw(*self.prefix, *keys) else fallback
            path, text = self._path(*source), self.config.raw(*self.prefix, *source)
            frozen = frozen_copy(edit, initial_weights(path, start.folder), start.scratch / "reference")
            if text:
                references[keys] = escape(str(frozen or path)) if path else text
        return references

    def _critic_folder(self, actors: Path) -> Path | None:
        """Its own PPO file gives both models one folder, where each would overwrite the other."""
        if not self.config.raw(*self.prefix, CRITIC):
            return None
        own = self._path(CRITIC, "save")
        is_apart = own and not any(other and is_within(other, own) for other in (actors, self.saves_to))
        return own if is_apart else actors / "critic"

    def _setting(self, role: str, name: str) -> Any:
        own = self.config.get(*self.prefix, role, name)
        return self.config.get(*self.prefix, COMMON, name) if own is None else own

    def _path(self, *keys: Any) -> Path | None:
        return self.config.path(*self.prefix, *keys)
