"""Telling a whole file from one that was cut short, by reading only its ends."""

import json
import math
import os
import re
from collections.abc import Callable

ZIP_START, ZIP_END, ZIP_END_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22
MAX_PARSED_JSON = 1 << 20
MAX_SAFETENSORS_HEADER = 100_000_000  # The format's own limit.

Read = Callable[[int, int], bytes]


def fault_in(path: str) -> str | None:
    """What is wrong with a file. A file that cannot be read is not known to be damaged, so that raises."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return "is gone"
    try:
        size = os.fstat(descriptor).st_size
        if not size:
            return "is empty"
        is_whole = CHECKS.get(path.rpartition(".")[2], _archive_is_whole)
        whole = is_whole(lambda start, length: os.pread(descriptor, length, max(0, start)), size)
        return None if whole else "is truncated"
    finally:
        os.close(descriptor)


def _archive_is_whole(read: Read, size: int) -> bool:
    """torch.save writes a zip, under any suffix. Of other formats nothing can be said."""
    if not ZIP_START.startswith(read(0, len(ZIP_START))):
        return True
    if size > ZIP_END_SIZE and read(size - ZIP_END_SIZE, len(ZIP_END)) == ZIP_END:
        return True
    # The end record may be followed by its comment, and by a direct-I/O writer's padding.
    _, found, record = read(size - 4096, 4096).rpartition(ZIP_END)
    length = ZIP_END_SIZE - len(ZIP_END) + int.from_bytes(record[16:18], "little")
    return bool(found) and len(record) >= length and not record[length:].strip(b"\0")


def _safetensors_is_whole(read: Read, size: int) -> bool:
    length = int.from_bytes(read(0, 8), "little")
    if length > min(size - 8, MAX_SAFETENSORS_HEADER):
        return False
    try:
        ends = [
            entry["data_offsets"][1] for name, entry in json.loads(read(8, length)).items() if name != "__metadata__"
        ]
        return bool(size >= 8 + length + max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _json_is_whole(read: Read, size: int) -> bool:
    if size > MAX_PARSED_JSON:
        return read(size - 64, 64).rstrip().endswith((b"}", b"]"))
    try:
        json.JSONDecoder().raw_decode(read(0, size).decode("utf-8-sig", "replace").lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _pickle_is_whole(read: Read, size: int) -> bool:
    # torch's old format begins as a protocol 2 pickle, and ends in raw tensors.
    if re.match(rb"\x80([\x03-\x05]|$)", read(0, 2)):
        return read(size - 1, 1) == b"."
    return _archive_is_whole(read, size)


def _array_is_whole(read: Read, size: int) -> bool:
    header, newline, _ = read(0, 4096)[10:].partition(b"\n")
    match = re.search(rb"'descr': '.[biufc](\d+)'.*'shape': \(([\d, ]*)\)", header)
    if not match:
        return bool(newline) or size > 4096
    return size >= 11 + len(header) + int(match[1]) * math.prod(map(int, re.findall(rb"\d+", match[2])))


CHECKS = {
    "safetensors": _safetensors_is_whole,
    "json": _json_is_whole,
    "metadata": _pickle_is_whole,
    "pkl": _pickle_is_whole,
    "pickle": _pickle_is_whole,
    "npy": _array_is_whole,
}
