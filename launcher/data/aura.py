"""Aura's dataset YAML, which MindSpeed-RL's handlers read, in our options' terms."""

from typing import Any

from launcher.errors import ConfigError

HANDLERS = {
    "R1AlpacaStyleInstructionHandler": "prompts",
    "Math17kAlpacaStyleInstructionHandler": "prompts",
    "AlpacaStyleInstructionHandler": "chat",
}
RENAMED = {"output_prefix": "output", "tokenizer_name_or_path": "tokenizer"}
# These change nothing in the files that the handlers above write.
IGNORED = """cache_dir dataset_impl json_keys keep_newlines log_interval make_vocab_size_divisible_by n_subs
    overwrite_cache pad_vocab_size_to seed streaming tokenizer_not_use_fast tokenizer_type""".split()  # noqa: SIM905
UNSUPPORTED = ("append_eod", "interleave_probs", "merge_group_keys", "neat_pack", "pack", "split_sentences")


def translate(config: dict[str, Any]) -> dict[str, Any]:
    values = {RENAMED.get(key, key): value for key, value in config.items() if key not in IGNORED}
    handler = str(values.pop("handler_name"))
    if handler not in HANDLERS:
        raise ConfigError(f"handler_name {handler} is not supported; these are: {', '.join(HANDLERS)}")
    values["kind"] = HANDLERS[handler]
    for key in UNSUPPORTED:
        if values.pop(key, None):
            raise ConfigError(f"{key} is not supported; remove it")
    if length := values.pop("seq_length", None):
        # MindSpeed drops a sample that is as long as seq_length.
        values["max_length"] = length - 1 if isinstance(length, int) else length
    keys = values.pop("dataset_additional_keys", None) or []
    if extra := [key for key in (keys if isinstance(keys, list) else [keys]) if key != "labels"]:
        values["extra_key"] = extra
    thinking = values.pop("enable_thinking", False)
    if values.get("prompt_type") == "qwen3":
        # Its rules for thinking are in the model's own template.
        values |= {"prompt_type": None, "prompt_type_path": None, "template_var": {"enable_thinking": thinking}}
    elif not values.get("prompt_type") and not values.get("chat_template"):
        values["prompt_type"] = "empty"
    return values
