"""Read request bodies, within limits on size, on memory, and on how slowly they may come."""

import asyncio
from collections import Counter

from starlette.types import Receive

from mixfleet.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 1 << 30
MAX_HELD_BYTES_PER_KEY = 512 << 20
GRACE_S = 15
SLOWEST_BYTES_PER_S = 32 << 10


class HungUp(Exception):
    pass


class Bodies:
    """A body is held until its request ends, since a retry needs it."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._total = 0

    async def read(self, receive: Receive, declared: int, owner: str) -> bytes:
        """`release` must follow, unless this raises."""
        parts: list[bytes] = []
        size, more = 0, True
        loop = asyncio.get_running_loop()
        began = loop.time()
        try:
            self._check(declared, declared, owner)
            while more:
                async with asyncio.timeout_at(began + GRACE_S + size / SLOWEST_BYTES_PER_S):
                    message = await receive()
                if message["type"] != "http.request":
                    raise HungUp
                part, more = message.get("body", b""), message.get("more_body", False)
                self._check(size + len(part), len(part), owner)
                parts.append(part)
                size += len(part)
                self.release(-len(part), owner)
        except BaseException as error:
            self.release(size, owner)
            if isinstance(error, TimeoutError):
                message_text = f"The body came slower than {SLOWEST_BYTES_PER_S >> 10} KiB a second."
                raise RequestError(408, message_text, "request_timeout") from None
            raise
        return b"".join(parts)

    def release(self, size: int, owner: str) -> None:
        self._held[owner] -= size
        self._total -= size

    def _check(self, size: int, more: int, owner: str) -> None:
        if size > MAX_BODY_BYTES:
            raise RequestError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        if self._held[owner] + more > MAX_HELD_BYTES_PER_KEY or self._total + more > MAX_HELD_BYTES:
            raise RequestError(429, "The gateway holds as many bytes of requests as it may.", "queue_full")
