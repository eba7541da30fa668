"""Reading a number from a file of torch.save's, without torch and without running its pickle."""

import re

MAX_PICKLE_BYTES = 64 << 20
# After a key come the opcode that memoizes it, if any, and then an integer of one, two or four bytes.
INTEGER = rb"(?:q.|r....|\x94)?(?:K(.)|M(..)|J(....))"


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
    length = re.escape(bytes([len(key)]))
    found = re.search(rb"(?:X%b\0\0\0|\x8c%b)%b%b" % (length, length, key.encode(), INTEGER), pickle, re.DOTALL)
    return int.from_bytes(found[found.lastindex or 0], "little") if found else None
