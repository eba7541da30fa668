"""Finding the trainer in a user's shell line, and passing it arguments without pasting them in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from launcher.recipes.model import Problem
from launcher.recipes.shell_syntax import PIPES, Statement, read_statements, uses_arguments

VERL_WORD = re.compile(r"verl\.trainer\.|\+*(verl_conf\.)?trainer\.\w+=")
TRAINER_WORD = re.compile(rf"{VERL_WORD.pattern}|--output[_-]dir|--config-name")
CLOSERS = {"", "done", "fi", "esac", "}", "exit", "wait"}
FEEDERS = {"cat", "echo", "printf", "yes"}
LOG_FILTERS = {"tee", "cat", "sed", "awk", "grep", "ts", "tail", "stdbuf"}
CHORES = set(
    """. : [ [[ cd chmod chown cp curl date echo eval export false find for hostname kill ln logger ls mkdir module mv
    npu-smi nvidia-smi pip pip3 popd printf pushd pwd read rm rsync scp set sleep source sync tar test touch trap true
    ulimit umask unset which""".split()  # noqa: SIM905
)
CHORE_OPENING = re.compile(r"(conda|mamba|micromamba) (de)?activate\b|ray (start|status|stop)\b")


class Rank(NamedTuple):
    """How much a statement looks like the trainer, the weightiest sign first."""

    takes_arguments: bool
    works: bool  # it neither filters a log nor closes a block
    is_no_chore: bool
    has_settings: bool


class Line:
    def __init__(self, text: str, cwd: Path = Path(), environ: Mapping[str, str] | None = None) -> None:
        self.text = text
        self.statements = list(read_statements(text, cwd, dict(environ or {}))) or [Statement(cwd)]
        self._ranks = list(self._rank())
        best = max(self._ranks)
        self._places = [place for place, rank in enumerate(self._ranks) if rank == best]

    @property
    def main(self) -> Statement:
        """The last of those that look most like the trainer."""
        return self.statements[self._places[-1]]

    @property
    def is_ambiguous(self) -> bool:
        return len(self._places) > 1 and not uses_arguments(self.text)

    @property
    def may_not_be_verl(self) -> bool:
        """Nothing tells its main statement from another program's as the one that runs verl."""
        programs = sum(rank.works and rank.is_no_chore for rank in self._ranks)
        return programs > 1 and not (uses_arguments(self.text) or any(map(VERL_WORD.match, self.main.words)))

    @property
    def drops_arguments(self) -> bool:
        return self._inner_line is not None and not re.search(r"\$\{?[@*0-9]", self._inner_line)

    @property
    def _inner_line(self) -> str | None:
        """What the main statement gives to `bash -c`."""
        pairs = pairwise(self.main.words) if self.main.program in ("bash", "sh") else ()
        leading = takewhile(lambda pair: not pair[0].endswith(".sh"), pairs)
        return next((line for flag, line in leading if re.fullmatch(r"-[eilux]*c", flag)), None)

    def argv(self, arguments: Sequence[str] = ()) -> tuple[str, ...]:
        """With `arguments` after the main statement, or at the line's own "$@"."""
        text, end = self.text, self.main.end
        if arguments and not uses_arguments(text):
            text = f'{text[:end]} "$@"{text[end:]}'
        earlier = self.statements[self._places[0] + 1 : self._places[-1]]
        readers = [*(one for one in earlier if one.program == "tee"), *self.statements[self._places[-1] + 1 :]]
        if any(statement.before in PIPES for statement in readers):
            text = f"set -o pipefail; {text}"  # or `| tee log` would report a crash as success
        return ("bash", "-c", text, "bash", *arguments) if arguments else ("bash", "-c", text)

    def problems(self) -> Iterator[Problem]:
        """Ways in which the line's status would not be the trainer's."""
        main, *later = self.statements[self._places[-1] :]
        ending = next((one.after for one in (main, *later) if one.after not in (*PIPES, "&&", "||")), "")
        if ending == "&" and not any(one.program == "wait" for one in later):
            yield Problem(f"train_cmd runs {main.program} in the background, so the job would end at once; drop the &")
        elif later and not _is_chore(main) and not re.search(r"\bset -\w*e", self.text):
            last = later[-1]
            drops_status = last.program not in CLOSERS or last.words in (["wait"], ["exit", "0"])
            if drops_status and last.before not in (*PIPES, "&&"):
                problem = f"train_cmd ends with the status of `{last.program}`, so a crash would count as success"
                yield Problem(f"{problem}; join its commands with &&", fatal=False)
        if re.search(r"[^|]\|[^|]", self._inner_line or "") and "pipefail" not in str(self.main.words):
            yield Problem("a pipe inside `bash -c` would hide a crash; begin it with set -o pipefail;", fatal=False)

    def _rank(self) -> Iterator[Rank]:
        is_fed = False
        for statement in self.statements:
            program = statement.program
            is_filter = statement.before in PIPES and (program in LOG_FILTERS or not is_fed)
            is_fed = program in FEEDERS and not is_filter
            works = not is_filter and program not in CLOSERS
            has_settings = any(map(TRAINER_WORD.match, statement.words))
            yield Rank(statement.takes_arguments, works, not _is_chore(statement), has_settings)


def bash(line: str, arguments: Sequence[str] = ()) -> tuple[str, ...]:
    return Line(line).argv(arguments)


def _is_chore(statement: Statement) -> bool:
    return statement.program in CHORES | LOG_FILTERS | FEEDERS or bool(CHORE_OPENING.match(" ".join(statement.words)))
