"""From a value as typed to a value as used. Each reader raises ValueError with what it expected."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a whole number, 0 or more")
    return int(text)


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise ValueError("a port, from 1 to 65535")
    return int(text)


def truth(text: str) -> bool:
    if text.lower() not in TRUTHS:
        raise ValueError("true or false, or 1 or 0")
    return TRUTHS[text.lower()]


def duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", text.lower())
    if not match:
        raise ValueError("a duration such as 90, 90s, 5m or 3h")
    return float(match[1]) * SECONDS[match[2]]


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("a duration above 0")
    return seconds


def path(text: str) -> Path:
    if text.startswith("$"):
        raise ValueError("a path, in which no variable is expanded; use ~, or give it with --set in double quotes")
    return Path(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return read


def names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip() for name in text.split("," if "," in text else None))))


def arguments(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(re.sub(r"\s+#[^'\"]*$", "", text)))
    except ValueError:
        raise ValueError("shell words, with every quote closed") from None


def show_duration(seconds: float) -> str:
    unit = next((unit for unit in "hm" if seconds and seconds % SECONDS[unit] == 0), "s")
    return f"{seconds / SECONDS[unit]:g}{unit}"
