"""Reaching the coordinator."""

import asyncio
import time
from collections.abc import Callable, Mapping

from launcher import auth
from launcher.cluster import Cluster
from launcher.cluster.network import REMINDER_PAUSE, lookup
from launcher.cluster.sources.listing import literal_ip
from launcher.errors import ConfigError, LaunchError
from launcher.log import logger
from launcher.runtime.link import HANDSHAKE_TIMEOUT, PROTOCOL, Link, LinkClosed, WrongToken
from launcher.runtime.tasks import in_thread
from launcher.settings import Settings
from launcher.settings.values import show_duration

CONNECT_TIMEOUT = 2.0


class Connector:
    def __init__(self, settings: Settings, cluster: Cluster, environ: Mapping[str, str]) -> None:
        self.settings, self.master, self.environ = settings, cluster.master, environ
        self._trouble = "its name does not resolve"

    async def connect(self, pointless: Callable[[], bool]) -> tuple[Link, auth.Token] | None:
        """Keeps trying until `join_timeout`, or until that is `pointless`."""
        try:
            return await asyncio.wait_for(self._persist(pointless), self.settings.join_timeout)
        except asyncio.TimeoutError:
            raise LaunchError(
                f"the master, {self.master}, was not reached on port {self.settings.port} within join_timeout "
                f"({show_duration(self.settings.join_timeout)}): {self._trouble}. Check that its launcher runs, and "
                "that the port is open and its own"
            ) from None

    async def _persist(self, pointless: Callable[[], bool]) -> tuple[Link, auth.Token] | None:
        start = time.monotonic()
        reminder = start + 1
        while True:
            # Looked up every time: a replaced pod keeps its name and not its address.
            for ip in await in_thread(lookup, self.master.host):
                try:
                    return await self._try(ip)
                except LinkClosed as error:
                    self._trouble = f"at {ip}, {error}"
            if await in_thread(pointless):
                return None
            if time.monotonic() > reminder:
                logger.info("waiting for the master, %s: %s", self.master, self._trouble)
                reminder += REMINDER_PAUSE
            await asyncio.sleep(0.05 if time.monotonic() - start < 3 else 0.5)

    async def _try(self, ip: str) -> tuple[Link, auth.Token]:
        try:
            link = Link(*await asyncio.wait_for(asyncio.open_connection(ip, self.settings.port), CONNECT_TIMEOUT))
        except (OSError, asyncio.TimeoutError) as error:
            refused = isinstance(error, ConnectionRefusedError)
            raise LinkClosed("nothing listens yet" if refused else "there is no route or no answer") from None
        try:
            self._trouble = f"at {ip}, something that is not its launcher holds the port"
            return link, await self._shake_hands(link)
        except BaseException:
            link.close()
            raise

    async def _shake_hands(self, link: Link) -> auth.Token:
        greeting = await link.receive(HANDSHAKE_TIMEOUT)
        if greeting.get("protocol") != PROTOCOL:
            raise ConfigError(f"{self.master} runs another version of launch-cluster; install the same on every node")
        if not literal_ip(self.master.host) and str(greeting.get("master")).lower() != self.master.host.lower():
            raise LinkClosed(f"the master of another job, {greeting.get('master')!a}, answers; DNS may be stale")
        token = auth.users_token(self.environ) or await in_thread(auth.kept_token, self.settings.run_dir)
        if bool(token and not token.value) == bool(greeting.get("guarded")):
            raise ConfigError(
                f"RAY_AUTH_MODE=disabled is set on only one of this node and {self.master}; set it on all"
            )
        if not token:
            raise ConfigError(f"this node has no token, and {self.master} wants one; {auth.HOW_TO_SHARE}")
        try:
            await link.respond(token.value, greeting)
        except WrongToken:
            raise ConfigError(
                f"{self.master} refused this node's token, from {token.origin}; {auth.HOW_TO_SHARE}"
            ) from None
        return token
