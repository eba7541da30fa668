"""Starting a module of ours as a program."""

import os
import sys

import launcher


def own_program(module: str) -> list[str]:
    """Runs a module's `main`. Unlike `python -m`, no file in the job root can stand in for one of ours."""
    home = os.path.dirname(launcher.__path__[0])
    code = f"import sys; sys.path = [*filter(None, sys.path), {home!a}]; from {module} import main; sys.exit(main())"
    return [sys.executable, "-c", code]
