"""Reading a user's shell line without running it, and passing it arguments without pasting them in."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# Stands for what only the shell can work out. No argument can hold it.
UNKNOWN = "\0"

INNER = r"""\\.|"[^"]*"|'[^']*'|[^()'"\\]"""
SUBSTITUTION = rf"`[^`]*`|\$\((?:{INNER}|\((?:{INNER})*\))*\)|" + r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
QUOTED = rf"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|{SUBSTITUTION}|[^"\\])*(?:"|\\?\Z)"""
TOKEN = re.compile(
    rf"\\\n|#[^\n]*|(?P<word>(?:{QUOTED}|{SUBSTITUTION}|[<>]&|&>|[^\s;&|()])+)|(?P<operator>&&|\|[|&]?|[;&()\n])",
    re.DOTALL,
)
EXPANSION = rf"{SUBSTITUTION}|\$\w+|\$[@*#?!$]"
OUTSIDE_QUOTES = re.compile(f"{QUOTED}|{EXPANSION}", re.DOTALL)
INSIDE_QUOTES = re.compile(rf'\\[$`"\\\n]|{EXPANSION}')
QUOTED_OR_COMMENT = re.compile(rf"{QUOTED}|(?<!\S)#[^\n]*", re.DOTALL)
VARIABLE = re.compile(r"\$\{?(\w+)(?::?-([^$`'\"}]*))?\}?")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
OWN_ARGUMENTS = re.compile(r"\$\{?[@*]")
TRAINER_WORD = re.compile(r"verl\.|\+*(verl_conf\.)?trainer\.\w+=|--output[_-]dir|--config-name")
CLOSERS = ("done", "fi", "esac", "}", "exit", "wait")
LOG_FILTERS = ("tee", "cat", "sed", "awk", "grep", "ts", "tail", "stdbuf")


@dataclass
class Statement:
    """One simple command of a line."""

    cwd: Path
    words: list[str] = field(default_factory=list)
    end: int = 0
    after_pipe: bool = False
    before_pipe: bool = False


def main_statement(line: str, cwd: Path, environ: Mapping[str, str]) -> Statement:
    """The one that looks like a trainer, else the last that does more than filter a log or close a block."""
    statements = list(_statements(line, cwd, dict(environ))) or [Statement(cwd)]
    working = [statement for statement in statements if _does_work(statement)]
    trainers = [statement for statement in working if any(map(TRAINER_WORD.match, statement.words))]
    return (trainers or working or statements)[-1]


def bash(line: str, arguments: Sequence[str] = ()) -> tuple[str, ...]:
    """The argv that runs `line`, with `arguments` after its main statement or at its own "$@"."""
    main = main_statement(line, Path(), {})
    if arguments and not OWN_ARGUMENTS.search(QUOTED_OR_COMMENT.sub(_unless_literal, line)):
        line = f'{line[: main.end]} "$@"{line[main.end :]}'
    if main.before_pipe:
        line = f"set -o pipefail; {line}"  # or `| tee log` would report a crash as success
    return ("bash", "-c", line, "bash", *arguments) if arguments else ("bash", "-c", line)


def _unless_literal(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith('"') else ""


def _does_work(statement: Statement) -> bool:
    program = os.path.basename(statement.words[0]) if statement.words else ""
    return program not in CLOSERS and not (statement.after_pipe and program in LOG_FILTERS)


def _statements(line: str, cwd: Path, variables: dict[str, str]) -> Iterator[Statement]:
    """Follows `cd` and assignments, since later paths depend on them."""
    current, has_document = Statement(cwd), False
    for token in TOKEN.finditer(line + "\n\n"):
        if word := token["word"]:
            current.words.append(_expand(word, variables))
            current.end = min(token.end(), len(line))
            has_document |= bool(re.match(r"<<(?!<)", word))
        elif operator := token["operator"]:
            is_pipe = operator in ("|", "|&")
            if current.words:
                current.before_pipe = is_pipe
                yield current
                cwd = _take_effect(current.words, cwd, variables)
                current = Statement(cwd, after_pipe=is_pipe)
            if has_document and operator == "\n":
                return


def _take_effect(words: list[str], cwd: Path, variables: dict[str, str]) -> Path:
    assignments = [ASSIGNMENT.fullmatch(word) for word in words[words[0] == "export" :]]
    if all(assignments):
        variables.update((found[1], found[2]) for found in assignments if found)
    return cwd / words[1] if words[0] == "cd" and words[1:] else cwd


def _expand(word: str, variables: Mapping[str, str]) -> str:
    def piece(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "\\":
            return text[1].strip("\n")
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return INSIDE_QUOTES.sub(piece, text[1:-1])
        if variable := VARIABLE.fullmatch(text):
            return variables.get(variable[1]) or variable[2] or variables.get(variable[1], UNKNOWN)
        return UNKNOWN

    return OUTSIDE_QUOTES.sub(piece, word)
