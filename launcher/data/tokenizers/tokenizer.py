"""One interface over every family of tokenizer, and over the fastest engine that is exact on it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from launcher.data.collector import rare_collections
from launcher.data.options import Options
from launcher.data.ragged import Ragged
from launcher.data.tokenizers import huggingface
from launcher.data.tokenizers.base import Engine, Vocabulary, spellings, weave
from launcher.data.tokenizers.chatglm import PREFIX, SPECIAL_TOKENS
from launcher.data.tokenizers.files import TokenizerFiles
from launcher.data.tokenizers.frame import Frame
from launcher.errors import ConfigError

# Breaks a special token's spelling in a user's text. It is a lone surrogate, which no input can hold.
BREAK = "\ud800"
SAMPLE_CHARS = 1000


@rare_collections()
def _load_vocabulary(files: TokenizerFiles, options: Options) -> Vocabulary:
    named = options.special_token
    try:
        if files.family == "json":
            return huggingface.from_json(files.content, files.config, named)
        if files.family == "wordpiece":
            return huggingface.from_word_list(files.content, files.config, named)
        if files.family == "sentencepiece":
            from launcher.data.tokenizers.sentencepiece_model import from_model

            if not files.chatglm:
                return from_model(files.content, files.config, named)
            glm = from_model(files.content, files.config, named, SPECIAL_TOKENS)
            return replace(glm, frame=Frame(tuple((glm.special | glm.added)[token] for token in PREFIX)))
        from launcher.data.tokenizers.pretrained import from_folder

        return from_folder(files, options.trust_remote_code, named)
    except Exception as error:  # each library has its own
        hint = "; if you trust the code in its folder, add --trust-remote-code" if "auto_map" in files.config else ""
        raise ConfigError(f"cannot load the tokenizer {files.path}: {error!r:.300}{hint}") from None


@dataclass
class Tokenizer:
    """Encodes users' text, in which special tokens stay text, and templates, in which they become ids."""

    vocabulary: Vocabulary
    parse_special: bool
    fast: bool
    chatglm: bool
    chat_templates: dict[str, str]
    stop_ids: list[int]  # at which the model's own settings end a reply

    def __post_init__(self) -> None:
        self.spelled = 0  # special tokens met in users' text
        self._spelling = re.compile(spellings(self.vocabulary.special))
        self._spelling_start = re.compile(f"(?={self._spelling.pattern})(.)", re.DOTALL)
        # A pattern whose tokens all start alike is searched many times faster.
        groups = groupby(sorted(self.vocabulary.special), lambda token: token[0])
        self._initials = {initial: re.compile(spellings(tokens)).search for initial, tokens in groups}
        self._unbroken = re.compile(f"({self._spelling.pattern})(?!{BREAK})")
        self._latest: tuple[list[str], bool] = [], False

    @staticmethod
    def load(files: TokenizerFiles, options: Options) -> "Tokenizer":
        vocabulary = _load_vocabulary(files, options)
        fast = options.engine != "reference" and vocabulary.faster() is not None
        templates = files.config.get("chat_template") or []
        templates = [{"name": "default", "template": templates}] if isinstance(templates, str) else templates
        named = {template["name"]: template["template"] for template in templates}
        stops = files.config.get("stop_ids")
        stops = [stops] if isinstance(stops, int) else stops or []
        return Tokenizer(vocabulary, options.parse_special_tokens, fast, files.chatglm, named, stops)

    def unloaded(self) -> "Tokenizer":
        """A copy without the libraries' objects, which can be sent to another process."""
        return replace(self, vocabulary=replace(self.vocabulary))

    @cached_property
    def engine(self) -> Engine:
        faster = self.vocabulary.faster() if self.fast else None
        return faster() if faster else self.vocabulary.reference()

    def require(self, token: str, purpose: str) -> int:
        if (found := self.vocabulary.id_of(token)) is None:
            raise ConfigError(f"the tokenizer has no token {token}, which {purpose}")
        return found

    def encode(self, texts: list[str]) -> Ragged:
        """Users' text."""
        suspects = {
            n
            for initial, search in self._initials.items()
            for n, text in enumerate(texts)
            if initial in text and search(text)
        }
        self.spelled += sum(len(self._spelling.findall(texts[n])) for n in suspects)
        self._latest = texts, self.parse_special
        return self.engine(texts, self.parse_special)

    def quote(self, value: Any) -> Any:
        """Make users' text, or data that holds it, safe to put in a template."""
        if isinstance(value, str):
            for initial, search in self._initials.items():
                if initial in value and search(value) and (found := self._spelling.findall(value)):
                    self.spelled += len(found)
                    return value if self.parse_special else self._spelling_start.sub(rf"\1{BREAK}", value)
        elif isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.quote(item) for item in value]
        return value

    def encode_templates(self, texts: list[str]) -> Ragged:
        """Text of our own, with users' text quoted in it."""
        self._latest = max(self._latest, (texts, True), key=lambda latest: len(latest[0]))
        if not (broken := [n for n, text in enumerate(texts) if BREAK in text]):
            return self.engine(texts, True)
        rows = list(self.engine(["" if BREAK in text else text for text in texts], True))
        pieces = [[piece.replace(BREAK, "") for piece in self._unbroken.split(texts[n])] for n in broken]
        for n, row in zip(broken, weave(pieces, self.vocabulary.special, lambda t: self.engine(t, False)), strict=True):
            rows[n] = row
        return Ragged.packed([row.tobytes() for row in rows])

    def special_starts(self, template: str) -> list[tuple[int, str]]:
        return [(match.start(), match[1]) for match in self._unbroken.finditer(template)]

    def sample(self) -> list[tuple[str, bool, list[int]]]:
        """A little of the latest text with its ids, for `agrees` to check."""
        (texts, parse), self._latest = self._latest, ([], False)
        if not (self.fast and texts):
            return []
        picked = [text[:SAMPLE_CHARS].replace(BREAK, "") for text in (texts[0], max(texts, key=len))]
        return [(text, parse, ids.tolist()) for text, ids in zip(picked, self.engine(picked, parse), strict=True)]

    def agrees(self, sample: list[tuple[str, bool, list[int]]]) -> bool:
        """Whether the reference library gives the same ids."""
        return all(self.vocabulary.reference()([text], parse).ids.tolist() == ids for text, parse, ids in sample)
