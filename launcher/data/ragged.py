"""Many sequences of ids in one flat array, so that no id is ever a Python object."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Ragged:
    ids: Array  # int32
    lengths: Array

    @staticmethod
    def of(rows: Sequence[Sequence[int]]) -> "Ragged":
        return Ragged(np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64))

    @staticmethod
    def packed(rows: Sequence[bytes]) -> "Ragged":
        """From each row's int32 bytes."""
        return Ragged(np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64) // 4)

    @cached_property
    def offsets(self) -> Array:
        """Where each row starts, and then where the last one ends."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def __iter__(self) -> Iterator[Array]:
        return (self.ids[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def select(self, keep: Array) -> "Ragged":
        return self if keep.all() else Ragged(self.ids[np.repeat(keep, self.lengths)], self.lengths[keep])

    def cut(self, length: int) -> "Ragged":
        if not (self.lengths > length).any():
            return self
        return Ragged(np.concatenate([row[:length] for row in self]), np.minimum(self.lengths, length))

    def append(self, token: int) -> "Ragged":
        view = self.ids.data
        rows = [view[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return Ragged(np.frombuffer(np.int32(token).tobytes().join([*rows, b""]), np.int32), self.lengths + 1)

    def prepend(self, token: int) -> "Ragged":
        return Ragged(np.insert(self.ids, self.offsets[:-1], token), self.lengths + 1)

    def merge(self, counts: Sequence[int]) -> "Ragged":
        """Join the first counts[0] rows into one, then the next counts[1], and so on."""
        return Ragged(self.ids, np.diff(self.offsets[np.cumsum([0, *counts])]))
