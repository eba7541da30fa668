"""Reading a number from a file of torch.save's, without torch and without running its pickle."""

import re

MAX_PICKLE_BYTES = 64 << 20
MEMO = rb"(?:q(.)|r(....)|\x94)?"
INTEGER = rb"(?:K(.)|M(..)|J(....))"


def read_pickle(path: str) -> bytes:
    """Empty where the file is no whole archive of torch's."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            name = next((name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl"), None)
            with archive.open(name or "data.pkl") as member:
                return member.read(MAX_PICKLE_BYTES)
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile, KeyError, EOFError, NotImplementedError):
        return b""


def pickled_number(pickle: bytes, key: str) -> int | None:
    """A key is spelt out at its first use, which may be an optimizer's, and referred to by number after that."""
    length = re.escape(bytes([len(key)]))
    spelt = rb"(?:X%b\0\0\0|\x8c%b)%b%b" % (length, length, key.encode(), MEMO)
    uses = [spelt]
    for short, long in re.findall(spelt, pickle, re.DOTALL):
        uses += [re.escape(b"h" + short if short else b"j" + long)] if short or long else []
    found = next(filter(None, (re.search(use + INTEGER, pickle, re.DOTALL) for use in uses)), None)
    return int.from_bytes(found[found.lastindex or 0], "little") if found else None
