"""One module a trainer, each judging a listing of a step's files."""

from launcher.checkpoints.layouts import deepspeed, generic, hf_trainer, megatron, verl
from launcher.checkpoints.layouts.listing import Layout, Listing

KNOWN = (verl.FSDP, verl.MEGATRON, megatron.LAYOUT, hf_trainer.LAYOUT, deepspeed.LAYOUT)


def layout_of(listing: Listing) -> Layout:
    """A save that was cut before any telling file appeared has the layout of the save before."""
    if layout := _recognised(listing):
        return layout
    before = listing.before
    layout = _recognised(before) if before else None
    # Only a save that is whole in its layout shows which trainer writes here.
    if before and layout and not any(layout.faults(before, True)):
        return layout
    return generic.LAYOUT


def _recognised(listing: Listing) -> Layout | None:
    return next((layout for layout in KNOWN if layout.recognises(listing)), None)
