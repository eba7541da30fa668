"""A running command, here or on a host."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import read

CHUNK = 1 << 18


@dataclass(frozen=True)
class Running:
    """`output` and `errors` give what has come so far, and nothing at the end. `wait` gives -1 for no status."""

    send: Callable[[bytes], object]
    close_input: Callable[[], object]
    output: Callable[[], bytes]
    errors: Callable[[], bytes]
    wait: Callable[[], int]


def run_here(command: str) -> Running:
    """In a session of its own, as under sshd, so that a Ctrl-C reaches only us."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, shell=True, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
    assert stdin and stdout and stderr

    def send(data: bytes) -> None:
        stdin.write(data)
        stdin.flush()

    output, errors = (partial(read, stream.fileno(), CHUNK) for stream in (stdout, stderr))
    return Running(send, stdin.close, output, errors, process.wait)
