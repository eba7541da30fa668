"""Any other trainer's folder, and what holds in every layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from launcher.checkpoints.layouts.listing import Layout, Listing

TEMPORARY = re.compile(r"(\.(tmp|temp|part|partial|incomplete)|\.tmp[.\-_]\w+)$|(^|/)\.tmp\w+$", re.MULTILINE)
NUMBERED = re.compile(r"(.*-)\d+-of-(\d+)(\.safetensors|\.bin)")
# Files whose whole job is to exist.
MARKER = re.compile(
    r"(.*[/._-])?(done|success|completed?|finished|commit(ted)?|ready|ok|lock|gitkeep|__init__\.py)", re.IGNORECASE
)


def common_faults(listing: Listing, files: Iterable[str]) -> Iterator[str]:
    """Signs of a save under way, and shards that an index or their own numbering calls for."""
    if any(sign in listing.text for sign in (".tmp", ".temp", ".part", ".incomplete")):
        yield from (f"{path} is a temporary file" for path in sorted(listing.paths) if TEMPORARY.search(path))
    numbered: Counter[tuple[str, int, str]] = Counter()
    for path in files:
        if path in listing.notes and isinstance(shards := listing.notes[path], list):
            yield from listing.missing(_beside(path, shard) for shard in shards)
        elif path.endswith(".distcp"):
            if not {_beside(path, ".metadata"), _beside(path, "metadata.json")} & listing.paths:
                yield f"{_beside(path, '.metadata')} is missing"
        elif "-of-" in path and (match := NUMBERED.fullmatch(path)):
            numbered[match[1], int(match[2]), match[3]] += 1
    for (stem, total, suffix), count in numbered.items():
        if count < total:
            yield f"only {count} of {total} files {stem}*{suffix} are there"


def may_be_empty(listing: Listing, path: str) -> bool:
    """A rank with nothing to save leaves an empty shard, which torch's index does not name."""
    shards = listing.notes.get(_beside(path, ".metadata")) if path.endswith(".distcp") else None
    return bool(shards and path.rpartition("/")[2] not in shards)


def _beside(path: str, name: str) -> str:
    return path[: path.rfind("/") + 1] + name


def _files(listing: Listing) -> list[str]:
    return [path for path in listing.paths if not path.endswith("/") and not MARKER.fullmatch(path)]


def _faults(listing: Listing, tracked: bool) -> Iterator[str]:
    if listing.before and listing.holders < listing.before.holders:
        yield f"it is on {listing.holders} of the {listing.before.holders} nodes that hold {listing.before.step.name}"
    if not _files(listing):
        yield "it holds no data"


LAYOUT = Layout("generic", lambda listing: True, _faults, _files)
