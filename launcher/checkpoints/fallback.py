"""When to try an older save, because attempts from the newest keep dying before their first step."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from launcher.checkpoints.judge import Judge
from launcher.checkpoints.layouts import LAYOUTS, generic
from launcher.checkpoints.names import Save
from launcher.checkpoints.snapshot import Snapshot

ABOUT_LOADING = re.compile(
    r"checkpoint|ckpt|\bload|unpickl|pickle|zip|PytorchStreamReader|safetensor|state_dict|corrupt|truncated|\bCRC|EOFError",
    re.IGNORECASE,
)
NOT_FOUND = re.compile(r"no such file|not ?found|n[o']t (exist|find)|missing", re.IGNORECASE)
# An error of another kind is more often the cluster's, and passes.
DEATHS_IN_LOADING, OTHER_DEATHS = 2, 3
MOST_STEPS_BACK = 3


@dataclass(frozen=True)
class Death:
    """An attempt that ended by the trainer's fault, with no step and no save seen."""

    step: int
    name: str  # of the save that it was given
    error: str
    signature: str  # the same for errors that are alike

    @property
    def is_in_loading(self) -> bool:
        return bool(ABOUT_LOADING.search(self.error)) or self.name in self.error


@dataclass(frozen=True)
class Fallback:
    last: Death | None = None
    deaths: int = 0  # in a row, like `last`
    cause: Death | None = None  # while an older save is being tried
    steps_back: int = 0
    tried: frozenset[int] = frozenset()  # steps that have been passed over once, and never are again

    def after_progress(self) -> "Fallback":
        return Fallback(tried=self.tried)

    def after(self, death: Death, *, has_older: bool) -> tuple["Fallback", Literal["stay", "back", "undo"]]:
        is_alike = self.last and self.last.step == death.step and self.last.signature == death.signature
        state = replace(self, last=death, deaths=self.deaths + 1 if is_alike else 1)
        may_go_back = has_older and death.step not in self.tried and self.steps_back < MOST_STEPS_BACK
        if self.cause and death.signature == self.cause.signature:
            if not (death.is_in_loading and may_go_back):
                return state.after_progress(), "undo"
        elif not may_go_back or state.deaths < (DEATHS_IN_LOADING if death.is_in_loading else OTHER_DEATHS):
            return state, "stay"
        return Fallback(cause=death, steps_back=self.steps_back + 1, tried=self.tried | {death.step}), "back"


def missed_file(snapshot: Snapshot, save: Save, error: str, reached: int | None) -> str | None:
    """A first save that looked whole, until its own trainer asked for the rest.

    `reached` is the last step that the attempt which wrote it printed. If it printed no later one, it died in the save.
    """
    judge, listing = Judge(snapshot), snapshot.listing(save)
    named = re.search(rf"{re.escape(save.name)}/([\w./-]*\w)", error)
    is_first = snapshot.record.earlier is None and snapshot.saves == [save]
    if not named or not is_first or listing.has(rf"{re.escape(name := named[1])}(/.*)?"):
        return None
    layout = judge.layout(save)
    # A tracker proves nothing here, since the launcher has pointed it at this save.
    if reached is not None and reached <= save.step and NOT_FOUND.search(error) and not listing.has(layout.mark):
        return name
    is_known = any(re.fullmatch(f"{one.mark}|{one.parts}", name) for one in LAYOUTS if one.mark != "(?!)")
    return name if is_known and layout is generic.LAYOUT and not judge.is_committed(save) else None
