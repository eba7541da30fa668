"""The times that follow from node_timeout."""

from launcher.settings import Settings


def heartbeat(settings: Settings) -> float:
    return min(5.0, settings.node_timeout / 6)


def fence(settings: Settings) -> float:
    """How long after its last message a node must have killed its work, even if its agent froze."""
    return settings.node_timeout + heartbeat(settings) + 1
