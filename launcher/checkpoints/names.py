"""What things are called in a checkpoint folder."""

import re
from pathlib import PurePath
from typing import NamedTuple

RECORD = ".launch-cluster.json"
CLAIM = ".launch-cluster.claim"
SET_ASIDE = "set-aside"
# Megatron's converted initial weights: its tracker may name them, but they are no progress.
RELEASE = "release"

NUMBER_TRACKER = "latest_checkpointed_iteration.txt"
NAME_TRACKER = "latest"
TRACKERS = (NUMBER_TRACKER, NAME_TRACKER)
TRACKER_BY_PREFIX = {"global_step_": NUMBER_TRACKER, "iter_": NUMBER_TRACKER, "global_step": NAME_TRACKER}
STEP_NAME = re.compile(r"(global_step_|iter_|checkpoint-|global_step)([0-9]+)")
EXAMPLES = "global_step_10, iter_0000010, checkpoint-10 or global_step10"


class Step(NamedTuple):
    number: int
    name: str
    prefix: str


def step_named(name: str) -> Step | None:
    match = STEP_NAME.fullmatch(name)
    return Step(int(match[2]), name, match[1]) if match else None


def enclosing_step(path: PurePath) -> tuple[PurePath, Step] | None:
    """The innermost step folder that `path` is, or lies in."""
    return next(((folder, step) for folder in (path, *path.parents) if (step := step_named(folder.name))), None)


def tracked_number(text: str) -> int | None:
    """The step that a tracker's text names, or None where the text is torn."""
    if text == RELEASE:
        return 0
    if text.isdecimal():
        return int(text)
    step = step_named(PurePath(text).name)
    return step.number if step else None
