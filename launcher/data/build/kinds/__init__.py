"""What each kind of dataset makes of a record."""

from dataclasses import replace

from launcher.data.build.kinds.base import Kind
from launcher.data.inputs import InputFile
from launcher.data.options import TEMPLATED, Options
from launcher.data.tokenizers.tokenizer import Tokenizer


def adapt(options: Options, tokenizer: Tokenizer | None, files: list[InputFile]) -> tuple[Options, Tokenizer | None]:
    """What is settled once, before any worker starts."""
    if options.kind not in TEMPLATED or options.to_parquet or not tokenizer:
        return options, tokenizer
    from launcher.data.build.conversations import choose_layout
    from launcher.data.build.kinds.prompts import settle_answers

    # A user's text must not be able to spell a turn, even where the tokenizer does not call its token special.
    roles = choose_layout(options, tokenizer).role_tokens() & tokenizer.vocabulary.added.keys()
    if roles := roles - set(options.special_token):
        tokenizer = replace(tokenizer, vocabulary=tokenizer.vocabulary.reserving(roles))
    if options.kind == "prompts" and options.answer == "auto":
        options = settle_answers(options, files)
    return options, tokenizer


def make_kind(options: Options, tokenizer: Tokenizer | None) -> Kind:
    kind: Kind
    if options.kind in TEMPLATED:
        from launcher.data.build.kinds import chat, pairs, prompts  # these bring Jinja

        if options.to_parquet:
            rows = {"chat": chat.ChatRows, "pairs": pairs.PairRows, "prompts": prompts.PromptRows}
            return rows[options.kind](options, tokenizer)
        assert tokenizer
        packed = {"chat": chat.PackedChat, "pairs": pairs.PackedPairs, "prompts": prompts.PackedPrompts}
        kind = packed[options.kind](options, tokenizer)
        return kind
    from launcher.data.build.kinds import dialogue, embedding, text

    assert tokenizer
    kinds = {"text": text.Text, "dialogue": dialogue.Dialogue, "embedding": embedding.Embedding}
    kind = kinds[options.kind](options, tokenizer)
    return kind
