"""The gateway's HTTP server: uvicorn, with limits on clients that uvicorn would wait for without end."""

import asyncio

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mixfleet.api.handover import inherit, offer
from mixfleet.config.gateway import GatewayArgs

WRITE_THROUGH = "mixfleet.write_through"
HEAD_S = 15
MAX_HEAD_BYTES = 64 << 10
STALLED_READER_S = 120
_KEEP_ALIVE_S = 75
_LAST_CALL_S = 3


class _Protocol(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0
    """None while the request's body or its answer is under way."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(HEAD_S)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.transport.abort()
            elif self._deadline is None:
                self._close_in(HEAD_S)
        elif self._deadline is None and self.cycle.response_complete:
            # The request was refused, and its body is still coming.
            self._close_in(HEAD_S)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._close_in(None)
        super().on_headers_complete()
        self.scope["extensions"] = {WRITE_THROUGH: self._write_chunk}  # type: ignore[dict-item]

    def _write_chunk(self, data: bytes) -> bool:
        """As an ASGI body message would, but at once."""
        if self.flow.write_paused or self.transport.is_closing() or not self.cycle.chunked_encoding:
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def pause_writing(self) -> None:
        super().pause_writing()
        self._close_in(STALLED_READER_S)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._close_in(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_in(None)
        super().connection_lost(exc)

    def _close_in(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)


class Listener:
    def __init__(self, app: ASGIApp, args: GatewayArgs) -> None:
        listening = inherit(args) or args.listen(shared=True)
        self.server = _server(app, args)
        self.serving = asyncio.create_task(self.server.serve([listening]))
        self._offering = asyncio.create_task(offer(args, listening))

    async def close(self) -> None:
        """New connections are left to the next gateway, and open ones are told to close with their next answer."""
        while not (self.server.started or self.serving.done()):
            await asyncio.sleep(0.05)
        self._offering.cancel()
        for accepting in getattr(self.server, "servers", ()):
            accepting.close()
        self.server.config.timeout_lame_duck, self.server.should_exit = _LAST_CALL_S, True
        await asyncio.shield(self.serving)


def _server(app: ASGIApp, args: GatewayArgs) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_certfile=args.tls.cert if args.tls else None,
        ssl_keyfile=args.tls.key if args.tls else None,
    )
    return uvicorn.Server(config)
