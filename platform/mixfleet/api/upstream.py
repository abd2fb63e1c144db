"""HTTP/1.1 connections to replicas, kept open between requests.

Every token passes through here, so it is a thin protocol over httptools and not a general client.
"""

import asyncio
import socket
import time
from collections.abc import Callable, Collection
from typing import cast

from httptools import HttpParserError, HttpResponseParser

from mixfleet.scheduling.routes import Endpoint

# Engines close a connection that has been idle for 5 s.
_IDLE_S = 3
_CONNECT_S = 3
_MOST_BUFFERED = 256 << 10
# A host that loses power closes nothing. These notice within about ten seconds.
_NOTICE_SILENCE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 4), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 3), ("TCP_USER_TIMEOUT", 10_000))
    if hasattr(socket, name)
]


class ConnectionLost(Exception):
    """The replica could not be reached, or went away before its answer was whole."""


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, replica: str) -> None:
        self.replica = replica
        self.status = 0
        self.content_type = b""
        self.complete = False
        self.closed = False
        self.idle_since = 0.0
        self.tap: Callable[[bytes], bool] | None = None
        """Is offered each part of the body that arrives while `read` waits, and says whether it took it."""
        self._parser = HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._data = b""
        self._framed = False
        self._paused = False

    @property
    def reusable(self) -> bool:
        return self.complete and not (self.closed or self._data or self._paused)

    def post(self, path: bytes, body: bytes, content_type: bytes) -> None:
        self.status, self.content_type, self.complete, self._framed = 0, b"", False, False
        head = b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (path, content_type, len(body)) + body)

    async def read(self) -> bytes:
        """The next part of the body, or nothing at its end."""
        while not self._data:
            if self.complete:
                return b""
            if self.closed:
                raise ConnectionLost("it closed the connection")
            if self._paused:
                self._paused = False
                self._transport.resume_reading()
            self._waiter = self._loop.create_future()
            await self._waiter
        data, self._data = self._data, b""
        return data

    async def read_rest(self, first: bytes) -> bytes:
        parts = [first]
        while data := await self.read():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        self.closed = True
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserError:
            self.close()
        if len(self._data) > _MOST_BUFFERED and not self.complete and not self.closed:
            self._paused = True
            self._transport.pause_reading()
        if (waiter := self._waiter) and not waiter.done():
            if self.tap and not (self.complete or self._paused) and self.tap(self._data):
                self._data = b""
            else:
                waiter.set_result(None)

    def eof_received(self) -> None:
        # A body with no stated length ends with its connection.
        self.complete |= self.status != 0 and not self._framed

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._data += body

    def on_message_complete(self) -> None:
        self.complete = True
        if not self._parser.should_keep_alive():
            self.close()


class Connections:
    def __init__(self) -> None:
        self._idle: dict[str, list[Connection]] = {}

    async def open(self, endpoint: Endpoint) -> Connection:
        idle = self._idle.get(endpoint.id)
        while idle:
            connection = idle.pop()
            if not connection.closed and time.monotonic() - connection.idle_since < _IDLE_S:
                return connection
            connection.close()
        try:
            async with asyncio.timeout(_CONNECT_S):
                transport, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(endpoint.id), *endpoint.address
                )
        except OSError as error:
            raise ConnectionLost(error.strerror or "it did not answer") from None
        for level, option, value in _NOTICE_SILENCE:
            transport.get_extra_info("socket").setsockopt(level, option, value)
        transport.write(endpoint.secret)
        return connection

    def release(self, connection: Connection) -> None:
        """Closing a connection in mid-answer is what tells the engine to stop."""
        connection.tap = None
        idle = self._idle.get(connection.replica)
        if idle is not None and connection.reusable:
            connection.idle_since = time.monotonic()
            idle.append(connection)
        else:
            connection.close()

    def keep_only(self, endpoints: Collection[str]) -> None:
        """A replica that is leaving waits for its connections to close."""
        for id in self._idle.keys() - set(endpoints):
            for connection in self._idle.pop(id):
                connection.close()
        for id in endpoints:
            self._idle.setdefault(id, [])
