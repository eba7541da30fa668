"""Conversations for supervised fine-tuning."""

from typing import Any

import numpy as np

from launcher.data.build.conversations import choose_layout
from launcher.data.build.conversations.layout import Piece
from launcher.data.build.conversations.messages import is_reply
from launcher.data.build.conversations.records import Fields
from launcher.data.build.conversations.rule import samples
from launcher.data.build.kinds.base import TOO_LONG, Encoded, Kind, any_of, reasons
from launcher.data.build.kinds.rows import Row, Rows
from launcher.data.build.readers import Reader
from launcher.data.dataset.writers import IGNORED
from launcher.data.dataset.writers.indexed import Indexed
from launcher.data.options import Options
from launcher.data.ragged import Ragged
from launcher.data.records import BadRecord, Record, Skip
from launcher.data.tokenizers.tokenizer import Tokenizer


class PackedChat(Kind):
    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self.options, self.fields, self.vocabulary = options, Fields(options), tokenizer.vocabulary
        self.layout = choose_layout(options, tokenizer)
        self.reader = Reader(self.fields.keys)
        self.writer = Indexed(f"{options.destination.name}_packed", ["input_ids", "attention_mask", "labels"], "int32")

    def describe(self) -> dict[str, Any]:
        roles = self.vocabulary.roles
        pad = roles.get("pad_token") or roles.get("eos_token")
        return {"template": self.layout.name, "pad_id": (pad and self.vocabulary.id_of(pad)) or 0}

    def prepare(self, record: Record) -> list[list[Piece]]:
        return samples(self.layout, self.fields.conversation(record), self.options.learn)

    def encode(self, items: list[list[list[Piece]]]) -> Encoded:
        """A record is left out whole, if any of its samples must be."""
        counts = list(map(len, items))
        ids, learned = self.layout.encode([sample for item in items for sample in item])
        labels = Ragged(np.where(learned, ids.ids, np.int32(IGNORED)), ids.lengths)
        limit = self.options.longest or int(ids.lengths.max())
        overlong = any_of(ids.lengths > limit, counts)
        if self.options.overlong == "cut":
            ids, labels = ids.cut(limit), labels.cut(limit)
            keep = np.diff(np.searchsorted(np.flatnonzero(labels.ids != IGNORED), labels.offsets)) > 0
            unanswered = BadRecord(f"there is nothing to learn from in the first {limit} tokens; use --overlong drop")
            left_out = reasons(~any_of(keep, counts), unanswered)
        else:
            keep = ~np.repeat(overlong, counts)
            left_out = reasons(overlong, Skip(TOO_LONG))
        overlong[list(left_out)] = False
        ids, records = ids.select(keep), np.repeat(np.arange(len(items)), counts)[keep]
        starts = np.diff(records, prepend=-1) > 0
        columns = {"input_ids": ids, "attention_mask": Ragged(np.ones_like(ids.ids), ids.lengths)}
        columns |= {"labels": labels.select(keep), "record": Ragged(starts.astype(np.int32), np.ones_like(records))}
        return Encoded(columns, left_out, cut=int(overlong.sum()), further=int((~starts).sum()))


class ChatRows(Rows):
    def prepare(self, record: Record) -> Row:
        conversation = self.fields.conversation(record)
        if len(conversation.learned) < sum(map(is_reply, conversation.messages)):
            raise BadRecord("verl learns every reply, but one here is empty or not to be learned; leave out .parquet")
        if unknown := conversation.variables.keys() - {"enable_thinking"}:
            raise BadRecord(f"verl takes no {min(unknown)} from a record; leave out .parquet")
        row: Record = {"messages": conversation.messages}
        if conversation.tools:
            row["tools"] = conversation.tools
        return row | conversation.variables, [self.layout.sample(conversation).pieces] if self.layout else []
