"""One module a trainer: what its saves are called, what shows that one is whole, and its tracker."""

from pathlib import PurePath

from launcher.checkpoints.layouts import (
    accelerate,
    deepspeed,
    generic,
    hf_trainer,
    lightning,
    megatron,
    ray_train,
    torch_dcp,
    verl,
)
from launcher.checkpoints.layouts.base import Layout, Listing
from launcher.checkpoints.names import name_regex

# The first that recognises a save's files is its layout.
LAYOUTS = (
    ray_train.LAYOUT,
    verl.FSDP,
    verl.MEGATRON,
    megatron.LAYOUT,
    hf_trainer.LAYOUT,
    accelerate.LAYOUT,
    deepspeed.LAYOUT,
    lightning.LAYOUT,
    torch_dcp.LAYOUT,
)
NAMES = tuple(dict.fromkeys(name for layout in LAYOUTS for name in layout.names))
TRACKERS = {layout.tracker.name: layout.tracker for layout in LAYOUTS if layout.tracker}
COPIES = {name: source for layout in LAYOUTS for name, source in layout.copies.items()}
NOTES = {end: read for layout in (*LAYOUTS, generic.LAYOUT) for end, read in layout.notes.items()}
EXAMPLES = "global_step_10, iter_0000010, checkpoint-10 or step-10"


def recognise(listing: Listing) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.recognises(listing)), None)


def numbered(name: str, pattern: str = "") -> tuple[int, str] | None:
    """The step that a name gives, and the pattern that it fits."""
    for form in (pattern,) if pattern else NAMES:
        if (match := name_regex(form).fullmatch(name)) and match.lastindex:
            return int(match[1]), form
    return None


def enclosing_save(path: PurePath, pattern: str = "") -> tuple[PurePath, int] | None:
    """The innermost save that `path` is, or lies in, and its step."""
    return next(((save, found[0]) for save in (path, *path.parents) if (found := numbered(save.name, pattern))), None)
