"""The methods that Python callers reach through a Serve handle."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from mixfleet.api import operations
from mixfleet.api.answers import error_message
from mixfleet.api.call import Call
from mixfleet.api.dialects import Json, documents_in, parse
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.errors import RequestError, invalid


def _whole(operation: operations.Operation) -> Callable[..., Awaitable[Json]]:
    async def method(self: "HandleMethods", request: Json, traceparent: str | None = None) -> Json:
        call, body = Call.begin(operation, traceparent), await self.body_of(request)
        if body.pop("stream", False):
            raise invalid("To stream, call the method that ends in `_stream`, with `.options(stream=True)`.")
        answer = b"".join([piece async for piece in self.dispatcher.run(call, body)])
        return (parse(answer) or {"text": answer.decode(errors="replace")}) | _served_by(call)

    return method


def _streamed(operation: operations.Operation) -> Callable[..., AsyncGenerator[Json]]:
    async def method(self: "HandleMethods", request: Json, traceparent: str | None = None) -> AsyncGenerator[Json]:
        call, first = Call.begin(operation, traceparent), True
        async with aclosing(self.dispatcher.run(call, await self.body_of(request) | {"stream": True})) as pieces:
            async for piece in pieces:
                for chunk in documents_in(piece):
                    if chunk.get("error"):
                        raise RequestError(502, error_message(chunk), "engine_error")
                    yield chunk | _served_by(call) if first else chunk
                    first = False

    return method


class HandleMethods:
    dispatcher: Dispatcher

    chat, chat_stream = _whole(operations.CHAT), _streamed(operations.CHAT)
    completions, completions_stream = _whole(operations.COMPLETIONS), _streamed(operations.COMPLETIONS)
    responses, responses_stream = _whole(operations.RESPONSE), _streamed(operations.RESPONSE)
    messages, messages_stream = _whole(operations.MESSAGES), _streamed(operations.MESSAGES)
    transcriptions = _whole(operations.TRANSCRIPTIONS)
    transcriptions_stream = _streamed(operations.TRANSCRIPTIONS)
    count_tokens = _whole(operations.COUNT_TOKENS)
    embeddings = _whole(operations.EMBEDDINGS)
    rerank = _whole(operations.RERANK)
    score = _whole(operations.SCORE)
    tokenize = _whole(operations.TOKENIZE)
    detokenize = _whole(operations.DETOKENIZE)

    async def body_of(self, request: Any) -> Json:
        if not isinstance(request, dict):
            raise invalid("The request must be a dict.")
        await self.dispatcher.admission.informed.wait()
        return dict(request)


def keep_refusals_out_of_logs() -> None:
    """Serve logs whatever a handle call raises, and an engine's message may quote the prompt."""
    logging.getLogger("ray.serve").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], RequestError))
    )


def _served_by(call: Call) -> Json:
    assert call.endpoint
    endpoint = call.endpoint
    served = {"pool": endpoint.pool, "format": endpoint.format, "replica": endpoint.id}
    return {"mixfleet": served | {"trace_id": call.trace.hex_id}}
