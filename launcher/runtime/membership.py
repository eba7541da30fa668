"""Who is connected to the coordinator: admitting nodes, noticing their loss, and fencing their work."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.cluster import Cluster, Node, network
from launcher.log import logger
from launcher.runtime import policy, ports, seat, timeouts
from launcher.runtime.link import HANDSHAKE_TIMEOUT, Link, LinkClosed, WrongToken
from launcher.runtime.tasks import in_thread
from launcher.settings import Settings
from launcher.settings.values import show_duration

SPARE_CONNECTIONS = 256


@dataclass(eq=False)
class Peer:
    node: Node
    link: Link
    hello: dict[str, Any]
    ip: str = ""
    working: bool = False  # it may have processes of an attempt
    ips_sent: list[str] | None = None


class Membership:
    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        token: str,
        fingerprint: dict[str, str],
        *,
        on_event: Callable[[policy.Event], None],
        on_join: Callable[[Peer], None],
        on_rejection: Callable[[str], None],
    ) -> None:
        self.settings, self.cluster = settings, cluster
        self.peers: dict[int, Peer] = {}
        self.machine = seat.machine()
        self._token, self._fingerprint = token, fingerprint
        self._on_event, self._on_join, self._on_rejection = on_event, on_join, on_rejection
        self._fences: dict[int, tuple[str, asyncio.TimerHandle]] = {}
        self._links: set[Link] = set()
        self._refused: set[str] = set()
        self._server: asyncio.Server | None = None

    @property
    def missing(self) -> list[Node]:
        return [node for node in self.cluster.nodes if node.index not in self.peers]

    async def listen(self) -> None:
        """On the master's one address where the host list spells it out, else on all."""
        master = self.cluster.master
        everywhere = not master.ip or (master.ip != master.host or not self.cluster.nodes[-1].host)
        host = "127.0.0.1" if len(self.cluster.nodes) == 1 else None if everywhere else master.ip
        try:
            self._server = await asyncio.start_server(self._accept, host, self.settings.port, backlog=4096)
        except OSError:
            if not ports.is_free(self.settings.port):
                raise ports.taken(self.settings.port, "the coordinator's `port`") from None
            raise

    async def local_link(self) -> Link:
        """The master's own agent joins like any other, but past no network."""
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        self._local = asyncio.create_task(self._accept(*ours))
        link = Link(*theirs)
        await link.respond(self._token, await link.receive())
        return link

    def ips(self) -> list[str]:
        """The master's is the one that its peers reached it at."""
        peers = [self.peers[node.index] for node in self.cluster.nodes]
        master = peers[self.cluster.master_index]
        reached = next((peer.link.address("sockname") for peer in peers if peer is not master), master.ip)
        return [reached if peer is master else peer.ip for peer in peers]

    def release(self, peer: Peer, status: int | None, message: str) -> None:
        """Tell a node to exit. Its going is then no loss."""
        if self.peers.get(peer.node.index) is peer:
            del self.peers[peer.node.index]
        peer.link.notify("verdict", status=status, message=message)

    async def close(self, *, timeout: float) -> None:
        """Once the nodes that were released have gone, so that their last message is not cut off."""
        if self._server:
            self._server.close()
        for peer in list(self.peers.values()):
            peer.link.close()
        deadline = time.monotonic() + timeout
        while self._links and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for link in list(self._links):
            link.close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        self._links.add(link)
        try:
            if len(self._links) <= 2 * len(self.cluster.nodes) + SPARE_CONNECTIONS:
                await link.challenge(self._token, master=self.cluster.master.host, guarded=bool(self._token))
                await self._serve(link, await link.receive(HANDSHAKE_TIMEOUT))
        except WrongToken:
            if (address := link.address("peername")) not in self._refused and len(self._refused) < 1000:
                self._refused.add(address)
                logger.warning("refused %s, which has the wrong token", address)
        except (LinkClosed, asyncio.CancelledError):
            pass
        finally:
            link.close()
            self._links.discard(link)

    async def _serve(self, link: Link, hello: dict[str, Any]) -> None:
        nodes, index = self.cluster.nodes, hello["index"]
        peer = Peer(nodes[index] if index < len(nodes) else Node(index, link.address("peername"), ()), link, hello)
        link.name = str(peer.node)

        async def ping(sent: float) -> None:
            link.notify("pong", sent=sent)

        async def signalled(number: int) -> None:
            if self.peers.get(index) is peer:
                kind: Any = "interrupted" if number == signal.SIGINT else "evicted"
                detail = f"{peer.node} got {signal.Signals(number).name}"
                self._on_event(policy.EndReason(kind, detail, 128 + number, index))

        admitting = asyncio.create_task(self._admit(peer))
        silence = asyncio.create_task(self._wait_for_silence(peer))
        try:
            await link.serve({"ping": ping, "signal": signalled})
        finally:
            timeout = show_duration(self.settings.node_timeout)
            how = f"silent for {timeout}" if silence.done() else "its connection closed"
            admitting.cancel()
            silence.cancel()
            self._lose(peer, how)

    async def _wait_for_silence(self, peer: Peer) -> None:
        """The master's own agent shares our event loop, and cannot be silent while we are not."""
        while True:
            left = peer.link.last_heard + self.settings.node_timeout - time.monotonic()
            if left <= 0 and peer.link.address("peername"):
                return peer.link.close()
            await asyncio.sleep(max(left, 0.01))

    async def _admit(self, peer: Peer) -> None:
        node, hello = peer.node, peer.hello
        if differing := [name for name, value in self._fingerprint.items() if hello["fingerprint"].get(name) != value]:
            return self._turn_away(
                peer,
                f"{node} and the master disagree about {', '.join(differing)}; "
                "run the same line with the same base.conf and hosts on every node",
            )
        peer.ip = await self._address_of(peer)
        arrived = time.monotonic()
        while earlier := self.peers.get(node.index):
            if earlier.hello["instance"] == hello["instance"] or earlier.hello["machine"] == hello["machine"]:
                earlier.link.close()
                self._lose(earlier, "it came back on a new connection")
            elif earlier.link.last_heard > arrived + timeouts.heartbeat(self.settings):
                first, second = (one.link.address("peername") or "the master" for one in (earlier, peer))
                return self._turn_away(peer, f"both {first} and {second} claim index {node.index}; give each its own")
            else:
                await asyncio.sleep(0.05)
        self.peers[node.index] = peer
        master = self.cluster.master_index
        if hello["memory"]["master_machine"] not in (None, self.machine) and master not in self._fences:
            self._raise_fence(master, hello["memory"]["master_machine"], hello["alone_for"])
        self._on_join(peer)
        # An agent joins only once its own work, and that of any predecessor on its seat, is dead.
        if node.index in self._fences and self._fences[node.index][0] == hello["machine"]:
            self._lower_fence(node.index)

    async def _address_of(self, peer: Peer) -> str:
        """The address that its peers were given, if that is truly its own; else the one that it came from."""
        node, came_from = peer.node, peer.link.address("peername")
        if node.ip == node.host:
            return node.host
        given: list[str] = []
        with contextlib.suppress(asyncio.TimeoutError):
            given = await asyncio.wait_for(in_thread(network.lookup, node.host), 2) if node.host else []
        own = (ip for ip in given if ip in peer.hello["addresses"] and not network.is_loopback(ip))
        return next(own, came_from or "127.0.0.1")

    def _turn_away(self, peer: Peer, why: str) -> None:
        self.release(peer, 2, why)
        self._on_rejection(why)

    def _lose(self, peer: Peer, how: str) -> None:
        index = peer.node.index
        if self.peers.get(index) is peer:
            del self.peers[index]
            if peer.working:
                self._raise_fence(index, peer.hello["machine"], time.monotonic() - peer.link.last_heard)
            self._on_event(policy.Lost(index, f"{peer.node} was lost: {how}"))

    def _raise_fence(self, index: int, machine: str, silent_for: float) -> None:
        if (left := timeouts.fence(self.settings) - silent_for) > 0:
            if index in self._fences:
                self._fences[index][1].cancel()
            self._fences[index] = machine, asyncio.get_running_loop().call_later(left, self._lower_fence, index)
            self._on_event(policy.Fence(index, up=True))

    def _lower_fence(self, index: int) -> None:
        self._fences.pop(index)[1].cancel()
        self._on_event(policy.Fence(index, up=False))
