"""Why a record may be left out, and looking inside one."""

import reprlib
from typing import Any

Record = dict[str, Any]


class Skip(Exception):
    """A sound record that makes no sample. It is counted under this reason, and the run goes on."""


class BadRecord(Exception):
    """A faulty record. It stops the run, unless bad records are to be skipped."""


class PastLimit(BadRecord):
    """Input too large to read. It always stops the run, since all that follows would be lost."""


def show(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value)


def value_of(record: Record, key: str) -> Any:
    """The field of this name, or else the one whose name differs only in case."""
    alike = [key] if key in record else [name for name in record if name.lower() == key.lower()]
    if len(alike) != 1:
        raise BadRecord(f"there is no {key!r} field; this record has {show(list(record))}")
    return record[alike[0]]


def lowered(record: Record) -> Record:
    """With names in lower case, but for those that would then clash."""
    return {key if key.lower() in record else key.lower(): value for key, value in record.items()}


def text_of(record: Record, key: str) -> str:
    if isinstance(value := record.get(key), str) or isinstance(value := value_of(record, key), str):
        return value
    raise BadRecord(f"{key!r} is {show(value)}, not text")
