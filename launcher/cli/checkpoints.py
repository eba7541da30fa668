"""`checkpoints`: the checkpoint that a resume would take, or one path's step."""

import argparse
import json
from pathlib import Path

from launcher.checkpoints import preview
from launcher.checkpoints.names import EXAMPLES, RELEASE, enclosing_step, step_named
from launcher.errors import ConfigError
from launcher.log import logger


def configure(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("folder", metavar="DIR", nargs="?", type=Path, help="the folder that the trainer saves in")
    subject.add_argument("--step", metavar="PATH", help="print the step of this checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.step is not None:
        print(_step_of(Path(args.step.strip())))
        return 0
    folder = args.folder.absolute()
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; give the one that the trainer saves in")
    resume, skipped = preview(folder)
    if not resume and step_named(folder.name):
        logger.warning("%s is itself a checkpoint; give the folder above it", folder)
    if args.json:
        chosen = resume and {"step": resume.step, "path": str(resume.path), "layout": resume.layout}
        others = [
            {"step": step.number, "path": str(folder / step.name), "reason": why} for step, why in skipped.items()
        ]
        print(json.dumps({"resume": chosen, "skipped": others}, indent=2))
        return 0
    print(f"resume  {resume.path}: step {resume.step}, {resume.layout}" if resume else "no complete checkpoint")
    for step, why in skipped.items():
        print(f"skip    {folder / step.name}: {why}")
    return 0


def _step_of(path: Path) -> int:
    if path.name == RELEASE:
        return 0
    if found := enclosing_step(path) or enclosing_step(path.resolve()):
        return found[1].number
    raise ConfigError(f"{path} names no step; a checkpoint's folder is named like {EXAMPLES}")
