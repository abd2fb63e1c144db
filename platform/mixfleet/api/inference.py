"""The inference routes, as plain ASGI. A framework's request and response objects would cost more than all the rest."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing

import orjson
from starlette.types import Receive, Scope, Send

from mixfleet.api.answers import error_document
from mixfleet.api.call import Call, invalid
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.operations import Operation
from mixfleet.errors import RequestError

Header = tuple[bytes, bytes]

MAX_BODY_BYTES = 32 << 20
_JSON = (b"content-type", b"application/json")
_EVENTS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))


class _HungUp(Exception):
    pass


async def infer(dispatcher: Dispatcher, operation: Operation, scope: Scope, receive: Receive, send: Send) -> None:
    headers = dict(scope["headers"])
    call = Call.begin(operation, headers.get(b"traceparent", b"").decode("latin-1"))
    try:
        raw = await _read(receive, int(headers.get(b"content-length", 0)))
        try:
            body = orjson.loads(raw)
        except orjson.JSONDecodeError as error:
            raise invalid(f"The body is not valid JSON: {error}.") from None
    except _HungUp:
        return
    except RequestError as error:
        await refuse(send, error, _served_by(call))
        return
    answering = asyncio.create_task(_answer(dispatcher, call, body, send))
    try:
        # With the body read, this returns only when the client hangs up or the response is complete.
        await receive()
    finally:
        answering.cancel()


async def _read(receive: Receive, declared: int) -> bytes:
    parts, size, more = [], 0, True
    while more:
        if max(size, declared) > MAX_BODY_BYTES:
            break
        message = await receive()
        if message["type"] != "http.request":
            raise _HungUp
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
    if max(size, declared) > MAX_BODY_BYTES:
        raise RequestError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    return b"".join(parts)


async def _answer(dispatcher: Dispatcher, call: Call, body: object, send: Send) -> None:
    started, whole = False, b""
    try:
        async with aclosing(dispatcher.run(call, body)) as pieces:
            async for piece in pieces:
                if not call.streams:
                    whole = piece
                    continue
                if not started:
                    started = True
                    await send(
                        {
                            "type": "http.response.start",
                            "status": 200,
                            "headers": [*_EVENTS, *_served_by(call)],
                        }
                    )
                await send({"type": "http.response.body", "body": piece, "more_body": True})
    except Exception as caught:
        error = caught if isinstance(caught, RequestError) else RequestError(500, "The gateway failed.", "internal")
        if started:
            await send({"type": "http.response.body", "body": b"data: " + error_document(error) + b"\n\n"})
        else:
            await refuse(send, error, _served_by(call))
        if error is not caught:
            raise
    else:
        if started:
            await send({"type": "http.response.body"})
        else:
            await _reply(send, 200, whole, _served_by(call))


def _served_by(call: Call) -> list[Header]:
    headers = [(b"x-mixfleet-trace-id", b"%032x" % call.trace.id)]
    if endpoint := call.endpoint:
        headers += [
            (b"x-mixfleet-pool", endpoint.pool.encode()),
            (b"x-mixfleet-format", endpoint.format.encode()),
            (b"x-mixfleet-replica", endpoint.id.encode()),
        ]
        if endpoint.simulated:
            headers.append((b"x-mixfleet-simulated", b"true"))
    return headers


async def refuse(send: Send, error: RequestError, headers: Iterable[Header] = ()) -> None:
    retry = [(b"retry-after", b"%d" % error.retry_after_s)] if error.retry_after_s else []
    await _reply(send, error.status, error_document(error), [*headers, *retry])


async def _reply(send: Send, status: int, body: bytes, headers: list[Header]) -> None:
    headers += (_JSON, (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
