"""Megatron-LM and MindSpeed: a folder for each rank, or the distributed format."""

from collections.abc import Iterator

from launcher.checkpoints.layouts.listing import Layout, Listing, gaps

RANK = r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?/.*"
RANK_FOLDER = r"(mp_rank_[\d_]+/).*"
DISTRIBUTED = r"[^/\n]*\.distcp|\.metadata|common\.pt"


def _recognises(listing: Listing) -> bool:
    return listing.step.prefix == "iter_" and listing.has(f"{RANK}|{DISTRIBUTED}")


def _faults(listing: Listing, tracked: bool) -> Iterator[str]:
    folders = sorted(listing.find(RANK_FOLDER))
    if not folders:
        yield from listing.missing(["metadata.json"])
        return
    yield from listing.missing(f"{folder}model_optim_rng.pt" for folder in folders)
    yield from gaps(listing.find(RANK), "folder")
    # No name gives the grid's size, so only the save before can show that the last ranks are absent.
    yield from listing.lacking(RANK_FOLDER)
    if not tracked:
        yield from listing.lacking(r"mp_rank_.*/distrib_optim\.pt")


LAYOUT = Layout("megatron", _recognises, _faults)
