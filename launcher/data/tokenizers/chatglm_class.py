"""ChatGLM3's tokenizer for transformers, 4.5x and 5.x alike."""

import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedTokenizer

from launcher.data.tokenizers.base import spellings
from launcher.data.tokenizers.chatglm import PREFIX, SPECIAL_TOKENS, lay_out
from launcher.data.tokenizers.sentencepiece_model import from_model

COMMANDS = {"<bos>": "bos_token", "<eos>": "eos_token", "<unk>": "unk_token", "<pad>": "unk_token"}


class ChatGLMTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    """Special tokens spelled in text stay text, unless `encode_special_tokens` is set."""

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}
    model_input_names: ClassVar = ["input_ids", "attention_mask", "position_ids"]

    def __init__(
        self,
        vocab_file: str | os.PathLike[str],
        padding_side: str = "left",
        clean_up_tokenization_spaces: bool = False,
        encode_special_tokens: bool = False,
        **kwargs: Any,
    ) -> None:
        self.vocab_file = str(vocab_file)
        self._model = Path(vocab_file).read_bytes()
        self._vocabulary = from_model(self._model, {}, (), SPECIAL_TOKENS)
        self.encode_special_tokens = encode_special_tokens
        roles = self._vocabulary.roles
        tokens = {"eos_token": roles["eos_token"], "unk_token": roles["unk_token"], "pad_token": roles["unk_token"]}
        super().__init__(
            padding_side=padding_side,
            clean_up_tokenization_spaces=clean_up_tokenization_spaces,
            encode_special_tokens=encode_special_tokens,
            **tokens | kwargs,
        )

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    def get_vocab(self) -> dict[str, int]:
        own = {self._convert_id_to_token(id): id for id in range(self.vocab_size)}
        return own | dict(self.added_tokens_encoder)

    def get_command(self, token: str) -> int:
        """The id of a special token, or of <bos>, <eos>, <unk> or <pad>."""
        return self._vocabulary.special[self._vocabulary.roles[COMMANDS[token]] if token in COMMANDS else token]

    def get_prefix_tokens(self) -> list[int]:
        return [self.get_command(token) for token in PREFIX]

    def build_single_message(self, role: str, metadata: str, message: str) -> list[int]:
        return self._message_ids({"role": role, "metadata": metadata, "content": message})

    def build_chat_input(
        self,
        query: str,
        history: Sequence[Mapping[str, Any]] | None = None,
        role: str = "user",
        return_tensors: str | None = "pt" if importlib.util.find_spec("torch") else "np",
    ) -> Any:
        """A batch of one prompt, which ends where the assistant is to speak."""
        messages = [*(history or ()), {"role": role, "content": query}]
        ids = [id for message in messages for id in self._message_ids(message)]
        prompt = self.build_inputs_with_special_tokens([*ids, self.get_command("<|assistant|>")])
        return self.pad({"input_ids": [prompt]}, return_tensors=return_tensors)

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        second = [] if token_ids_1 is None else [*token_ids_1, self.get_command("<eos>")]
        return [*self.get_prefix_tokens(), *token_ids_0, *second]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            special = set(self.all_special_ids)
            return [int(id in special) for id in token_ids_0]
        return (
            [1] * len(PREFIX) + [0] * len(token_ids_0) + ([] if token_ids_1 is None else [0] * len(token_ids_1) + [1])
        )

    @property
    def all_special_ids(self) -> list[int]:
        return sorted({*super().all_special_ids, *self._vocabulary.special.values()})

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        # transformers would look for every special token, whatever encode_special_tokens says.
        whole = self._added_tokens_encoder.keys() - self._vocabulary.special.keys()
        if self.encode_special_tokens:
            whole |= self._vocabulary.special.keys()
        parts = re.split(f"({spellings(whole)})", text)
        return [token for n, part in enumerate(parts) for token in ([part] if n % 2 else self._tokenize(part))]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return str(self._vocabulary.library.decode_pieces(tokens)) if tokens else ""

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory)
        if path.is_dir():
            path /= "-".join(filter(None, [filename_prefix, self.vocab_files_names["vocab_file"]]))
        path.write_bytes(self._model)
        return (str(path),)

    def _message_ids(self, message: Mapping[str, Any]) -> list[int]:
        role, metadata, content = lay_out(message)
        encode = self._vocabulary.library.encode
        return [self.get_command(role), *encode(metadata), *encode(content)]

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return list(self._vocabulary.library.encode(text, out_type=str))

    def _convert_token_to_id(self, token: str) -> int:
        found = self._vocabulary.id_of(token)
        return self.get_command("<unk>") if found is None else found

    def _convert_id_to_token(self, index: int) -> str:
        if not 0 <= index < self.vocab_size:
            return ""  # the model's embedding is padded beyond the vocabulary, and labels hold -100
        beyond = index - self._vocabulary.library.get_piece_size()
        return SPECIAL_TOKENS[beyond] if beyond >= 0 else str(self._vocabulary.library.id_to_piece(index))

    def _decode(
        self,
        token_ids: int | list[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **kwargs: Any,
    ) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        text = self.convert_tokens_to_string(self.convert_ids_to_tokens(ids, skip_special_tokens=skip_special_tokens))
        clean = (
            self.clean_up_tokenization_spaces if clean_up_tokenization_spaces is None else clean_up_tokenization_spaces
        )
        return str(self.clean_up_tokenization(text)) if clean else text

    def _pad(self, encoded_inputs: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        length = len(encoded_inputs["input_ids"])
        positions = list(encoded_inputs.get("position_ids", range(length)))
        encoded_inputs.setdefault("attention_mask", [1] * length)
        padded: dict[str, Any] = super()._pad(encoded_inputs, *args, **kwargs | {"return_attention_mask": True})
        padding = [0] * (len(padded["input_ids"]) - length)
        on_the_left = (kwargs.get("padding_side") or self.padding_side) == "left"
        padded["position_ids"] = padding + positions if on_the_left else positions + padding
        return padded
