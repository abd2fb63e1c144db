"""A replica's door: it checks the secret that opens each connection, then passes bytes both ways."""

import asyncio
import hmac
import secrets
from typing import cast

from mixfleet.engines.engine import Address

SECRET_BYTES = 32
PORTS = range(19_000, 20_000)
_SECRET_WAIT_S = 10


class _Side(asyncio.Protocol):
    transport: asyncio.Transport
    other: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.close()

    def pause_writing(self) -> None:
        if self.other:
            self.other.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.resume_reading()


class _Engine(_Side):
    def __init__(self, relay: "Relay") -> None:
        self._relay = relay

    def data_received(self, data: bytes) -> None:
        self._relay.bytes_out += len(data)
        if self.other and not self.other.is_closing():
            self.other.write(data)


class _Caller(_Side):
    def __init__(self, relay: "Relay") -> None:
        self._relay = relay
        self._early = b""
        self._connecting: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._deadline = asyncio.get_running_loop().call_later(_SECRET_WAIT_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        if self.other:
            if not self.other.is_closing():
                self.other.write(data)
            return
        self._early += data
        if len(self._early) < SECRET_BYTES or self._connecting:
            return
        if not hmac.compare_digest(self._early[:SECRET_BYTES], self._relay.secret):
            self.transport.abort()
            return
        self._deadline.cancel()
        self._relay.callers.add(self.transport)
        self.transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._relay.callers.discard(self.transport)
        if self.other:
            self.other.abort()

    async def _connect(self) -> None:
        loop, address = asyncio.get_running_loop(), self._relay.engine
        engine = _Engine(self._relay)
        engine.other = self.transport
        try:
            if isinstance(address, str):
                await loop.create_unix_connection(lambda: engine, address)
            else:
                await loop.create_connection(lambda: engine, *address)
        except OSError:
            self.transport.abort()
            return
        if self.transport.is_closing():
            engine.transport.abort()
            return
        self.other = engine.transport
        self.transport.resume_reading()
        self.other.write(self._early[SECRET_BYTES:])
        self._early = b""


class Relay:
    def __init__(self, engine: Address) -> None:
        self.engine = engine
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.callers: set[asyncio.Transport] = set()
        self.bytes_out = 0
        self._server: asyncio.Server | None = None

    async def open(self, host: str) -> int:
        """Returns the port."""
        loop = asyncio.get_running_loop()
        for port in secrets.SystemRandom().sample(PORTS, len(PORTS)):
            try:
                self._server = await loop.create_server(lambda: _Caller(self), host, port, backlog=4096)
            except OSError:
                continue
            return port
        raise OSError(f"ports {PORTS.start} to {PORTS.stop - 1} of {host} are all taken")

    def refuse_new(self) -> None:
        if self._server:
            self._server.close()

    def cut(self) -> None:
        self.refuse_new()
        for caller in list(self.callers):
            caller.abort()
