"""Megatron-LM, Megatron-Bridge and MindSpeed: a folder for each rank, or a distributed format."""

from collections import defaultdict
from collections.abc import Iterator

from launcher.checkpoints.layouts.base import Doubt, Layout, Listing, Tracker

RANK = r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?/.*"
DISTRIBUTED = r"[^/\n]*\.distcp|\.metadata|common\.pt"
TRACKER = Tracker("latest_checkpointed_iteration.txt")
# Converted initial weights: the tracker may name them, but they are no progress.
RELEASE = "release"


def _recognises(listing: Listing) -> bool:
    return listing.save.pattern == "iter_{step}" and listing.has(f"{RANK}|{DISTRIBUTED}")


def _faults(listing: Listing) -> Iterator[str]:
    if folders := sorted(listing.find(r"(mp_rank_[\d_]+/).*")):
        lacking = list(listing.missing(f"{folder}model_optim_rng.pt" for folder in folders))
        yield from lacking if len(lacking) < len(folders) or not listing.has(r".*/model.*") else map(Doubt, lacking)
        yield from _rank_faults(listing)
    elif not listing.has(r"(?!common\.pt|train_state\.pt|.*\.(json|yaml)$|\.metadata|tokenizer/).*[^/\n]"):
        yield "it holds no weights"
    elif "common.pt" in listing.paths:
        # Only torch_dist has these two; torch_dcp and fsdp_dtensor end with torch's own index.
        yield from map(Doubt, listing.missing(["metadata.json"]))


def _rank_faults(listing: Listing) -> Iterator[str]:
    """Experts share the ranks of tensor parallelism, so a stage has max(TP, EP) folders, or more, up to TP x EP."""
    ranks = {tuple(int(number or 0) for number in rank) for rank in listing.find(RANK)}
    sizes = [max(axis) + 1 for axis in zip(*ranks, strict=True)]
    stages = defaultdict(set)
    for tensor, stage, expert in ranks:
        stages[stage].add((tensor, expert))
    has_experts = listing.has(r"mp_rank_\d+_\d+_\d+/.*")
    is_even = not has_experts or all(folders == stages.get(0) for folders in stages.values())
    is_filled = all(len({*axis}) == size for axis, size in zip(zip(*ranks, strict=True), sizes, strict=True))
    if not (is_even and is_filled) or any(len(ranks) % size for size in sizes):
        yield Doubt(f"its {len(ranks)} mp_rank folders leave some ranks out")


LAYOUT = Layout(
    "megatron",
    names=("iter_{step}",),
    recognises=_recognises,
    faults=_faults,
    parts=r"mp_rank_[\d_]+/(?:model_optim_rng|distrib_optim)\.pt|\.metadata|metadata\.json|(?:common|train_state)\.pt",
    tracker=TRACKER,
    # Megatron-Bridge reads this before the tracker.
    copies={"latest_train_state.pt": "train_state.pt"},
)
