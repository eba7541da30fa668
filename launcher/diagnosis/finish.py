"""Whether a trainer has finished, once the command that wraps it has exited 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Of two programs that both ran, the one that ran less than this share of the other's time is the helper.
SHARE = 0.5
# A program is heard of only once its interpreter has started.
START_UP = 1.0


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

    def ran(self, now: float) -> float:
        return (now if self.ended is None else self.ended) - self.began


def candidates(programs: Sequence[Program]) -> list[Program]:
    """Those that may be the trainer."""
    return [one for one in programs if one.is_trainer] or [one for one in programs if not one.is_nested]


def crashed(programs: Sequence[Program], now: float) -> Program | None:
    """A failure counts unless a later run of the same command made up for it, or it was a helper's."""
    likely = candidates(programs)
    clean = _clean(likely)
    for program in likely:
        is_retried = any(other.argv == program.argv and (other.ended or 0) > program.began for other in clean)
        is_helper = not program.is_trainer and any(other.ran(now) >= SHARE * program.ran(now) for other in clean)
        if program.status and not (is_retried or is_helper):
            return program
    return None


def still_running(programs: Sequence[Program], now: float) -> tuple[list[Program], Literal["trainer", "unsure"]]:
    """What is left is the trainer, unless another program has done the work beside it."""
    likely = candidates(programs)
    left = [program for program in likely if program.ended is None]
    clean = _clean(likely)

    def ran_beside(program: Program) -> bool:
        return any(0 <= (other.ended or 0) - program.began <= other.ran(now) / SHARE + START_UP for other in clean)

    sure = [program for program in left if not ran_beside(program)]
    return (sure, "trainer") if sure else (left, "unsure")


def is_proven(programs: Sequence[Program]) -> bool:
    """Whether what may be the trainer was itself seen to exit 0."""
    return bool(_clean(candidates(programs)))


def is_short(total: int | None, reached: int, stride: int) -> bool:
    """A trainer that logs every tenth step need not print the last few."""
    return total is not None and total - reached >= stride


def _clean(programs: Sequence[Program]) -> list[Program]:
    """A shell's 0 says nothing."""
    return [program for program in programs if program.is_python and program.status == 0]
