"""Showing a started job until it ends."""

import contextlib
import re
import threading
from collections.abc import Mapping
from typing import Any

from launcher.cluster import Node
from launcher.cluster.network import name_nodes
from launcher.errors import LaunchError
from launcher.log import logger
from launcher.remote.hosts import Hosts
from launcher.remote.lines import Lines
from launcher.remote.up import Started

EARLIER_LINES = 20
# Nodes that heard the verdict exit a moment before the master does.
VERDICT_TIMEOUT = 8.0
SHOWN_LINES = 20
OUR_ERROR = re.compile(r"^\[[\d :-]+ error\] ", re.MULTILINE)


def follow(hosts: Hosts, log_offset: int | None) -> int:
    """Prints the master's log, which has the trainer's output and all news, and gives the master's exit status."""
    master = hosts.cluster.master
    over = threading.Event()

    def watch(node: Node) -> None:
        """The master's log tells that a node is missing, but only that node can tell why."""
        with contextlib.suppress(LaunchError):
            words = hosts.ask(node, "read_log", offset=-1, follow=True)
            if words.get("exit_status") != 0 and not over.wait(VERDICT_TIMEOUT):
                logger.warning("%s has exited; `launch-cluster up` starts it again: %s", node, last_error(words))

    for node in hosts.cluster.nodes:
        if node is not master:
            threading.Thread(target=watch, args=[node], daemon=True).start()
    since = {"tail": EARLIER_LINES} if log_offset is None else {"offset": log_offset}
    try:
        words = hosts.ask(master, "read_log", Lines(1), follow=True, **since)
    except LaunchError as error:
        raise LaunchError(f"{master}: {error}; the job may still be running, so see `launch-cluster status`") from None
    finally:
        over.set()
    verdict = (words.get("verdict") or {}).get("status")
    status: int = words.get("exit_status", 1 if verdict is None else verdict)
    if verdict is None and len(hosts.cluster.nodes) > 1:
        logger.warning("the master has gone with no verdict, and the others wait for it: run `up` again, or `down`")
    return status


def report_failures(hosts: Hosts, started: Started) -> int:
    """Of launchers that exited as they started, after what the master logged meanwhile."""
    if started.log_offset is not None:
        with contextlib.suppress(LaunchError):
            hosts.ask(hosts.cluster.master, "read_log", Lines(1), offset=started.log_offset)
    failures = started.failures
    nodes: dict[str, list[Node]] = {}
    for node, words in failures.items():
        nodes.setdefault(f"exited with status {words['exit_status']}: {last_error(words)}", []).append(node)
    for message, alike in nodes.items():
        logger.error("%s %s", name_nodes(alike), message)
    return int(next(iter(failures.values()))["exit_status"])


def last_error(words: Mapping[str, Any]) -> str:
    """Our own last error, else the last lines, which may be a traceback's."""
    lines = OUR_ERROR.split(words.get("said", ""))[-1].splitlines()
    return "\n".join(lines[-SHOWN_LINES:]) or "it said nothing"
