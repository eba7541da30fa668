"""The state of every node, as data."""

from typing import Any

from launcher.errors import LaunchError
from launcher.remote.hosts import Hosts

UNREACHABLE = "unreachable"
FIELDS = ("state", "attempt", "step", "generation", "chips", "launch", "pid", "exit_status", "error")


def job_status(hosts: Hosts) -> dict[str, Any]:
    """`verdict` is the last launch's, once its master has exited."""
    master = hosts.cluster.master
    answers = {
        node: {"state": UNREACHABLE, "error": str(answer)} if isinstance(answer, LaunchError) else answer
        for node, answer in hosts.each(lambda node: hosts.ask(node, "status")).items()
    }
    nodes = [
        {"index": node.index, "host": node.host, "roles": node.roles, "master": node is master}
        | {name: answer.get(name) for name in FIELDS}
        | {"unhealthy": answer.get("unhealthy", [])}
        for node, answer in answers.items()
    ]
    return {"nodes": nodes, "verdict": answers[master].get("verdict")}
