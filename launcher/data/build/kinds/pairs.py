"""A chosen and a rejected reply to one prompt, for DPO and reward models."""

from typing import Any

import numpy as np

from launcher.data.build.conversations import Layout, choose_layout
from launcher.data.build.conversations.layout import Piece
from launcher.data.build.conversations.records import Conversation, Fields
from launcher.data.build.conversations.rule import samples
from launcher.data.build.kinds.base import TOO_LONG, Encoded, Kind, reasons, without
from launcher.data.build.kinds.rows import Row, Rows
from launcher.data.build.readers import Reader
from launcher.data.dataset.writers import IGNORED
from launcher.data.dataset.writers.indexed import Indexed
from launcher.data.options import Options
from launcher.data.ragged import Array, Ragged
from launcher.data.records import BadRecord, Record, Skip
from launcher.data.tokenizers.tokenizer import BREAK, Tokenizer

SIDES = ("chosen", "rejected")
TWO_PROMPTS = "the template writes the prompt differently for the two replies"


def _sample(layout: Layout, side: Conversation) -> list[Piece]:
    return samples(layout, side, "last")[0]


class PackedPairs(Kind):
    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self.options, self.fields = options, Fields(options)
        self.layout = choose_layout(options, tokenizer)
        self.reader = Reader(self.fields.keys)
        keys = [f"{side}_{key}" for side in SIDES for key in ("input_ids", "labels")]
        self.writer = Indexed(f"{options.destination.name}_packed", keys, "int32")

    def describe(self) -> dict[str, Any]:
        return {"template": self.layout.name}

    def prepare(self, record: Record) -> list[list[Piece]]:
        return [_sample(self.layout, side) for side in self.fields.pair(record)]

    def encode(self, items: list[list[list[Piece]]]) -> Encoded:
        """MindSpeed cuts both sides at one place, and learns all that follows. So each ends at its stop token."""
        sides = [_up_to_the_stop(*self.layout.encode([pair[side] for pair in items])) for side in (0, 1)]
        prompts = np.minimum(*(starts for _, starts in sides))
        columns, prefixes = {}, []
        for name, (ids, _) in zip(SIDES, sides, strict=True):
            in_prompt = _positions(ids) < np.repeat(prompts, ids.lengths)
            columns[f"{name}_input_ids"] = ids
            columns[f"{name}_labels"] = Ragged(np.where(in_prompt, np.int32(IGNORED), ids.ids), ids.lengths)
            prefixes.append(ids.ids[in_prompt])
        longer = np.maximum(*(ids.lengths for ids, _ in sides))
        left_out = reasons(longer > (self.options.max_length or np.inf), Skip(TOO_LONG))
        differing = np.searchsorted(prompts.cumsum(), np.flatnonzero(prefixes[0] != prefixes[1]), "right")
        return without(columns, left_out | dict.fromkeys(differing.tolist(), BadRecord(TWO_PROMPTS)))


def _positions(rows: Ragged) -> Array:
    """Each id's place in its row."""
    positions: Array = np.arange(len(rows.ids)) - np.repeat(rows.offsets[:-1], rows.lengths)
    return positions


def _up_to_the_stop(rows: Ragged, learned: Array) -> tuple[Ragged, Array]:
    """The rows without what follows their last learned id, and where in each the first one is."""
    marked = np.flatnonzero(learned)
    bounds, origins = np.searchsorted(marked, rows.offsets), rows.offsets[:-1]
    lengths = marked[bounds[1:] - 1] + 1 - origins
    return Ragged(rows.ids[_positions(rows) < np.repeat(lengths, rows.lengths)], lengths), marked[bounds[:-1]] - origins


class PairRows(Rows):
    """verl's reward dataset joins three texts, with no template."""

    def prepare(self, record: Record) -> Row:
        sides = self.fields.pair(record)
        if self.layout:
            both = [_sample(self.layout, side) for side in sides]
            return self._texts(both, self.layout.tokenizer), both
        if any(len(side.messages) > 2 or side.tools or len(side.messages[-1]) > 2 for side in sides):
            raise BadRecord("this pair is more than a question and two texts; give --tokenizer, for its chat template")
        replies = {name: side.messages[1]["content"] for name, side in zip(SIDES, sides, strict=True)}
        return {"prompt": sides[0].messages[0]["content"], **replies}, []

    def _texts(self, both: list[list[Piece]], tokenizer: Tokenizer) -> Record:
        joined = [Piece.join(pieces) for pieces in both]
        cut = min(piece.learned[0][0] for piece in joined)
        if len({piece.text[:cut] for piece in joined}) > 1:
            raise BadRecord(TWO_PROMPTS)
        vocabulary = tokenizer.vocabulary
        # verl's tokenizer adds BOS, and verl the end token.
        row = {"prompt": joined[0].text[:cut].removeprefix(vocabulary.decode([*vocabulary.frame.before]))}
        for name, piece in zip(SIDES, joined, strict=True):
            row[name] = piece.text[cut : piece.learned[-1][1]].removesuffix(vocabulary.roles.get("eos_token", ""))
        return {name: text.replace(BREAK, "") for name, text in row.items()}
