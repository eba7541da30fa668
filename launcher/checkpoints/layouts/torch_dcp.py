"""torch's distributed checkpoints, as torchtitan and others save them: shards, and then an index of them."""

import re
from pathlib import Path

from launcher.checkpoints.layouts.base import Layout

# torchtitan's newer back end writes metadata.pkl.
INDEX = r"(?:.*/)?(?:\.metadata|metadata\.pkl)"


def _indexed_shards(path: str) -> list[str]:
    # This is a pickle, which must not be loaded; the names stand in it as plain text.
    return sorted(name.decode() for name in {*re.findall(rb"__\d+_\d+\.distcp", Path(path).read_bytes())})


LAYOUT = Layout(
    "torch-dcp",
    names=("step-{step}", "step_{step}"),
    recognises=lambda listing: listing.has(r".*\.distcp"),
    parts=rf"{INDEX}|.*\.pth?",
    mark=INDEX,
    notes={".metadata": _indexed_shards},
)
