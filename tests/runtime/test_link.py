"""The handshake and the signed messages, between two ends that the test holds."""

import asyncio
import socket

import pytest

from launcher.errors import ConfigError
from launcher.runtime.link import (
    HEADER,
    MAX_HANDSHAKE_BYTES,
    MAX_MESSAGE_BYTES,
    Link,
    LinkClosed,
    RemoteError,
    WrongToken,
)

TOKEN = "the-clusters-token"


async def ends():
    """The coordinator's link, the agent's, the agent's raw writer, and a record of the bytes that either sends."""
    streams = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    sent = []
    for _, writer in streams:
        writer.write = lambda data, write=writer.write: (sent.append(data), write(data))
    return Link(*streams[0]), Link(*streams[1]), streams[1][1], sent


async def shake(coordinator, agent, token=TOKEN):
    async def respond():
        await agent.respond(token, await agent.receive())

    return await asyncio.gather(coordinator.challenge(TOKEN), respond(), return_exceptions=True)


def run(test):
    def wrapper():
        asyncio.run(test())

    return wrapper


@run
async def test_calls_and_their_errors_cross_and_the_token_does_not():
    async def halve(number):
        if number % 2:
            raise ConfigError("odd")
        return number // 2

    coordinator, agent, _, sent = await ends()
    assert await shake(coordinator, agent) == [None, None]
    serving = asyncio.gather(agent.serve({"halve": halve}), coordinator.serve({}))
    assert await coordinator.call("halve", number=4) == 2
    with pytest.raises(RemoteError, match="odd") as raised:
        await coordinator.call("halve", number=3)
    assert raised.value.status == 2
    assert TOKEN.encode() not in b"".join(sent)
    agent.close()
    await serving
    with pytest.raises(LinkClosed):
        await coordinator.call("halve", number=2)


@run
async def test_both_ends_learn_of_a_wrong_token():
    coordinator, agent, _, _ = await ends()
    assert [type(result) for result in await shake(coordinator, agent, "another")] == [WrongToken, WrongToken]


@run
async def test_a_coordinator_that_only_echoes_the_proof_is_not_trusted():
    coordinator, agent, _, _ = await ends()
    responding = asyncio.ensure_future(agent.respond(TOKEN, {"nonce": "0"}))
    coordinator.send(proof=(await coordinator.receive())["proof"])
    with pytest.raises(LinkClosed, match="cannot prove"):
        await responding


@run
async def test_a_message_from_earlier_or_from_another_connection_is_refused():
    first, second = await ends(), await ends()
    for coordinator, agent, _, _ in (first, second):
        await shake(coordinator, agent)
    first[1].notify("signal", number=2)
    assert (await first[0].receive())["op"] == "signal"
    message = first[3][-1]
    for coordinator, _, writer, _ in (first, second):
        writer.write(message)
        with pytest.raises(LinkClosed):
            await coordinator.receive()


@run
async def test_an_oversized_message_is_refused_unread():
    for limit in (MAX_HANDSHAKE_BYTES, MAX_MESSAGE_BYTES):
        coordinator, agent, writer, _ = await ends()
        if limit == MAX_MESSAGE_BYTES:
            await shake(coordinator, agent)
        writer.write(HEADER.pack(limit + 1, bytes(32)))
        with pytest.raises(LinkClosed, match="not this job's launcher"):
            await coordinator.receive(timeout=5)
