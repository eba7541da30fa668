"""A command on a test host."""

import os
import signal
import subprocess
import time

import psutil


def wait_until(condition, timeout=90, explain=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s\n{explain()}"
        time.sleep(0.02)
    return value


def command_line(process):
    """Empty for one that has just ended."""
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


class Run:
    def __init__(self, argv, log, env, depth=1):
        self.log = log
        self.depth = depth
        with log.open("wb") as file:
            self.wrapper = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    @property
    def output(self):
        """stdout and stderr together."""
        return self.log.read_text(errors="replace")

    @property
    def process(self):
        """The command itself, below the programs that entered the host for it."""
        process = psutil.Process(self.wrapper.pid)
        for _ in range(self.depth):
            process = wait_until(process.children, 10, lambda: self.output)[0]
        return process

    @property
    def running(self):
        return self.wrapper.poll() is None

    def send(self, number=signal.SIGKILL):
        os.kill(self.process.pid, number)

    def wait(self, timeout=120):
        """The exit status, as a shell would give it."""
        wait_until(lambda: not self.running, timeout, lambda: self.output)
        status = self.wrapper.returncode
        return status if status >= 0 else 128 - status

    def expect(self, text, times=1, timeout=90):
        wait_until(lambda: not self.running or self.output.count(text) >= times, timeout, lambda: self.output)
        assert self.output.count(text) >= times, f"ended without {text!r}\n{self.output}"
