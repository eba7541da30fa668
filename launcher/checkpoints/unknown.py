"""What looks like a save, but has no name that we know."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from launcher.checkpoints.names import EXPORT, LOG, RUN_FOLDER, STATE, Save
from launcher.checkpoints.snapshot import Snapshot

SAVE_WORD = r"(?i:ckpt|checkpoint|snap|save|state|weight|model|optim|step|iter|epoch)"
CANDIDATE = rf"(?:{'|'.join(map(re.escape, STATE))})$|{SAVE_WORD}"
NOT_A_SAVE = re.compile(
    rf"{LOG.pattern}|training_args\.bin$|\.(txt|ya?ml|py|arrow|parquet)$"
    r"|(?i:(^|[/._-])(te?mp|partial|cache|profil\w*|traces?|rollouts?|samples?|results?|metrics)([/._-]|$))"
)
NUMBER = re.compile(r"(?<![\d.])\d{1,18}(?!\d|\.\d)|(?<=[A-Za-z]\.)\d{1,18}")
STEP_NUMBER = re.compile(r"(?i:step|iter[a-z]*|(?<![a-z])it)[-_=.]?(\d{1,18})")


def unknown_saves(snapshot: Snapshot) -> dict[str, int]:
    """Each one's path, and when it was last written. It is the first part of a file's path that holds a number."""
    found: dict[str, int] = {}
    for path, stamp in snapshot.other_files(CANDIDATE).items():
        parts = path.split("/")
        depth = next((place for place, part in enumerate(parts, 1) if _step_in(part)), None)
        if not NOT_A_SAVE.search(path) and (depth or path.endswith(STATE)):
            save = "/".join(parts[:depth])
            found[save] = max(stamp, found.get(save, 0))
    return found


def later_than(resume: Save | None, written: Iterable[str], present: Mapping[str, int]) -> list[str]:
    """Those of `written` that a start at `resume` would lose. Not what the trainer writes along with its saves."""
    if not resume:
        return sorted(written, key=lambda path: (not EXPORT.search(path), _step(path)))
    series = defaultdict(list)
    for path in present:
        series[pattern_for(path)].append(_step(path))
    later = (path for path in written if min(series[pattern_for(path)]) > resume.step and not EXPORT.search(path))
    return sorted(later, key=_step)


def pattern_for(path: str) -> str:
    """The checkpoint_pattern that names it."""
    folder, slash, name = path.rpartition("/")
    if span := _step_in(name):
        before, after = (re.sub(r"\d+(\.\d+)?", "*", text) for text in (name[: span[0]], name[span[1] :]))
        name = f"{before}{{step}}{after}"
    return RUN_FOLDER.sub("*", folder) + slash + name


def _step_in(name: str) -> tuple[int, int] | None:
    if RUN_FOLDER.fullmatch(name) or "-of-" in name:
        return None
    if named := STEP_NUMBER.search(name):
        return named.span(1)
    return next((number.span() for number in NUMBER.finditer(name)), None)


def _step(path: str) -> int:
    name = path.rpartition("/")[2]
    return int(name[slice(*span)]) if (span := _step_in(name)) else -1
