"""verl: a folder for each role (actor, critic), or for SFT the step's own, in FSDP's or Megatron's form."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from launcher.checkpoints.layouts.listing import WEIGHTS, Layout, Listing, data_files

ROLE = r"(?:actor/|critic/)?"
KINDS = ("model", "optim", "extra_state")
SHARD = rf"({ROLE})(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt"
DATA_STATE = r"data(?:_\d+)?\.pt"
DIST_CKPT = rf"({ROLE}(?:model/|optimizer/|extra/)?dist_ckpt/)"
# What each save of one job holds, whatever the number of ranks.
FSDP_PARTS = rf"({ROLE}(?:model|optim|extra_state)(?=_world_size)|data(?:_0)?\.pt|{ROLE}huggingface/model).*"
MEGATRON_PARTS = rf"{ROLE}(?:(?:\w+/)?dist_ckpt/metadata|ckpt_contents)\.json|data\.pt"
# People merge and evaluate into a step's folder; what they leave there is no part of the save.
OWN_FILE = re.compile(
    rf"{ROLE}((model|optimizer|extra|huggingface|dist_ckpt|lora_adapter|adapter_checkpoint)/.*|[^/]*)"
)


def _is_fsdp(listing: Listing) -> bool:
    if listing.step.prefix != "global_step_":
        return False
    # Rotation removes the roles' folders, and leaves the data loader's state.
    rotated = all(re.fullmatch(rf"{DATA_STATE}|.*/", path) for path in listing.paths)
    return rotated or listing.has(rf"{SHARD}.*|{ROLE}fsdp_config\.json")


def _is_megatron(listing: Listing) -> bool:
    signs = rf"{DIST_CKPT}.*|{ROLE}(transformer_config|ckpt_contents)\.json|actor/(model/)?huggingface/.*"
    return listing.step.prefix == "global_step_" and listing.has(signs)


def _roles(listing: Listing) -> list[str]:
    roles = listing.find(r"(actor/|critic/).*")
    return sorted({"actor/", *roles}) if roles or listing.has(r"data\.pt") else [""]


def _fsdp_faults(listing: Listing, tracked: bool) -> Iterator[str]:
    ranks: defaultdict[tuple[str, str, int], set[int]] = defaultdict(set)
    for role, kind, world, rank in listing.find(SHARD):
        ranks[role, kind, int(world)].add(int(rank))
    for (role, kind, world), present in sorted(ranks.items()):
        if (absent := next((rank for rank in range(world) if rank not in present), None)) is not None:
            yield f"{role}{kind}_world_size_{world}_rank_{absent}.pt is missing"
    # A job may save fewer kinds. The tracker, the data loader's state or the save before tells that from a torn save.
    ended = tracked or listing.has(DATA_STATE) or (listing.before and listing.before.has(SHARD))
    saved = {(role, kind) for role, kind, _ in ranks}
    for role in _roles(listing):
        for kind in KINDS[:1] if ended else KINDS:
            if (role, kind) not in saved:
                yield f"{role or 'it'} has no {kind} shards"
    if not tracked:
        yield from listing.lacking(FSDP_PARTS)


def _megatron_faults(listing: Listing, tracked: bool) -> Iterator[str]:
    # An asynchronous save writes data.pt first, so that proves nothing here.
    yield from listing.missing(_last_file(listing, folder) for folder in sorted(listing.find(f"{DIST_CKPT}.+")))
    for role in _roles(listing):
        if not any(path.endswith(WEIGHTS) for path in listing.find(rf"{role}(?:model/)?(?:huggingface|dist_ckpt)/.+")):
            yield f"{role or 'it'} has no weights"
        if not tracked and not listing.has(rf"{role}(dist_ckpt/metadata|ckpt_contents)\.json"):
            yield f"neither the tracker nor {role}dist_ckpt/metadata.json shows that the save ended"
    # No name says whether dist_ckpt/ holds the weights too, or only the optimizer.
    yield from listing.lacking(rf"({ROLE}(?:model/)?huggingface/model).*")
    if not tracked:
        yield from listing.lacking(MEGATRON_PARTS)


def _last_file(listing: Listing, folder: str) -> str:
    """Megatron-FSDP saves in torch's own format, with no common.pt, and only verl's list of contents ends that."""
    is_torchs = listing.has(rf"{ROLE}ckpt_contents\.json") and not listing.has(rf"{folder}(common\.pt|metadata\.json)")
    return f"{folder}.metadata" if is_torchs else f"{folder}metadata.json"


def _files(listing: Listing) -> Iterable[str]:
    return filter(OWN_FILE.fullmatch, data_files(listing))


FSDP = Layout("verl-fsdp", _is_fsdp, _fsdp_faults, _files)
MEGATRON = Layout("verl-megatron", _is_megatron, _megatron_faults, _files)
