"""Finding the trainer in a user's shell line, and passing it arguments without pasting them in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.recipes.model import Problem
from launcher.recipes.shell_syntax import PIPES, Statement, read_statements, uses_arguments

TRAINER_WORD = re.compile(r"verl\.trainer\.|\+*(verl_conf\.)?trainer\.\w+=|--output[_-]dir|--config-name")
CLOSERS = {"", "done", "fi", "esac", "}", "exit", "wait"}
FEEDERS = {"cat", "echo", "printf", "yes"}
LOG_FILTERS = {"tee", "cat", "sed", "awk", "grep", "ts", "tail", "stdbuf"}
CHORES = set(
    """. : [ [[ cd chmod chown cp curl date echo export false find for kill ln logger ls mkdir mv npu-smi printf read rm
    rsync scp set sleep source sync tar test touch trap true ulimit unset""".split()  # noqa: SIM905
)


class Line:
    def __init__(self, text: str, cwd: Path = Path(), environ: Mapping[str, str] | None = None) -> None:
        self.text = text
        self.statements = list(read_statements(text, cwd, dict(environ or {}))) or [Statement(cwd)]
        ranks = list(self._ranks())
        best = max(ranks)
        self._places = [place for place, rank in enumerate(ranks) if rank == best]

    @property
    def main(self) -> Statement:
        """The last of those that look most like the trainer."""
        return self.statements[self._places[-1]]

    @property
    def is_ambiguous(self) -> bool:
        return len(self._places) > 1 and not uses_arguments(self.text)

    def argv(self, arguments: Sequence[str] = ()) -> tuple[str, ...]:
        """With `arguments` after the main statement, or at the line's own "$@"."""
        text, end = self.text, self.main.end
        if arguments and not uses_arguments(text):
            text = f'{text[:end]} "$@"{text[end:]}'
        if any(statement.before in PIPES for statement in self.statements[self._places[0] + 1 :]):
            text = f"set -o pipefail; {text}"  # or `| tee log` would report a crash as success
        return ("bash", "-c", text, "bash", *arguments) if arguments else ("bash", "-c", text)

    def problems(self) -> Iterator[Problem]:
        """Ways in which the line's status would not be the trainer's."""
        main, *later = self.statements[self._places[-1] :]
        is_detached = next((one.after for one in (main, *later) if one.after not in PIPES), "") == "&"
        if is_detached and not any(one.program == "wait" for one in later):
            yield Problem(f"train_cmd runs {main.program} in the background, so the job would end at once; drop the &")
        elif later and main.program not in CHORES and not re.search(r"\bset -\w*e", self.text):
            last = later[-1]
            if last.before != "&&" and (last.program in CHORES or last.words == ["wait"]):
                problem = f"train_cmd ends with the status of `{last.program}`, so a crash would count as success"
                yield Problem(f"{problem}; join its commands with &&", fatal=False)

    def _ranks(self) -> Iterator[tuple[bool, ...]]:
        is_fed = False
        for statement in self.statements:
            program = statement.program
            is_filter = statement.before in PIPES and (program in LOG_FILTERS or not is_fed)
            is_fed = program in FEEDERS and not is_filter
            works = not is_filter and program not in CLOSERS
            is_chore = program in CHORES or program in LOG_FILTERS or program in FEEDERS
            has_settings = any(map(TRAINER_WORD.match, statement.words))
            yield statement.takes_arguments, works, not is_chore, has_settings


def bash(line: str, arguments: Sequence[str] = ()) -> tuple[str, ...]:
    return Line(line).argv(arguments)
