"""Starting a launcher that outlives the SSH connection."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from launcher.remote.node import Place, pause
from launcher.remote.node.launchers import last_words, seats

JOIN_TIMEOUT = 20.0
# A file in the job root must not stand in for one of our modules, as it could with `python -m`.
LAUNCH = "import sys; del sys.path[0]; from launcher.cli import main; sys.exit(main())"
# The node's log has all else. Errors from before it is opened reach only stderr, so the end of that is kept.
KEEP_LAST_WORDS = (
    'exit_file=$1; shift; { "$@" 2>&1 >/dev/null; printf "\\n%s\\n" $?; } | tail -c 16384 >"$exit_file.$$"; '
    'mv -f "$exit_file.$$" "$exit_file"'
)


def start(place: Place, arguments: list[str], variables: dict[str, str | None]) -> dict[str, Any]:
    """Answers once the launcher has reached the master, exited, or tried for a while. None unsets a variable."""
    os.makedirs(place.root, exist_ok=True)
    os.makedirs(os.path.dirname(place.log), exist_ok=True)
    Path(place.exit_file).unlink(missing_ok=True)
    wrapper = subprocess.Popen(
        ["sh", "-c", KEEP_LAST_WORDS, "sh", place.exit_file, sys.executable, "-c", LAUNCH, *arguments],
        cwd=place.root,
        env={name: value for name, value in (os.environ | variables).items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    seated = None
    try:
        while wrapper.poll() is None:
            if answer := _answer_of(place, wrapper.pid):
                seated = seated or time.monotonic()
                if answer["state"] != "connecting" or time.monotonic() - seated > JOIN_TIMEOUT:
                    return answer
            pause(0.05)
    except SystemExit:
        if not seated:
            os.killpg(wrapper.pid, signal.SIGTERM)  # with no seat yet, `down` could not find it
        raise
    return last_words(place) or {"exit_status": 1, "said": f"it exited, and {place.exit_file} could not be written"}


def _answer_of(place: Place, session: int) -> dict[str, Any] | None:
    for answer in seats(place).values():
        with contextlib.suppress(ProcessLookupError):
            if "pid" in answer and os.getsid(answer["pid"]) == session:
                return answer
    return None
