"""Several hosts' output on one stream, with no line of one inside a line of another."""

import threading

from launcher.files import write_all

LONGEST_LINE = 1 << 20
_writing = threading.Lock()


class Lines:
    """With no `label`, the bytes pass unchanged."""

    def __init__(self, descriptor: int, label: str = "") -> None:
        self._descriptor, self._prefix = descriptor, f"{label}: ".encode() if label else b""
        self._unfinished = b""

    def __call__(self, chunk: bytes) -> None:
        if not self._prefix:
            return self._write(chunk)
        whole, newline, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
        if newline:
            self._write(self._prefix + whole.replace(b"\n", b"\n" + self._prefix) + b"\n")
        if len(self._unfinished) > LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        unfinished, self._unfinished = self._unfinished, b""
        if unfinished:
            self._write(self._prefix + unfinished + b"\n")

    def _write(self, data: bytes) -> None:
        """Past sys.stdout, whose lock a daemon thread must not hold when Python exits."""
        with _writing:
            write_all(self._descriptor, data)
