"""Owning a tree of processes. A subreaper inherits its orphans, so even a daemon stays among its descendants."""

import contextlib
import ctypes
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import launcher

if TYPE_CHECKING:
    from psutil import Process

PR_SET_CHILD_SUBREAPER = 36


def own_program(module: str) -> list[str]:
    """Runs a module's `main`. Unlike `python -m`, no file in the job root can stand in for one of ours."""
    home = os.path.dirname(launcher.__path__[0])
    code = f"import sys; sys.path = [*filter(None, sys.path), {home!r}]; from {module} import main; main()"
    return [sys.executable, "-c", code]


def become_subreaper() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> "list[Process]":
    import psutil  # a keeper starts its command first

    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def kill_all(find: "Callable[[], Iterable[Process]]", patience: float = math.inf) -> set[int]:
    """Kill until `find` finds nothing, zombies included: a zombie's other threads may still hold a device."""
    import psutil

    killed: set[int] = set()
    start = time.monotonic()
    while (victims := list(find())) and time.monotonic() - start < patience:
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                victim.kill()
        time.sleep(min(0.2, 0.002 + (time.monotonic() - start) / 4))
        for victim in victims:
            killed.add(victim.pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(victim.pid, os.WNOHANG)
    return killed


def kill_descendants(patience: float = math.inf) -> set[int]:
    return kill_all(lambda: descendants(os.getpid()), patience)


def shell_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code
