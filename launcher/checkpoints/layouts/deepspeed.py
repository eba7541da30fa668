"""DeepSpeed: files for each rank, in a step's folder or in one inside HF Trainer's."""

from collections.abc import Iterator

from launcher.checkpoints.layouts.listing import Layout, Listing, gaps

INSIDE = r"(?:global_step\d+/)?"
STATES = rf"{INSIDE}([^/\n]*_(?:model|optim)_states\.pt)"


def _recognises(listing: Listing) -> bool:
    return listing.step.prefix == "global_step" and listing.has(STATES)


def rank_faults(listing: Listing) -> Iterator[str]:
    if not listing.has(r".*model_states\.pt"):
        yield "it has no model states"
    yield from gaps(listing.find(rf"{INSIDE}()mp_rank_(\d+)_model_states\.pt"), "model states")
    counts = set()
    for kind in "model", "optim":
        ranks = listing.find(rf"{INSIDE}\w*zero_pp_rank_(\d+)_mp_rank_(\d+)_{kind}_states\.pt")
        yield from gaps(ranks, f"{kind} states")
        counts.add(len(ranks))
    if len(counts - {0}) > 1:
        yield "its ranks have not all saved both model and optim states"
    # `latest` is written before the other ranks have finished, so it does not excuse this.
    yield from listing.lacking(STATES)


def _faults(listing: Listing, tracked: bool) -> Iterator[str]:
    yield from rank_faults(listing)
    if not (tracked or listing.before or listing.has(r".*optim_states\.pt")):
        yield "it has no optim states, and `latest` does not name it"


LAYOUT = Layout("deepspeed", _recognises, _faults)
