"""accelerate's `save_state`: the model, the optimizer, each rank's RNG state, and then the script's own objects."""

import re
from collections.abc import Iterable, Iterator

from launcher.checkpoints.layouts import deepspeed
from launcher.checkpoints.layouts.base import Layout, Listing, gaps

PARTS = r"(?:optimizer|scheduler|sampler|dl_state_dict)(?:_\d+)?\.bin|(?:random_states|custom_checkpoint)_\d+\.pkl"


def rotates_everything(folder_name: str, entries: Iterable[str]) -> bool:
    """With automatic names, its `total_limit` sorts every entry of checkpoints/ by a number in the name."""
    return folder_name == "checkpoints" and all(re.fullmatch(r"checkpoint_\d+", name) for name in entries)


def _faults(listing: Listing) -> Iterator[str]:
    yield from listing.missing(["random_states_0.pkl"])
    yield from gaps(listing.find(r"()random_states_(\d+)\.pkl"), "RNG state")
    if not listing.has(rf"(?!{PARTS}|scaler\.pt).*[^/\n]"):
        yield "it holds no weights"
    if listing.has(deepspeed.STATES):
        yield from deepspeed.rank_faults(listing)


LAYOUT = Layout(
    "accelerate",
    names=("checkpoint_{step}", "step_{step}"),
    recognises=lambda listing: listing.has(PARTS) and listing.has(r"random_states_\d+\.pkl|.*model.*"),
    faults=_faults,
    parts=f"{PARTS}|{deepspeed.STATES}",
    mark=r"random_states_0\.pkl",
    ranks=deepspeed.declared_ranks,
)
