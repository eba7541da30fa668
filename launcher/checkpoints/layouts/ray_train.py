"""Ray Train: folders named by their date, and a list of those that it has committed."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.checkpoints.layouts.base import Layout, Tracker
from launcher.checkpoints.names import Save

PATTERN = "checkpoint_????-??-??_*"
DATED = re.compile(r"checkpoint_\d{4}-\d\d-\d\d_[\d.-]+")
RESULTS, INDICES, LATEST = "checkpoint_results", "checkpoint_report_indices", "latest_checkpoint_result"
NAME = "checkpoint_dir_name"


class ManagerSnapshot(Tracker):
    """A trainer of the same name resumes from its latest result, and fails if any that it lists is missing."""

    def read(self, text: str, saves: Mapping[str, int]) -> int | None:
        return max((_committed(text) or {}).values(), default=None)

    def write(self, save: Save, old: str) -> str:
        steps = _committed(old) or {}
        if save.name not in steps:
            return ""
        state = json.loads(old)
        kept = [(result, index) for result, index in _results(state) if steps[result[NAME]] <= save.step]
        if len(kept) == len(steps):
            return old
        state |= {RESULTS: [result for result, _ in kept], INDICES: [index for _, index in kept]}
        state[LATEST] = next(result for result, _ in kept if result[NAME] == save.name)
        return json.dumps(state | {"pending_training_results": [], "pending_validation_specs": []})


def _results(state: dict[str, Any]) -> list[tuple[dict[str, Any], int]]:
    return list(zip(state[RESULTS], state.get(INDICES) or range(1, len(state[RESULTS]) + 1), strict=True))


def _committed(text: str) -> dict[str, int] | None:
    """Each save's step: the one that the trainer reported with it, else the count of its reports."""
    try:
        return {
            result[NAME]: int(result["metrics"].get("step", result["metrics"].get("global_step", index)))
            for result, index in _results(json.loads(text))
        }
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None


def _numbers(folder: str, names: list[str]) -> dict[str, int | None]:
    dated = sorted(filter(DATED.fullmatch, names))
    committed = _committed(Path(folder, TRACKER.name).read_text(errors="replace")) if TRACKER.name in names else None
    committed = committed or {}  # Ray resumes only from what its list names, and else starts over in silence
    newest, present = max(filter(DATED.fullmatch, committed), default=""), {*names}
    later = [name for name in dated if name > newest]
    return {**dict.fromkeys(later), **{name: step for name, step in committed.items() if name in present}}


TRACKER = ManagerSnapshot("checkpoint_manager_snapshot.json", max_bytes=16 << 20)
LAYOUT = Layout(
    "ray-train",
    names=(PATTERN,),
    recognises=lambda listing: listing.save.pattern == PATTERN,
    parts=r".*[^/\n]",
    tracker=TRACKER,
    numbers=_numbers,
)
