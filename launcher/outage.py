"""Waiting out a network disk that fails for a while."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from launcher.log import logger

T = TypeVar("T")
PASSING = {errno.EIO, errno.ENXIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH}
PAUSE = 0.5

_timeout = 0.0  # commands that only look do not wait


def wait_up_to(timeout: float) -> None:
    global _timeout
    _timeout = timeout


def outlast(action: Callable[[], T]) -> T:
    """`action` must be safe to repeat."""
    deadline, told = time.monotonic() + _timeout, False
    while True:
        try:
            return action()
        except OSError as error:
            if not _may_pass(error) or time.monotonic() >= deadline:
                raise
            if not told:
                logger.warning("waiting for the disk, up to join_timeout: %s", error)
            told = True
        time.sleep(PAUSE)


def _may_pass(error: OSError) -> bool:
    """A client may remember as missing a name that another node has made since."""
    is_cached = isinstance(error, FileExistsError) and error.filename and not os.path.lexists(error.filename)
    return error.errno in PASSING or bool(is_cached)
