"""The held connection between the coordinator and an agent.

Each side proves that it has the token by signing the other's nonce. Every later message is signed with a key made
from both nonces, and numbered, so one from another connection, master or moment does not verify.
"""

import asyncio
import hmac
import itertools
import json
import secrets
import struct
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from launcher.errors import LaunchError
from launcher.log import logger
from launcher.runtime.tasks import Tasks

PROTOCOL = "launch-cluster/1"
HANDSHAKE_TIMEOUT = 10.0
MAX_HANDSHAKE_BYTES = 4096
MAX_MESSAGE_BYTES = 64 << 20
HEADER = struct.Struct("!I32s")

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]


class LinkClosed(Exception):
    pass


class WrongToken(Exception):
    pass


class RemoteError(LaunchError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.last_heard = time.monotonic()
        self.closed = False
        self.name = ""  # the other side's, for its errors
        self._reader, self._writer = reader, writer
        self._send_key = self._receive_key = b""
        self._sent, self._received, self._calls = itertools.count(), itertools.count(), itertools.count(1)
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._answering = Tasks(lambda _: self.close())

    def address(self, side: str) -> str:
        """The IP of "sockname" or "peername"."""
        name = self._writer.get_extra_info(side)
        return name[0].removeprefix("::ffff:") if isinstance(name, tuple) else ""

    async def challenge(self, token: str, **greeting: object) -> None:
        """The coordinator's half of the handshake."""
        nonce = secrets.token_hex(16)
        self.send(protocol=PROTOCOL, nonce=nonce, **greeting)
        answer = await self.receive(HANDSHAKE_TIMEOUT)
        nonces = f"{nonce} {answer.get('nonce')!a}"
        if not hmac.compare_digest(ascii(answer.get("proof")), ascii(_sign(token, "agent", nonces).hex())):
            self.send(proof=None)
            raise WrongToken
        self.send(proof=_sign(token, "coordinator", nonces).hex())
        self._send_key, self._receive_key = _sign(token, "down", nonces), _sign(token, "up", nonces)

    async def respond(self, token: str, greeting: Mapping[str, Any]) -> None:
        """The agent's half, once it has received the greeting."""
        nonce = secrets.token_hex(16)
        nonces = f"{greeting.get('nonce')} {nonce!a}"
        self.send(nonce=nonce, proof=_sign(token, "agent", nonces).hex())
        proof = (await self.receive(HANDSHAKE_TIMEOUT)).get("proof")
        if proof is None:
            raise WrongToken
        if not hmac.compare_digest(ascii(proof), ascii(_sign(token, "coordinator", nonces).hex())):
            raise LinkClosed("what answers there cannot prove that it has the token")
        self._send_key, self._receive_key = _sign(token, "up", nonces), _sign(token, "down", nonces)

    def send(self, **message: object) -> None:
        if not self.closed and not self._writer.is_closing():
            body = json.dumps(message).encode()
            self._writer.write(HEADER.pack(len(body), _seal(self._send_key, next(self._sent), body)) + body)

    async def receive(self, timeout: float | None = None) -> dict[str, Any]:
        try:
            return await asyncio.wait_for(self._read(), timeout)
        except asyncio.TimeoutError:
            raise LinkClosed("there is no answer") from None
        except (OSError, asyncio.IncompleteReadError):
            raise LinkClosed("the connection closed") from None
        except (ValueError, RecursionError):
            raise LinkClosed("what answers there is not this job's launcher") from None

    def notify(self, op: str, /, **args: object) -> None:
        self.send(op=op, args=args)

    def call(self, op: str, /, **args: object) -> "asyncio.Future[Any]":
        """The request is sent now, whenever its answer is awaited."""
        number = next(self._calls)
        answer = self._pending[number] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._pending.pop(number))
        if self.closed:
            answer.set_exception(LinkClosed("the connection closed"))
        self.send(op=op, args=args, call=number)
        return answer

    async def serve(self, handlers: Handlers) -> None:
        """Until the connection closes. Handlers begin in the order of their messages."""
        try:
            while True:
                message = await self.receive()
                if "op" in message:
                    self._answering.spawn(self._answer(handlers, **message))
                elif (waiting := self._pending.get(message["reply"])) and not waiting.done():
                    if "error" in message:
                        waiting.set_exception(RemoteError(f"{self.name}: {message['error']}", message["status"]))
                    else:
                        waiting.set_result(message["result"])
        except LinkClosed:
            await asyncio.sleep(0)  # let the last words be acted on
        finally:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._answering.cancel()
        self._writer.transport.abort()
        for waiting in self._pending.values():
            if not waiting.done():
                waiting.set_exception(LinkClosed("the connection closed"))

    async def _read(self) -> dict[str, Any]:
        size, seal = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        if size > (MAX_MESSAGE_BYTES if self._receive_key else MAX_HANDSHAKE_BYTES):
            raise ValueError
        body = await self._reader.readexactly(size)
        if not hmac.compare_digest(seal, _seal(self._receive_key, next(self._received), body)):
            raise ValueError
        if not isinstance(message := json.loads(body), dict):
            raise ValueError
        self.last_heard = time.monotonic()
        return message

    async def _answer(self, handlers: Handlers, /, op: str, args: dict[str, Any], call: int = 0) -> None:
        reply: dict[str, object]
        try:
            reply = {"result": await handlers[op](**args)}
        except (LaunchError, OSError) as error:
            reply = {"error": str(error), "status": getattr(error, "status", 1)}
        except Exception:
            reply = {"error": f"a fault in the launcher:\n{traceback.format_exc()}", "status": 1}
        if call:
            self.send(reply=call, **reply)
        elif "error" in reply:
            logger.error("%s", reply["error"])


def _sign(token: str, purpose: str, nonces: str) -> bytes:
    return hmac.digest(token.encode(), f"{PROTOCOL} {purpose} {nonces}".encode(errors="replace"), "sha256")


def _seal(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + body, "sha256")
