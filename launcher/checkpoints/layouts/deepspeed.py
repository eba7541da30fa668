"""DeepSpeed, also under OpenRLHF: files for each rank, in a save's folder or in one inside it."""

from collections.abc import Iterator

from launcher.checkpoints.layouts.base import Doubt, Layout, Listing, Straggler, Tracker, gaps
from launcher.checkpoints.pickles import pickled_number, read_pickle

INSIDE = r"(?:[^/\n]+/)?"
STATES = rf"{INSIDE}[^/\n]*_(?:model|optim)_states\.pt"
FIRST_MODEL_STATES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
# Rank 0 writes it before the other ranks have finished.
TRACKER = Tracker("latest", by_name=True)
# OpenRLHF's PPO saves its critic beside its actor, each with a tracker.
COMPANIONS = {"_actor": "_critic"}


def rank_faults(listing: Listing) -> Iterator[str]:
    if not listing.has(r".*model_states\.pt"):
        yield "it has no model states"
    yield from gaps(listing.find(rf"{INSIDE}()mp_rank_(\d+)_model_states\.pt"), "model states")
    counts = set()
    for kind in "model", "optim":
        ranks = listing.find(rf"{INSIDE}\w*zero_pp_rank_(\d+)_mp_rank_(\d+)_{kind}_states\.pt")
        yield from gaps(ranks, f"{kind} states")
        counts.add(len(ranks))
        if 0 < (found := len({rank for rank, _ in ranks})) < (expected := declared_ranks(listing) or 0):
            yield Straggler(f"only {found} of {expected} ranks have their {kind} states")
    if len(counts - {0}) > 1:
        yield Straggler("its ranks have not all saved both model and optim states")


def declared_ranks(listing: Listing) -> int | None:
    return next((note for path, note in listing.notes.items() if path.endswith(FIRST_MODEL_STATES)), None)


def _faults(listing: Listing) -> Iterator[str]:
    yield from rank_faults(listing)
    if not listing.has(r".*optim_states\.pt"):
        yield Doubt("it has no optim states")


LAYOUT = Layout(
    "deepspeed",
    names=("global_step{step}",),
    recognises=lambda listing: listing.has(STATES),
    faults=_faults,
    parts=STATES,
    tracker=TRACKER,
    ranks=declared_ranks,
    notes=dict.fromkeys(FIRST_MODEL_STATES, lambda path: pickled_number(read_pickle(path), "dp_world_size")),
)
