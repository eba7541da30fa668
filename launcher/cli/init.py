"""`init`: write a starter configuration."""

import argparse
import os
import shlex
from pathlib import Path

from launcher.log import logger
from launcher.starter import write_starter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", type=Path, help="the job root (default: this folder)")


def run(args: argparse.Namespace) -> int:
    for path, written in write_starter(args.folder.expanduser()).items():
        print("wrote" if written else "kept ", path)
    enter = "" if os.path.abspath(args.folder) == os.getcwd() else f"cd {shlex.quote(str(args.folder))} && "
    logger.info("try it on this machine: %slaunch-cluster --conf base.conf --set hosts=localhost", enter)
    return 0
