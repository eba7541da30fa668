"""HF Trainer: no tracker, and trainer_state.json written last."""

import re
from collections.abc import Iterator

from launcher.checkpoints.layouts import deepspeed
from launcher.checkpoints.layouts.listing import Layout, Listing, gaps

STATE = "trainer_state.json"
WEIGHTS = r"(.*/)?(pytorch_|adapter_)?model.*\.(safetensors|bin|distcp)|.*model_states\.pt"
OPTIMIZER = r".*optimizer.*|.*optim_states\.pt|global_step\d+/.+"
PARTS = r"rng_state.*\.pth|optimizer\.(?:pt|bin)|scheduler\.pt"
# What the Trainer writes before any file that is its alone.
EARLY = re.compile(
    r".*config\.json|(pytorch_|adapter_)?model.*\.(safetensors|bin)(\.index\.json)?|README\.md"
    r"|(optimizer|scheduler|scaler)\.pt"
    r"|tokenizer.*|vocab\..*|merges\.txt|.*_tokens(_map)?\.json|chat_template\..*"
)


def _recognises(listing: Listing) -> bool:
    if listing.step.prefix != "checkpoint-":
        return False
    # A lone save of only such files is taken for the Trainer's, cut short. A series of them is another program's.
    signed = listing.has(r"trainer_state\.json|training_args\.bin|rng_state(_\d+)?\.pth")
    return signed or (all(map(EARLY.fullmatch, listing.paths)) and not listing.before)


def _faults(listing: Listing, tracked: bool) -> Iterator[str]:
    yield from listing.missing([STATE])
    if (step := listing.notes.get(STATE)) != listing.step.number:
        yield f"{STATE} is torn" if step is None else f"{STATE} is of step {step}"
    if not listing.has(WEIGHTS):
        yield "it has no weights"
    if listing.has(PARTS) and not listing.has(OPTIMIZER):
        yield "it has no optimizer state"
    # Other ranks may still be writing when the first has finished.
    yield from gaps(listing.find(r"()rng_state_(\d+)\.pth"), "RNG state")
    yield from listing.lacking(PARTS)
    if listing.has(deepspeed.STATES):
        yield from deepspeed.rank_faults(listing)


LAYOUT = Layout("hf-trainer", _recognises, _faults)
