"""Lightning: one `.ckpt` file a save, or with a sharded strategy a folder of that name."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from launcher.checkpoints.layouts.base import Layout, Listing, Straggler
from launcher.checkpoints.pickles import pickled_number, read_pickle

# Where the step is in a folder that FSDP or DeepSpeed saved.
SHARDED = ("meta.pt", "checkpoint/mp_rank_00_model_states.pt", "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt")
OWN_NAME = re.compile(r"last(-v\d+)?\.ckpt|.*(epoch|step)=")
PATTERN = "*.ckpt"


def _numbers(folder: str, names: list[str]) -> dict[str, int | None]:
    steps: dict[str, int | None] = {}
    weights_only = set()
    for name in (name for name in names if name.endswith(".ckpt")):
        path = f"{folder}/{name}"
        file = next(filter(os.path.isfile, (path, *(f"{path}/{inner}" for inner in SHARDED))), None)
        step, is_whole, has_optimizer = _read(file, *_version(file)) if file else (None, False, False)
        if step is not None and not has_optimizer and file == path:
            weights_only.add(name)
        if named := re.search(r"(?<![a-z])step=([0-9]{1,18})", name):
            steps[name] = int(named[1])
        elif step is not None or (not is_whole and OWN_NAME.match(name)):
            steps[name] = step
    # Weights alone are an export or a pretrained model, unless they are all that the trainer saves.
    whole = {name: step for name, step in steps.items() if name not in weights_only}
    return whole or {name: step for name, step in steps.items() if OWN_NAME.match(name)}


def _version(file: str) -> tuple[int, int]:
    stat = os.stat(file)
    return stat.st_mtime_ns, stat.st_size


@lru_cache(maxsize=10_000)
def _read(file: str, *version: int) -> tuple[int | None, bool, bool]:
    pickle = read_pickle(file)
    return pickled_number(pickle, "global_step"), bool(pickle), b"optimizer_states" in pickle


def _faults(listing: Listing) -> Iterator[str]:
    if not listing.is_file:
        yield from map(Straggler, listing.missing(["meta.pt"]))


LAYOUT = Layout(
    "lightning",
    names=(PATTERN,),
    recognises=lambda listing: listing.save.pattern == PATTERN,
    faults=_faults,
    mark=r".*\.ckpt|meta\.pt",
    numbers=_numbers,
)
