"""The `hosts` setting and hosts.conf, whose lines are `host,index,train_master[,infer_master]`."""

import re
from dataclasses import dataclass
from pathlib import Path

from launcher.cluster.sources.listing import Listing, read_host, read_hosts
from launcher.errors import ConfigError
from launcher.files import read_config
from launcher.settings import Settings, values

FORMAT = "expected host,index,train_master[,infer_master], such as 192.0.2.1,0,1"


@dataclass(frozen=True)
class Row:
    line: int
    host: str
    index: int
    train_master: bool = False
    infer_master: bool = False


def from_settings(settings: Settings) -> Listing | None:
    if not settings.hosts:
        usual = (settings.root / "configs/hosts.conf", settings.root / "hosts.conf")
        return next((read_file(path) for path in usual if path.exists()), None)
    if "," not in settings.hosts:
        name = Path(settings.hosts).expanduser()
        for path in (settings.root / name, settings.root / "configs" / name):
            if path.is_file():
                return read_file(path)
        if "/" in settings.hosts or name.suffix in (".conf", ".txt", ".csv"):
            raise ConfigError(f"hosts={settings.hosts}: there is no file {settings.root / name}")
    return Listing("the hosts setting", read_hosts(settings.hosts, "hosts"), shared_conf=True)


def read_file(path: Path) -> Listing:
    lines = [(number, _cells(line)) for number, line in enumerate(read_config(path).split("\n"), 1)]
    lines = [(number, cells) for number, cells in lines if cells]
    lines = lines[_after_header(lines) :]
    if all(len(cells) == 1 for _, cells in lines):
        lines = [(number, [cells[0], str(index), "0"]) for index, (number, cells) in enumerate(lines)]
    rows = sorted((_row(path, number, cells) for number, cells in lines), key=lambda row: row.index)
    for expected, row in enumerate(rows):
        if row.index < expected:
            raise ConfigError(f"{path}:{row.line}: index {row.index} is also on line {rows[expected - 1].line}")
        if row.index > expected:
            raise ConfigError(f"{path}:{row.line}: index {row.index} leaves a gap; no host has index {expected}")
    return Listing(
        str(path),
        [row.host for row in rows],
        master_index=_only(path, "train", [row for row in rows if row.train_master]),
        infer_master_index=_only(path, "infer", [row for row in rows if row.infer_master]),
        shared_conf=True,
    )


def _cells(line: str) -> list[str]:
    line = line.partition("#")[0]
    cells = re.split(r"[,;，|\t]", line.strip()) if re.search(r"[,;，|]", line) else line.split()
    cells = [cell.strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _after_header(lines: list[tuple[int, list[str]]]) -> int:
    """Where the hosts begin, below any column names and any title above those."""
    for position, (_, cells) in enumerate(lines):
        if len(cells) > 1 and cells[1].isdigit():
            break
        if len(cells) > 2 and re.search(r"host|ip|addr|node", cells[0], re.I) and "master" in cells[2].lower():
            return position + 1
    return 0


def _row(path: Path, number: int, cells: list[str]) -> Row:
    place = f"{path}:{number}"
    try:
        if not 2 <= len(cells) <= 4:
            raise ValueError
        flags = [values.truth(cell or "0") for cell in cells[2:]]
        return Row(number, read_host(cells[0], place), values.whole_number(cells[1]), *flags)
    except ValueError:
        raise ConfigError(f"{place}: {FORMAT}; found {','.join(cells)[:80]!r}") from None


def _only(path: Path, role: str, rows: list[Row]) -> int | None:
    if len(rows) > 1:
        raise ConfigError(f"{path}:{rows[1].line}: a second {role} master; the first is on line {rows[0].line}")
    return rows[0].index if rows else None
