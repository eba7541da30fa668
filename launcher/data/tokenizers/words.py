"""A faster engine for tokenizers that never join across certain boundaries: ask the reference once for each word."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, pairwise

from launcher.data.ragged import Ragged

WINDOW = 1 << 20
BUDGET = 192 << 20
COST_OF_ENTRY = 160


class WordCache:
    def __init__(self, pattern: str, reference: Callable[[list[str]], Ragged]) -> None:
        """Wherever a search for `pattern` starts, its match must end at a boundary that no token crosses."""
        self.pattern = re.compile(pattern)
        self.reference = reference
        self.known: dict[str, bytes] = {}
        self.used = 0

    def __call__(self, texts: list[str]) -> Ragged:
        if max(map(len, texts), default=0) <= WINDOW:
            return Ragged.packed(self._look_up(list(map(self.pattern.findall, texts))))
        return Ragged.packed([b"".join(self._windows(text)) for text in texts])

    def _windows(self, text: str) -> Iterator[bytes]:
        start = 0
        while start < len(text):
            word = self.pattern.search(text, start + WINDOW)
            stop = word.end() if word else len(text)
            yield from self._look_up([self.pattern.findall(text, start, stop)])
            start = stop

    def _look_up(self, texts: list[list[str]]) -> list[bytes]:
        if self.used > BUDGET:
            self.known, self.used = {}, 0
        if new := list(set(chain.from_iterable(texts)).difference(self.known)):
            encoded = self.reference(new)
            flat, offsets = encoded.ids.tobytes(), (4 * encoded.offsets).tolist()
            self.known.update(zip(new, [flat[start:stop] for start, stop in pairwise(offsets)], strict=True))
            self.used += COST_OF_ENTRY * len(new) + 2 * sum(map(len, new)) + len(flat)
        ids_of = self.known.__getitem__
        return [b"".join(map(ids_of, words)) for words in texts]
