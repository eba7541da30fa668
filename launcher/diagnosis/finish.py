"""Whether a trainer has finished, once the command that wraps it has exited 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# With no step or save to go by: a program that ran less than this share of another's time is the helper.
SHARE = 0.5
# A program is heard of only once its interpreter has started.
START_UP = 1.0
# One that saw only a part of the training may be a monitor's poll, unless it ran this long.
STAGE = 60.0
KILLED = 128


@dataclass
class Program:
    """A Python program that the command started, or any other that it left running."""

    pid: int
    argv: tuple[str, ...]
    began: float
    is_python: bool = True
    is_trainer: bool = False  # a recipe knows it
    is_nested: bool = False  # another Python program started it
    ended: float | None = None
    status: int | None = None  # of one that has ended, where that is known
    witnessed: int = 0  # how often a step or a save appeared while it ran
    last_witnessed: float = 0.0

    def ran(self, now: float) -> float:
        return (now if self.ended is None else self.ended) - self.began


def candidates(programs: Sequence[Program]) -> list[Program]:
    """Those that may be the trainer, by the best evidence that there is."""
    outer = [one for one in programs if not one.is_nested]
    return (
        [one for one in programs if one.is_trainer]
        or [one for one in outer if one.witnessed]
        or [one for one in outer if "-c" not in one.argv[1:2]]
        or outer
    )


def crashed(programs: Sequence[Program], now: float) -> Program | None:
    """A failure counts unless a later run of the same command made up for it, or it was a helper's."""
    likely = candidates(programs)
    clean = _clean(likely)
    for program in likely:
        is_retried = any(other.argv == program.argv and (other.ended or 0) > program.began for other in clean)
        is_helper = not program.is_trainer and any(_outweighs(other, program, now) for other in clean)
        if program.status and not (is_retried or is_helper):
            return program
    return None


def _outweighs(clean: Program, failed: Program, now: float) -> bool:
    """Whether `clean` is the trainer, and `failed` a helper that was stopped after it or that trained nothing."""
    ended_beside = failed.began <= (clean.ended or 0) <= (failed.ended or now)
    if failed.witnessed:
        if _spans(clean, failed):
            return clean.witnessed > failed.witnessed
        return ended_beside and _saw_the_end(clean, failed, now)
    is_stopped = ended_beside and (failed.status or 0) > KILLED
    return is_stopped or (clean.began > failed.began and clean.ran(now) >= SHARE * failed.ran(now))


def _saw_the_end(clean: Program, other: Program, now: float) -> bool:
    """Whether training stopped with `clean`, though `other` went on."""
    has_worked = clean.witnessed >= other.witnessed or clean.ran(now) >= STAGE
    return has_worked and clean.last_witnessed >= other.last_witnessed


def _spans(outer: Program, inner: Program) -> bool:
    return outer.began < inner.began and (inner.ended or 0) < (outer.ended or 0)


def still_running(programs: Sequence[Program], now: float) -> tuple[list[Program], Literal["trainer", "unsure"]]:
    """What is left is the trainer, unless another program has done the work."""
    likely = candidates(programs)
    clean = _clean(likely)

    def is_outdone(program: Program) -> bool:
        if program.witnessed:
            return any(_saw_the_end(other, program, now) for other in clean)
        return any(0 <= (other.ended or 0) - program.began <= other.ran(now) / SHARE + START_UP for other in clean)

    left = [program for program in likely if program.ended is None]
    if sure := [program for program in left if not is_outdone(program)]:
        return sure, "trainer"
    if any(program.is_trainer for program in likely):
        return left, "unsure"
    return [program for program in programs if program.ended is None and not program.is_nested], "unsure"


def is_proven(programs: Sequence[Program]) -> bool:
    """Whether a program that is known to have trained was itself seen to exit 0."""
    return any(one.is_trainer or one.witnessed for one in _clean(candidates(programs)))


def has_failed_child(programs: Sequence[Program]) -> bool:
    """A Python wrapper can drop a status as a shell does."""
    return any(one.is_nested and one.status and one.status < KILLED for one in programs)


def is_short(total: int | None, reached: int, stride: int) -> bool:
    """A trainer that logs every tenth step need not print the last few."""
    return total is not None and total - reached >= stride


def _clean(programs: Sequence[Program]) -> list[Program]:
    """A shell's 0 says nothing."""
    return [program for program in programs if program.is_python and program.status == 0]
