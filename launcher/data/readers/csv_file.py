"""CSV, as programs and spreadsheets save it."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from launcher.data.inputs import InputFile
from launcher.data.readers.base import Batch, Format, Row, Slice
from launcher.data.readers.stream import BLOCK, MAX_RECORD, Stream, check_record_size, decode
from launcher.data.records import BadRecord, Record, show

DELIMITERS = ",;\t|"
# Titles and notes may stand above the header.
HEADER_WITHIN = 20


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class Cells:
    """A slice's rows, and how far they reach."""

    def __init__(self, piece: Slice, header: Header) -> None:
        self.stream = Stream(piece)
        self.header = header
        self.lines = self.offset = self.row_offset = 0

    def __iter__(self) -> Iterator[tuple[int, Record | BadRecord]]:
        csv.field_size_limit(2 * MAX_RECORD)
        lines = islice(self._lines(), 0 if self.stream.piece.start else self.header.line, None)
        reader = csv.reader(lines, delimiter=self.header.delimiter, strict=True)
        while True:
            line = self.lines + 1 if self.lines or self.stream.piece.start else self.header.line + 1
            self.row_offset = self.offset
            try:
                cells = next(reader)
                if any(map(str.strip, cells)):
                    yield line, self._record(cells)
            except StopIteration:
                return
            except csv.Error as error:
                yield line, BadRecord(f"bad CSV: {error}; a quote must be closed, and doubled inside a quoted cell")
            except BadRecord as fault:
                yield line, fault

    def _lines(self) -> Iterator[str]:
        for block in self.stream.whole_lines():
            check_record_size(self.offset - self.row_offset)
            for line in block.splitlines(keepends=True):
                self.lines += 1
                self.offset += len(line)
                yield line.decode("latin-1")  # cells are decoded one by one, so that a bad one spoils only its row

    def _record(self, cells: list[str]) -> Record:
        names = self.header.names
        if any(cells[len(names) :]):
            raise BadRecord(f"{len(cells)} cells under a header of {len(names)}; quote text that holds the separator")
        return {name: decode(cell.encode("latin-1")) for name, cell in zip(names, cells, strict=False)}


class CsvFile(Format):
    def read(self, piece: Slice) -> Iterator[Batch]:
        try:
            cells = Cells(piece, self._header(piece.file))
        except BadRecord as fault:
            yield Batch([(1, fault)], 0, piece.size, 0)
            return
        rows: list[Row] = []
        done = 0
        for row in cells:
            rows.append(row)
            if cells.offset - done >= BLOCK:
                yield Batch(rows, cells.lines, cells.stream.position, cells.offset - done)
                rows, done = [], cells.offset
        yield Batch(rows, cells.lines, cells.stream.position, cells.offset - done)

    def cuts(self, file: InputFile, size: int) -> Iterator[int]:
        try:
            cells, last = Cells(Slice.whole(file), self._header(file)), 0
        except BadRecord:
            return
        for _, record in cells:
            if cells.offset - last >= size and not isinstance(record, BadRecord):
                last = cells.offset
                yield cells.stream.byte_order_mark + last

    def _header(self, file: InputFile) -> Header:
        """The first line to name a wanted column, under whichever separator makes it do so."""
        wanted = {key.lower(): key for key in self.keys}
        lines = (line for block in Stream(Slice.whole(file)).whole_lines() for line in block.splitlines())
        top = [line[: 1 << 16].decode(errors="replace").replace("\0", "") for line in islice(lines, HEADER_WITHIN)]
        for number, line in enumerate(top, 1):
            for delimiter in DELIMITERS:
                names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                names = [name if name in self.keys else wanted.get(name.lower(), name) for name in names]
                if repeated := [key for key in self.keys if names.count(key) > 1]:
                    raise BadRecord(f"two columns are named {repeated[0]!r}; rename one")
                if any(name in self.keys for name in names):
                    return Header(number, "\t" if len(names) == 1 and ".tsv" in file.path else delimiter, names)
        if not any(top):
            return Header(0, ",", [])
        raise BadRecord(f"no header names a column {' or '.join(map(repr, self.keys))}; the file starts {show(top[0])}")
