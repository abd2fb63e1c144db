"""The methods that Python callers reach through a Serve handle."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import orjson

from mixfleet.api.answers import Json, error_message
from mixfleet.api.call import Call, invalid
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.operations import CHAT, COMPLETIONS, EMBEDDINGS, Operation
from mixfleet.errors import RequestError


class HandleMethods:
    dispatcher: Dispatcher

    async def chat(self, request: Json, traceparent: str | None = None) -> Json:
        return await self._whole(CHAT, request, traceparent)

    async def chat_stream(self, request: Json, traceparent: str | None = None) -> AsyncIterator[Json]:
        async with aclosing(self._chunks(CHAT, request, traceparent)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def completions(self, request: Json, traceparent: str | None = None) -> Json:
        return await self._whole(COMPLETIONS, request, traceparent)

    async def completions_stream(self, request: Json, traceparent: str | None = None) -> AsyncIterator[Json]:
        async with aclosing(self._chunks(COMPLETIONS, request, traceparent)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def embeddings(self, request: Json, traceparent: str | None = None) -> Json:
        return await self._whole(EMBEDDINGS, request, traceparent)

    async def _own(self, request: Any) -> Json:
        if not isinstance(request, dict):
            raise invalid("The request must be a dict.")
        await self.dispatcher.admission.informed.wait()
        return dict(request)

    async def _whole(self, operation: Operation, request: Json, traceparent: str | None) -> Json:
        call = Call.begin(operation, traceparent)
        body = await self._own(request)
        if body.pop("stream", False):
            raise invalid("To stream, call the method that ends in `_stream`, with `.options(stream=True)`.")
        (piece,) = [piece async for piece in self.dispatcher.run(call, body)]
        answer: Json = orjson.loads(piece)
        return answer | _served_by(call)

    async def _chunks(self, operation: Operation, request: Json, traceparent: str | None) -> AsyncGenerator[Json]:
        call = Call.begin(operation, traceparent)
        first = True
        async with aclosing(self.dispatcher.run(call, await self._own(request) | {"stream": True})) as pieces:
            async for piece in pieces:
                for line in piece.split(b"\n"):
                    if line.startswith(b"data:") and line[5:].lstrip().startswith(b"{"):
                        chunk = orjson.loads(line[5:])
                        if chunk.get("error"):
                            call.trace.fail("engine_error")
                            raise RequestError(502, error_message(chunk), "engine_error")
                        yield chunk | _served_by(call) if first else chunk
                        first = False


def _served_by(call: Call) -> Json:
    assert call.endpoint
    endpoint = call.endpoint
    served = {"pool": endpoint.pool, "format": endpoint.format, "replica": endpoint.id}
    return {"mixfleet": served | {"trace_id": call.trace.hex_id}}
