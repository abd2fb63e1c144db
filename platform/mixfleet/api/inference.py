"""The inference routes, as plain ASGI. A framework's request objects would cost more than all the rest."""

import asyncio
import logging
from contextlib import aclosing

import orjson
from starlette.types import Receive, Scope, Send

from mixfleet.api.access import Access
from mixfleet.api.bodies import Bodies, HungUp
from mixfleet.api.call import JSON_TYPE, Call
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.forms import read_form
from mixfleet.api.listener import WRITE_THROUGH
from mixfleet.api.operations import TRANSCRIPTIONS, Operation
from mixfleet.errors import RequestError, invalid

Header = tuple[bytes, bytes]

_EVENTS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))


class Inference:
    def __init__(self, dispatcher: Dispatcher, access: Access) -> None:
        self._dispatcher = dispatcher
        self._access = access
        self._bodies = Bodies()

    async def __call__(self, operation: Operation, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        call = Call.begin(operation, headers.get(b"traceparent", b"").decode("latin-1"))
        call.write_through = scope.get("extensions", {}).get(WRITE_THROUGH)
        size, owner = 0, ""
        try:
            call.key = key = self._access.identify(headers)
            self._access.spend(key)
            owner = key.name if key else ""
            raw = await self._bodies.read(receive, int(headers.get(b"content-length", 0)), owner)
            size = len(raw)
            body = read_form(raw, headers.get(b"content-type", b"")) if operation is TRANSCRIPTIONS else _json(raw)
            del raw
            answering = asyncio.create_task(self._answer(call, body, send))
            try:
                # With the body read, this returns only when the client hangs up or the response is complete.
                await receive()
            finally:
                answering.cancel()
        except RequestError as error:
            # Strangers get no say in which traces are kept.
            if error.status not in (401, 403):
                self._dispatcher.note_refusal(call, error)
            await _refuse(send, call, error)
        except HungUp:
            pass
        finally:
            self._bodies.release(size, owner)

    async def _answer(self, call: Call, body: object, send: Send) -> None:
        started, whole = False, b""
        try:
            async with aclosing(self._dispatcher.run(call, body)) as pieces:
                async for piece in pieces:
                    if not call.streams:
                        whole = piece
                        continue
                    if not started:
                        started = True
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": [*_EVENTS, *_served_by(call)]}
                        )
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
        except RequestError as refusal:
            error = refusal
        except Exception:
            logging.getLogger("ray.serve").exception("A request failed in the gateway.")
            error = RequestError(500, "The gateway failed. Its log has the cause.", "internal_error")
        else:
            await (
                send({"type": "http.response.body"})
                if started
                else _reply(send, 200, whole, call.content_type, _served_by(call))
            )
            return
        if started:
            await send({"type": "http.response.body", "body": call.operation.dialect.error_event(error)})
        else:
            await _refuse(send, call, error)


def _json(raw: bytes) -> object:
    try:
        return orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None


def _served_by(call: Call) -> list[Header]:
    headers = [(b"x-mixfleet-trace-id", b"%032x" % call.trace.id)]
    if endpoint := call.endpoint:
        headers += [
            (b"x-mixfleet-pool", endpoint.pool.encode()),
            (b"x-mixfleet-format", endpoint.format.encode()),
            (b"x-mixfleet-replica", endpoint.id.encode()),
        ]
        if endpoint.engine == "simulated":
            headers.append((b"x-mixfleet-simulated", b"true"))
    return headers


async def _refuse(send: Send, call: Call, error: RequestError) -> None:
    retry = [(b"retry-after", b"%d" % error.retry_after_s)] if error.retry_after_s else []
    await _reply(
        send, error.status, orjson.dumps(call.operation.dialect.error(error)), JSON_TYPE, _served_by(call) + retry
    )


async def _reply(send: Send, status: int, body: bytes, content_type: bytes, headers: list[Header]) -> None:
    headers += ((b"content-type", content_type), (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
