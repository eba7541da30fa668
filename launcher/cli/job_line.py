"""What `up` and `manifest` pass on to the launchers that they cause to run."""

import argparse
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from launcher import auth
from launcher.cli.launch import add_resume_options
from launcher.errors import ConfigError

OURS = {
    "RAY_AUTH_TOKEN": "the token travels by a safer way",
    "RAY_AUTH_TOKEN_PATH": "the token travels by a safer way",
    "VC_TASK_INDEX": "each node has its own",
}


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add_resume_options(parser)
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable for every node, by default with its value here; may be repeated",
    )


def resume_flags(args: argparse.Namespace) -> list[str]:
    if args.resume_from is not None:
        return [f"--resume-from={args.resume_from}"]
    return ["--fresh"] * args.fresh + ["--resume"] * args.resume


def passed_variables(args: argparse.Namespace, environ: Mapping[str, str]) -> dict[str, str]:
    variables = {"RAY_AUTH_MODE": "disabled"} if auth.is_off(environ) else {}
    for entry in args.env:
        name, equals, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ConfigError(f"--env {name}: expected NAME or NAME=VALUE")
        if name in OURS:
            raise ConfigError(f"--env {name}: leave it out, since {OURS[name]}")
        if not equals and name not in environ:
            raise ConfigError(f"--env {name}: it is not set here; export it, or write --env {name}=VALUE")
        variables[name] = value if equals else environ[name]
    return variables


def absolute_path(text: str) -> PurePosixPath:
    if not text.startswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} is not an absolute path")
    return PurePosixPath(text)
