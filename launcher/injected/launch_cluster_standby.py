"""A standby process imports the `preload` modules once, and forks to run each program that it is handed.

The program's own process stays as its stand-in: it passes on signals, and exits as the fork does.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import resource
import select
import signal
import socket
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, NoReturn

    from launcher.protocol.lines import Handover, StandbyKind, StandbyReady, StandbyWanted

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
LIMITS = range(16)  # all of Linux's
DEVICES = ("/dev/davinci", "/dev/devmm_svm", "/dev/hisi_hdc", "/dev/nvidia", "/dev/kfd")


def hand_over(agent: str, head: list[str], *, waits: bool) -> None:
    """Returns if no standby takes the program. `head` is its command up to its script or module."""
    is_module = sys.argv[0] == "-m"
    if not (head[-2:-1] == ["-m"] if is_module else os.path.isfile(head[-1])) or (waits and _has_other_files()):
        return
    kind: StandbyKind = {
        "python": [sys.executable, *head[1 : -1 - is_module]],
        "folder": os.getcwd() if is_module else os.path.dirname(os.path.realpath(head[-1])),
        "cwd": os.getcwd(),
        "cpus": sorted(os.sched_getaffinity(0)),
    }
    wanted: StandbyWanted = {"kind": kind, "environ": dict(os.environ), "setting": setting(), "waits": waits}
    with _connect(agent) as asking:
        _send(asking, wanted)
        if not (address := _receive(asking)):
            return
        channel = _connect(address)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:
            socket.send_fds(channel, [b"."], [0, 1, 2])
            _send(channel, _describe(head, is_module, sorted(blocked)))
            if not (pid := _receive(channel)):
                return
            for number in PASSED_ON:
                signal.signal(number, lambda number, _: _pass_on(pid, number))
            with contextlib.suppress(OSError):
                _send(asking, pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    _exit_as(channel)


def setting() -> str:
    """What a fork could not be given: its view of the disks, its priority, its cgroups and its memory's nodes."""
    with open("/proc/self/cgroup") as cgroups:
        parts = [os.readlink("/proc/self/ns/mnt"), os.readlink("/proc/self/ns/pid"), os.nice(0), cgroups.read()]
    with contextlib.suppress(OSError), open("/proc/self/numa_maps") as regions:
        parts.append(regions.readline().split()[1])
    return str([*parts, resource.getrlimit(resource.RLIMIT_STACK)])


def _has_other_files() -> bool:
    """Such as a lock, or `3> log`."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                return True
    return False


def _describe(head: list[str], is_module: bool, blocked: list[int]) -> Handover:
    os.umask(umask := os.umask(0))
    return {
        "head": head,
        "is_module": is_module,
        "arguments": sys.argv[1:],
        "environ": dict(os.environ),
        "umask": umask,
        "limits": [resource.getrlimit(limit) for limit in LIMITS],
        "blocked": blocked,
        "ignored": [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN],
    }


def _pass_on(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def _exit_as(channel: socket.socket) -> NoReturn:
    status = _receive(channel)
    if status is not None and os.WIFEXITED(status):
        os._exit(os.WEXITSTATUS(status))
    number = signal.SIGKILL if status is None else os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def _connect(address: str) -> socket.socket:
    channel = socket.socket(socket.AF_UNIX)
    channel.connect("\0" + address)
    return channel


def _send(channel: socket.socket, message: object) -> None:
    body = json.dumps(message).encode()
    channel.sendall(len(body).to_bytes(4, "big") + body)


def _receive(channel: socket.socket) -> Any:
    """None once the other side has gone."""
    with contextlib.suppress(OSError, ValueError):
        size, body = int.from_bytes(channel.recv(4, socket.MSG_WAITALL), "big"), b""
        while len(body) < size and (more := channel.recv(size - len(body))):
            body += more
        return json.loads(body)
    return None


def stand_by(address: str, kind: StandbyKind, modules: list[str]) -> None:
    """Returns only in a fork, once that has run its program."""
    agent = socket.socket(fileno=os.dup(0))
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    os.sched_setaffinity(0, kind["cpus"])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = kind["folder"]
    before, ready = dict(os.environ), _import_all(modules)
    changed = {
        name: os.environ.get(name) for name in {*before, *os.environ} if before.get(name) != os.environ.get(name)
    }
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + address)
    listener.listen(512)
    with agent:
        _send(agent, ready)
    if not ready["unfit"]:
        # Or each full collection in a fork, as at its exit, would scan and so copy all that the modules made.
        gc.freeze()
        _run(_fork_on_demand(listener), changed)


def _import_all(modules: list[str]) -> StandbyReady:
    import importlib

    failures = []
    with _noting_variables() as read:
        for name in modules:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                failures.append(f"{name} cannot be imported: {type(error).__name__}: {error}"[:500])
    held = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    unfit = next((f"importing them opens {path}" for path in held if path.startswith(DEVICES)), "")
    if (threading := sys.modules.get("threading")) and threading.active_count() > 1:
        unfit = f"importing them starts the thread {threading.enumerate()[-1].name}"
    return {"variables": sorted(read), "failures": failures, "unfit": unfit}


@contextlib.contextmanager
def _noting_variables() -> Iterator[set[str]]:
    """Those that are read by name. A module may keep their values."""
    read: set[str] = set()
    plain: Any = type(os.environ)
    copying = 0

    class Noting(plain):  # type: ignore[misc]
        def __iter__(self) -> Any:
            nonlocal copying
            copying = len(self)
            return super().__iter__()

        def __getitem__(self, name: str) -> Any:
            nonlocal copying
            if copying and self.encodekey(name) in self._data:
                copying -= 1
            else:
                copying = 0
                read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _stamps() -> dict[str, int]:
    """Of the user's own modules, and of the folders that change when a package is installed."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    paths = {file for file in files if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix))}
    paths = {path for path in paths if "-packages/" not in path} | {path for path in sys.path if "-packages" in path}
    return {path: os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)}


def _fork_on_demand(listener: socket.socket) -> Handover:
    stamps = _stamps()
    forks: dict[int, socket.socket] = {}
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # SIGTERM may go to every process at once, and the forks need us through their grace.
    handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGCHLD, *PASSED_ON)}
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    events = select.poll()
    for descriptor in (listener.fileno(), woken):
        events.register(descriptor, select.POLLIN)
    while True:
        ready = dict(events.poll())
        for pid, channel in forks.items():
            if channel.fileno() in ready:  # its stand-in was killed
                events.unregister(channel)
                os.kill(pid, signal.SIGKILL)
        if woken in ready:
            os.read(woken, 4096)
            while forks and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in forks:
                    with forks.pop(ended[0]) as channel, contextlib.suppress(KeyError, OSError):
                        events.unregister(channel)
                        _send(channel, ended[1])
        if listener.fileno() not in ready or not (accepted := _accept(listener)):
            continue
        channel, streams, handover = accepted
        if any(not os.path.exists(path) or os.stat(path).st_mtime_ns != stamp for path, stamp in stamps.items()):
            if not forks:
                os._exit(0)  # the agent starts another
            pid = 0
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
            if not (pid := os.fork()):
                break
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
            forks[pid] = channel
            events.register(channel, select.POLLIN)
        for stream in streams:
            os.close(stream)
        with contextlib.suppress(OSError):
            _send(channel, pid)
    signal.set_wakeup_fd(-1)
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_IGN if number in handover["ignored"] else handler or signal.SIG_DFL)
    for held in (listener, channel, *forks.values()):
        held.close()
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
    for descriptor in (woken, wake, *streams):
        os.close(descriptor)
    return handover


def _accept(listener: socket.socket) -> tuple[socket.socket, list[int], Handover] | None:
    channel = listener.accept()[0]
    with contextlib.suppress(OSError):
        if struct.unpack("iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.getuid():
            streams = socket.recv_fds(channel, 1, 3)[1]
            if handover := _receive(channel):
                return channel, streams, handover
            for stream in streams:
                os.close(stream)
    channel.close()
    return None


def _run(handover: Handover, set_by_modules: dict[str, str | None]) -> None:
    """As `python script` or `python -m module` would."""
    os.setsid()
    os.umask(handover["umask"])
    for limit, values in zip(LIMITS, handover["limits"]):  # noqa: B905  # the trainer's Python may be 3.9
        with contextlib.suppress(ValueError):
            resource.setrlimit(limit, (values[0], values[1]))
    os.environ.clear()
    os.environ.update(
        {name: value for name, value in {**handover["environ"], **set_by_modules}.items() if value is not None}
    )
    target, arguments = handover["head"][-1], handover["arguments"]
    sys.argv[:], sys.orig_argv = [target, *arguments], [*handover["head"], *arguments]
    _show_command(sys.orig_argv)
    _reseed()
    if hook := sys.modules.get("launch_cluster_hook"):
        hook.allow_stack_dumps()
        hook.arrange_resume()
    signal.pthread_sigmask(signal.SIG_SETMASK, handover["blocked"])
    try:
        if handover["is_module"]:
            import runpy

            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        else:
            from importlib.machinery import SourceFileLoader

            main, loader = vars(sys.modules["__main__"]), SourceFileLoader("__main__", os.path.abspath(target))
            main.update(__file__=loader.path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), main)
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without our own frames
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def _show_command(words: list[str]) -> None:
    """For `ps` and npu-smi, in the room that our own command took."""
    with (
        contextlib.suppress(OSError),
        open("/proc/self/stat", "rb") as stat,
        open("/proc/self/mem", "r+b", 0) as memory,
    ):
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
        memory.seek(start)
        memory.write(b"\0".join(map(os.fsencode, words))[: end - start - 1].ljust(end - start, b"\0"))


def _reseed() -> None:
    """Or every rank would draw the same numbers. A seed that a module chose stays."""
    if (torch := sys.modules.get("torch")) and torch.initial_seed() >= 1 << 32:
        torch.default_generator.seed()
    if (random := sys.modules.get("numpy.random")) and random.get_state()[1][0] == 1 << 31:
        random.seed()
