"""Reading a user's shell line without running it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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


@dataclass
class Statement:
    """One simple command of a line."""

    cwd: Path
    words: list[str] = field(default_factory=list)
    end: int = 0
    before: str = ""  # the operators on either side of it
    after: str = ""
    takes_arguments: bool = False

    @property
    def program(self) -> str:
        """Empty where it only assigns or redirects."""
        words = (word for word in self.words if word not in KEYWORDS and not re.match(r"\w+\+?=|[\d&]?[<>]", word))
        return next(words, "").partition(" ")[0].rpartition("/")[2]


def read_statements(line: str, cwd: Path, variables: dict[str, str]) -> Iterator[Statement]:
    """Follows `cd` and assignments, since later paths depend on them."""
    current, text, position, closer = Statement(cwd), line + "\n\n", 0, ""
    while token := TOKEN.search(text, position):
        position = token.end()
        if word := token["word"]:
            current.words.append(_expand(word, variables))
            current.end = min(token.end(), len(line))
            current.takes_arguments |= uses_arguments(word)
            if document := DOCUMENT.match(text, token.start()):
                closer = document[1]
        elif operator := token["operator"]:
            if current.words:
                current.after = operator
                yield current
                cwd = _take_effect(current.words, cwd, variables)
                current = Statement(cwd)
            if operator not in "()" and not (operator == "\n" and current.before):
                current.before = operator
            if closer and operator == "\n":
                end = re.compile(rf"^\t*{closer}$", re.MULTILINE).search(text, position)
                position, closer = end.end() if end else len(text), ""


def uses_arguments(text: str) -> bool:
    return bool(ARGUMENTS.search(QUOTED_OR_COMMENT.sub(lambda found: found[0] * found[0].startswith('"'), text)))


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
