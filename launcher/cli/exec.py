"""`exec`: run a command on all hosts."""

import argparse

from launcher.cli.options import read_job_options
from launcher.cli.ssh_options import add_node_option, add_ssh_options, find_hosts
from launcher.cluster.network import name_nodes
from launcher.errors import ConfigError
from launcher.log import logger
from launcher.remote.commands import run_command
from launcher.remote.hosts import answered


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION]... -- COMMAND [ARG]..."
    add_ssh_options(parser)
    add_node_option(parser)


def run(args: argparse.Namespace) -> int:
    if not args.rest:
        raise ConfigError("give the command after --, as in: launch-cluster exec -- npu-smi info")
    hosts = find_hosts(args, *read_job_options(args))
    nodes = hosts.select(args.node)
    statuses = answered(hosts.each(lambda node: run_command(hosts, node, args.rest, labelled=len(nodes) > 1), nodes))
    for status in sorted(set(statuses.values()) - {0}):
        logger.error("exit status %d on %s", status, name_nodes(node for node in statuses if statuses[node] == status))
    if 127 in statuses.values() and " " in args.rest[0]:
        logger.info("each word arrives as typed; for a shell line, use: launch-cluster exec -- sh -c 'LINE'")
    return max([*statuses.values(), int(len(statuses) < len(nodes))])
