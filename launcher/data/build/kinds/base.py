"""The contract of a kind of dataset."""

from typing import Any, NamedTuple

import numpy as np

from launcher.data.build.readers import Reader
from launcher.data.dataset.writers import Writer
from launcher.data.dataset.writers.indexed import Indexed, narrowest_type
from launcher.data.dataset.writers.pickled import Pickled
from launcher.data.options import Options
from launcher.data.ragged import Array, Ragged
from launcher.data.records import BadRecord, Record, Skip
from launcher.data.tokenizers.tokenizer import Tokenizer

EMPTY, TOO_LONG = "empty", "too long"


class Encoded(NamedTuple):
    samples: Any  # what the kind's writer packs
    left_out: dict[int, Skip | BadRecord]  # by position in the batch
    cut: int = 0
    further: int = 0  # samples beyond one a record


class Kind:
    reader: Reader
    writer: Writer

    def describe(self) -> dict[str, Any]:
        """Choices that were made for the user, for the log and the manifest."""
        return {}

    def prepare(self, record: Record) -> Any:
        """Check one record and take what is needed from it, or raise Skip or BadRecord."""
        raise NotImplementedError

    def encode(self, items: list[Any]) -> Encoded:
        raise NotImplementedError


def sequence_writer(options: Options, tokenizer: Tokenizer) -> Writer:
    name = options.destination.name
    return (
        Pickled(name) if options.to_pickle else Indexed(name, [options.key], narrowest_type(tokenizer.vocabulary.size))
    )


def reasons(where: Array, why: Skip | BadRecord) -> dict[int, Skip | BadRecord]:
    return dict.fromkeys(np.flatnonzero(where).tolist(), why)


def any_of(where: Array, counts: list[int]) -> Array:
    """For each record, whether it holds for any of its samples. `counts` says how many each record has."""
    found: Array = np.logical_or.reduceat(where, np.cumsum([0, *counts[:-1]]))
    return found


def without(columns: dict[str, Ragged], left_out: dict[int, Skip | BadRecord], cut: int = 0) -> Encoded:
    keep = np.ones(len(next(iter(columns.values())).lengths), bool)
    keep[list(left_out)] = False
    return Encoded({key: column.select(keep) for key, column in columns.items()}, left_out, cut)
