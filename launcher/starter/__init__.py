"""A small job that works as it is, for `init` to copy."""

import os
from pathlib import Path

from launcher.errors import ConfigError
from launcher.files import read_config

TEMPLATES = Path(__file__).with_name("files")
FILES = {
    "configs/base.conf": "base.conf",
    "configs/hosts.conf.example": "hosts.conf.example",
    "starter_trainer.py": "starter_trainer.py.in",
}


def write_starter(root: Path) -> dict[Path, bool]:
    """Each file, and whether it was written. One that exists is kept, whatever it holds."""
    if (root / "base.conf").exists():
        raise ConfigError(
            f"{root / 'base.conf'} would hide the starter's; name another folder: launch-cluster init DIR"
        )
    written = {}
    for name, template in FILES.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        written[path] = not os.path.lexists(path)
        if written[path]:
            with path.open("x", encoding="utf-8") as file:
                file.write(read_config(TEMPLATES / template))
    return written
