"""Real English and Chinese text for the benchmarks, taken from Debian's packages and kept in .cache/."""

import gzip
import io
import re
import subprocess
import tarfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import orjson

CACHE = Path(__file__).parents[1] / ".cache"
DOCUMENT_CHARS = 3000
# Each package, and the files in it that hold prose.
PACKAGES = {
    "dict-gcide": r"\.dict\.dz$",
    "linux-doc-6.1": r"/Documentation/.*\.(rst|txt)\.gz$",
    "python3.11-doc": r"\.rst\.txt$",
    "manpages-zh": r"/man/zh_.*\.gz$",
    "fortunes-zh": r"/fortunes/[^./]+$",
    "debian-reference-zh-cn": r"\.(txt\.gz|html)$",
}


def cached(name: str, chunks: Callable[[], Iterable[bytes]]) -> Path:
    path = CACHE / "corpus" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.draft")
        with draft.open("wb") as file:
            file.writelines(chunks())
        draft.replace(path)
    return path


def jsonl(name: str, records: Callable[[], Iterable[object]]) -> Path:
    return cached(name, lambda: (orjson.dumps(record) + b"\n" for record in records()))


def corpus() -> Path:
    """About 100 MB of JSONL, in documents of 3,000 characters."""
    return jsonl(
        "corpus.jsonl",
        lambda: (
            {"text": text[start : start + DOCUMENT_CHARS]}
            for text in chain.from_iterable(map(_texts, PACKAGES))
            for start in range(0, len(text), DOCUMENT_CHARS)
        ),
    )


def documents() -> list[str]:
    return [orjson.loads(line)["text"] for line in corpus().read_bytes().splitlines()]


def _texts(package: str) -> Iterator[str]:
    folder = CACHE / "debs"
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.glob(f"{package}_*.deb")):
        subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
    archive = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", max(folder.glob(f"{package}_*.deb"))])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in sorted(tar.getmembers(), key=lambda member: member.name):
            if member.isfile() and re.search(PACKAGES[package], member.name) and (file := tar.extractfile(member)):
                data = file.read()
                yield (gzip.decompress(data) if member.name.endswith((".gz", ".dz")) else data).decode(errors="replace")
