"""Reading a user's shell line without running it. What is not certain is unknown."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile
from pathlib import Path

# Stands for what only the shell can work out. No argument can hold it.
UNKNOWN = "\0"

INNER = r"""\\.|"[^"]*"|'[^']*'|[^()'"\\]"""
SUBSTITUTION = rf"`[^`]*`|\$\((?:{INNER}|\((?:{INNER})*\))*\)|" + r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
QUOTED = rf"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|{SUBSTITUTION}|[^"\\])*(?:"|\\?\Z)"""
# A process substitution, an array, or a test.
BRACKETED = rf"[<>=]\((?:{INNER})*\)|\[\[\s[^]]*\]\]"
DOCUMENT = re.compile(r"(?<!<)<<-?\s*['\"\\]?(\w+)")
TOKEN = re.compile(
    rf"\\\n|#[^\n]*|(?P<word>(?:{QUOTED}|{SUBSTITUTION}|{BRACKETED}|[<>]&|&>|>\||[^\s;&|()])+)"
    r"|(?P<operator>&&|\|[|&]?|[;&()\n])",
    re.DOTALL,
)
EXPANSION = rf"{SUBSTITUTION}|\$\w+|\$[@*#?!$]"
OUTSIDE_QUOTES = re.compile(f"{QUOTED}|{EXPANSION}", re.DOTALL)
INSIDE_QUOTES = re.compile(rf'\\[$`"\\\n]|{EXPANSION}')
QUOTED_OR_COMMENT = re.compile(rf"{QUOTED}|(?<!\S)#[^\n]*", re.DOTALL)
VARIABLE = re.compile(r"\$\{?(\w+)(?::?-([^$`'\"}]*))?\}?")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
ARGUMENTS = re.compile(r"\$\{?[@*]")
KEYWORDS = ("!", "{", "do", "elif", "else", "exec", "if", "then", "time", "until", "while")
PIPES = ("|", "|&")


BLOCKS = {"if", "for", "while", "until", "case", "select", "function"}
BLOCK_ENDS = {"fi", "done", "esac"}
# These may change the folder and any variable, in ways that only running them would show.
OPAQUE = {"source", ".", "eval", "pushd", "popd", "builtin", "command", "alias", "set", "shopt"}
SETTERS = {"read", "declare", "typeset", "local", "readonly", "let", "unset", "for", "printf", "mapfile", "getopts"}
SETTERS |= {"conda", "mamba", "micromamba", "module"}
SETS_ONLY_VARIABLES = re.compile(r"/bin/activate$|/(set_env|setenv|conda)\.(ba)?sh$")
ELSEWHERE = re.compile(r"(-C|-D|--chdir|--directory|--cwd|--workdir)(=|$)|(ssh|docker|podman|chroot|sudo|su)$")
# A glob, braces, or a redirection with no space before it.
PATTERN = re.compile(r"[*?]|\{[^{}]*(,|\.\.)[^{}]*\}|^(?!\d+[<>])[^<>&]+[<>]")
OWN_ARGUMENTS = re.compile(r'"?\$(\{[@*]\}|[@*])"?|\$\{RESUME_\w+:?\+.*\}')


@dataclass
class Statement:
    """One simple command of a line."""

    cwd: Path
    words: list[str] = field(default_factory=list)
    spans: list[tuple[int, int] | None] = field(default_factory=list)  # None for one of several that a variable holds
    end: int = 0
    before: str = ""  # the operators on either side of it
    after: str = ""
    takes_arguments: bool = False
    is_open: bool = False  # the shell may give it arguments that we do not see

    @property
    def program(self) -> str:
        """Empty where it only assigns or redirects."""
        words = (word for word in self.words if word not in KEYWORDS and not re.match(r"\w+\+?=|[\d&]?[<>]", word))
        return next(words, "").partition(" ")[0].rpartition("/")[2]


@dataclass(frozen=True)
class Shell:
    """What is known of the shell's state."""

    cwd: Path
    variables: Mapping[str, str]
    knows_all: bool = True  # a variable that is not among these is unset

    def forgetting(self, other: "Shell") -> "Shell":
        """What holds in both."""
        names = {*self.variables, *other.variables}
        same = {name: self.variables[name] for name in names if self.variables.get(name) == other.variables.get(name)}
        cwd = self.cwd if self.cwd == other.cwd else NOWHERE
        return Shell(cwd, dict.fromkeys(names, UNKNOWN) | same, self.knows_all and other.knows_all)


NOWHERE = Path("/", UNKNOWN)


def read_statements(line: str, cwd: Path, variables: Mapping[str, str]) -> Iterator[Statement]:
    """Follows `cd` and assignments where they are sure to run, and to run in this shell."""
    # Of the present list of commands joined by && and ||: what held before it, and what holds wherever it stops.
    shell = started = chain = Shell(cwd, variables)
    outer: list[Shell] = []
    current, text, position, closer, blocks = Statement(cwd), line + "\n\n", 0, "", 0
    while token := TOKEN.search(text, position):
        position = token.end()
        if word := token["word"]:
            _add_word(current, word, (token.start(), min(position, len(line))), shell)
            if document := DOCUMENT.match(text, token.start()):
                closer = document[1]
        elif operator := token["operator"]:
            if current.words:
                current.after = operator
                if any(map(ELSEWHERE.match, takewhile(_is_no_script, current.words))):
                    current.cwd = NOWHERE
                yield current
                blocks += sum(word in BLOCKS for word in current.words[:2]) - (current.words[0] in BLOCK_ENDS)
                blocks += operator == "("  # a function, which may be called anywhere after
                after = _after(current, shell)
                is_sure = not blocks and {current.before, operator}.isdisjoint(PIPES) and current.before != "||"
                shell = after if is_sure else shell.forgetting(after)
                is_first = current.before not in ("&&", "||", *PIPES)
                chain = shell if is_first else chain.forgetting(shell)
                if operator == "&":
                    shell = chain = started
                elif operator in (";", "\n", "||"):
                    shell = chain
                current = Statement(shell.cwd)
            if operator == "(":
                outer.append(shell)
            elif operator == ")" and outer:
                shell = chain = outer.pop()
            elif operator != ")" and not (operator == "\n" and current.before):
                current.before = operator
            current.cwd = shell.cwd
            if current.before not in ("&&", "||", *PIPES):
                started = shell
            if closer and operator == "\n":
                end = re.compile(rf"^\t*{closer}$", re.MULTILINE).search(text, position)
                position, closer = end.end() if end else len(text), ""


def uses_arguments(text: str) -> bool:
    return bool(ARGUMENTS.search(QUOTED_OR_COMMENT.sub(lambda found: found[0] * found[0].startswith('"'), text)))


def _is_no_script(word: str) -> bool:
    return not word.endswith((".py", ".sh"))


def _add_word(statement: Statement, word: str, span: tuple[int, int], shell: Shell) -> None:
    statement.end = span[1]
    statement.takes_arguments |= uses_arguments(word)
    is_assignment = ASSIGNMENT.fullmatch(word) and (not statement.program or statement.program == "export")
    value, bare = _expand(word, shell), OUTSIDE_QUOTES.sub(lambda found: found[0] * (found[0][0] in "$`"), word)
    unquoted = _expand(bare, shell) if not is_assignment and not bare.startswith("$'") else ""
    if PATTERN.search(OUTSIDE_QUOTES.sub("", word)) and not is_assignment:
        value += UNKNOWN
    is_split = bool(re.search(r"\s", unquoted)) and bool(re.search(EXPANSION, bare))
    is_flags_value = bool(statement.words) and statement.words[-1].startswith("-") and "=" not in statement.words[-1]
    hides_flags = value.startswith(UNKNOWN) and (UNKNOWN in unquoted or "[@]" in word) and not is_flags_value
    statement.is_open |= (hides_flags and not OWN_ARGUMENTS.fullmatch(word)) or (is_split and bare != word)
    pieces = value.split() if is_split else [value] if value or bare != word else []
    statement.words += pieces
    statement.spans += [None if is_split else span] * len(pieces)


def _after(statement: Statement, shell: Shell) -> Shell:
    words = list(dropwhile(KEYWORDS.__contains__, statement.words))
    program = statement.program
    assignments = [ASSIGNMENT.fullmatch(word) for word in words[program == "export" :]]
    if all(assignments):
        return replace(shell, variables={**shell.variables, **{found[1]: found[2] for found in assignments if found}})
    if program == "cd":
        targets = [word for word in words[1:] if not re.match(r"[\d&]?[<>]|/dev/null$", word)]
        is_plain = words[0] == "cd" and len(targets) == 1 and targets[0][:1] != "-" and "CDPATH" not in shell.variables
        path = shell.cwd / targets[0] if is_plain else NOWHERE
        return replace(shell, cwd=NOWHERE if UNKNOWN in str(path) else Path(os.path.normpath(path)))
    if program == "set" and all(re.fullmatch(r"[-+][euxvo]+|pipefail", word) for word in words[1:]):
        return shell
    if program in ("source", ".") and len(words) > 1 and SETS_ONLY_VARIABLES.search(words[1]):
        return Shell(shell.cwd, {}, knows_all=False)
    if program in OPAQUE or UNKNOWN in program:
        return Shell(NOWHERE, {}, knows_all=False)
    return Shell(shell.cwd, {}, knows_all=False) if program in {*SETTERS, "export", ""} else shell


def _expand(word: str, shell: Shell) -> str:
    variables = {**shell.variables, "PWD": str(shell.cwd), "OLDPWD": UNKNOWN}

    def piece(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "\\":
            return text[1].strip("\n")
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return INSIDE_QUOTES.sub(piece, text[1:-1])
        if variable := VARIABLE.fullmatch(text):
            value, default = variables.get(variable[1]), variable[2]
            is_unset = value is None or (not value and ":-" in text)
            return (
                default if default is not None and is_unset and shell.knows_all else UNKNOWN if value is None else value
            )
        return UNKNOWN

    home = re.match(r"(\w+=)?~(\w*)(?=/|$)", word)
    start = f"{home[1] or ''}{UNKNOWN if home[2] else variables.get('HOME', UNKNOWN)}" if home else ""
    return start + OUTSIDE_QUOTES.sub(piece, word[home.end() if home else 0 :])
