"""verl: a folder for each role (actor, critic), or for SFT the save's own, in FSDP's or Megatron's form."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from launcher.checkpoints.layouts.base import Doubt, Layout, Listing, Straggler, data_files, gaps
from launcher.checkpoints.layouts.megatron import TRACKER
from launcher.checkpoints.names import WEIGHTS

PATTERN = "global_step_{step}"
# For Search.trainer: SFT in which every rank reads data of its own.
DATA_PARALLEL_SFT = "verl-sft"
ROLE = r"(?:actor/|critic/)?"
KINDS = ("model", "optim", "extra_state")
SHARD = rf"({ROLE})(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt"
DATA_STATE = r"data(?:_\d+)?\.pt|transfer_queue/.*"
DIST_CKPT = rf"({ROLE}(?:model/|optimizer/|extra/)?dist_ckpt/)"
# No name says whether dist_ckpt/ holds the weights too, or only the optimizer; the save before does.
PARTS = (
    rf"{ROLE}(?:(?:model|optim|extra_state)_world_size.*|(?:model/)?huggingface/model.*"
    rf"|(?:\w+/)?dist_ckpt/metadata\.json|ckpt_contents\.json)|data(?:_\d+)?\.pt|transfer_queue/metadata\.json"
)
# People merge and evaluate into a save; what they leave there is no part of it.
OWN_FILE = re.compile(
    rf"{ROLE}((model|optimizer|extra|huggingface|dist_ckpt|lora_adapter|adapter_checkpoint)/.*|[^/]*)"
)


def _is_fsdp(listing: Listing) -> bool:
    signs = rf"{SHARD}.*|{ROLE}fsdp_config\.json"
    return listing.save.pattern == PATTERN and (listing.has(signs) or _is_rotated(listing))


def _is_rotated(listing: Listing) -> bool:
    """Rotation removes the roles' folders, and leaves the state of the data."""
    return all(re.fullmatch(rf"{DATA_STATE}|.*/", path) for path in listing.paths)


def _is_megatron(listing: Listing) -> bool:
    signs = rf"{DIST_CKPT}.*|{ROLE}(transformer_config|ckpt_contents)\.json|actor/(model/)?huggingface/.*"
    return listing.save.pattern == PATTERN and listing.has(signs)


def _roles(listing: Listing) -> list[str]:
    roles = listing.find(r"(actor/|critic/).*")
    return sorted({"actor/", *roles}) if roles or listing.has(r"data\.pt") else [""]


def _no_weights(listing: Listing, role: str, text: str) -> str:
    """Files that we do not know may be its weights."""
    unknown = rf"{role}(?!{DATA_STATE}|{SHARD}|huggingface/|.*\.json$|.*dist_ckpt/).*[^/\n]"
    return Doubt(text) if listing.has(unknown) else text


def _fsdp_faults(listing: Listing) -> Iterator[str]:
    ranks: defaultdict[tuple[str, str, int], set[int]] = defaultdict(set)
    for role, kind, world, rank in listing.find(SHARD):
        ranks[role, kind, int(world)].add(int(rank))
    for (role, kind, world), present in sorted(ranks.items()):
        if (absent := next((rank for rank in range(world) if rank not in present), None)) is not None:
            yield f"{role}{kind}_world_size_{world}_rank_{absent}.pt is missing"
    saved = {(role, kind) for role, kind, _ in ranks}
    for role in _roles(listing):
        if (role, "model") not in saved:
            yield _no_weights(listing, role, f"{role or 'it'} has no model shards")
        # A job may save fewer kinds.
        yield from (Doubt(f"{role or 'it'} has no {kind} shards") for kind in KINDS[1:] if (role, kind) not in saved)
    if listing.trainer == DATA_PARALLEL_SFT:
        # Without its file a rank reads other data than it would have, and nothing warns.
        yield from map(Straggler, listing.missing(f"data_{rank}.pt" for rank in range(_world_size(listing) or 0)))
    yield from gaps(listing.find(r"()data_(\d+)\.pt"), "data state")


def _world_size(listing: Listing) -> int | None:
    found = re.search(r"model_world_size_(\d+)", listing.text)
    return int(found[1]) if found else None


def _megatron_faults(listing: Listing) -> Iterator[str]:
    # An asynchronous save writes data.pt first, so that proves nothing here.
    for folder in sorted(listing.find(f"{DIST_CKPT}.+")):
        # Megatron-FSDP saves in torch's own format, with neither common.pt nor metadata.json.
        is_torchs = not listing.has(rf"{folder}(common\.pt|metadata\.json)") and listing.has(rf"{folder}\.metadata")
        yield from () if is_torchs else listing.missing([f"{folder}metadata.json"])
    for role in _roles(listing):
        if not any(path.endswith(WEIGHTS) for path in listing.find(rf"{role}(?:model/)?(?:huggingface|dist_ckpt)/.+")):
            yield _no_weights(listing, role, f"{role or 'it'} has no weights")
        if not listing.has(rf"{role}(dist_ckpt/metadata|ckpt_contents)\.json"):
            yield Doubt(f"neither the tracker nor {role}dist_ckpt/metadata.json shows that the save ended")


def _files(listing: Listing) -> Iterable[str]:
    return filter(OWN_FILE.fullmatch, data_files(listing))


FSDP = Layout(
    "verl-fsdp",
    names=(PATTERN,),
    recognises=_is_fsdp,
    faults=_fsdp_faults,
    parts=PARTS,
    excused=".*huggingface/.*",  # people merge weights into an earlier save
    mark=r"data(?:_\d+)?\.pt",
    tracker=TRACKER,
    ranks=_world_size,
    files=_files,
)
MEGATRON = Layout("verl-megatron", (PATTERN,), _is_megatron, _megatron_faults, PARTS, tracker=TRACKER, files=_files)
