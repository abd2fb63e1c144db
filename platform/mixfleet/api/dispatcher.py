"""Carry one request to a replica and its answer back, through faults. HTTP and handles both come through here."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from mixfleet.api.admission import Admission
from mixfleet.api.attempt import Attempt
from mixfleet.api.call import Call
from mixfleet.api.continuation import Continuation, can_continue
from mixfleet.api.dialects import DONE
from mixfleet.api.stages import add_totals
from mixfleet.api.upstream import ConnectionLost, Connections
from mixfleet.errors import RequestError
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.routes import Route
from mixfleet.scheduling.routing import Router
from mixfleet.telemetry.finished import Result, finish
from mixfleet.telemetry.otlp_spans import SpanExporter
from mixfleet.telemetry.outbox import Outbox

# The request itself may be what kills engines. One that was getting tokens is given another chance.
_MOST_DEATHS = 3
_MOST_DEATHS_WITHOUT_A_TOKEN = 2
_MOST_TRIES = 20


class Dispatcher:
    def __init__(self) -> None:
        self.admission = Admission()
        self._connections = Connections()
        self._exporter = SpanExporter()
        self.outbox = Outbox()
        self.running: set[tuple[str, float]] = set()
        self.stirred = asyncio.Event()
        """Set when a request arrives."""

    def update(self, routes: Mapping[str, Route]) -> None:
        self._connections.keep_only([endpoint.id for route in routes.values() for endpoint in route.endpoints])
        self.admission.update(routes)

    def close(self) -> None:
        self._exporter.close()

    async def run(self, call: Call, body: Any) -> AsyncGenerator[bytes]:
        """Yields the whole answer once, or a stream's events as they come. Closing it stops the engine."""
        trace, attempt, failures, limits = call.trace, None, None, Limits()
        result: Result = "failed"
        self.stirred.set()
        try:
            router = call.prepare(body, self.admission.by_name)
            attempt, failures = Attempt(call, router, trace.start), _Failures(call, router)
            call.keeps_stream = call.streams and can_continue(call)
            limits = limits if call.flex else router.limits
            while True:
                try:
                    async with aclosing(attempt.run(self.admission, self._connections, self.running)) as pieces:
                        async for piece in pieces:
                            call.note_sent(piece)
                            yield piece
                    break
                except ConnectionLost as lost:
                    if attempt.answer.complete and call.sent.endswith(DONE):
                        break
                    attempt = failures.next_after(attempt, lost)
            result = "failed" if attempt.answer.error else "good"
            if attempt.last:
                yield attempt.last
        except RequestError as error:
            trace.fail(error.code or str(error.status))
            result = "failed" if error.status >= 500 or error.status == 429 else "refused"
            raise
        except (asyncio.CancelledError, GeneratorExit):
            # Clients hang up as soon as they have read the last event.
            if attempt and (attempt.answer.complete or attempt.answer.error):
                result = "failed" if attempt.answer.error else "good"
            else:
                trace.fail(result := "cancelled")
            raise
        finally:
            trace.end = attempt.ended if attempt else time.monotonic()
            if attempt and failures:
                add_totals(trace, attempt.answer, failures.continuation, call.has_many_answers)
            if result == "good" and not limits.met_by(trace.first_token_s or 0, trace.token_s or 0):
                result = "late"
            self._record(call, result)

    def note_refusal(self, call: Call, error: RequestError) -> None:
        """For a request that was turned away before it could be run."""
        call.trace.fail(error.code or str(error.status))
        call.trace.end = time.monotonic()
        self._record(call, "refused")

    def _record(self, call: Call, result: Result) -> None:
        if call.key:
            call.trace.attributes["mixfleet.key"] = call.key.name
        self._exporter.export(call.trace)
        self.outbox.add(finish(call.trace, result))


class _Failures:
    """Decides what becomes of a request whose replica failed."""

    def __init__(self, call: Call, router: Router) -> None:
        self.continuation: Continuation | None = None
        self._call = call
        self._router = router
        self._tries = self._deaths = self._silent_deaths = 0

    def next_after(self, attempt: Attempt, lost: ConnectionLost) -> Attempt:
        call = self._call
        assert call.endpoint
        self._tries += 1
        self._deaths += bool(attempt.sent)
        self._silent_deaths += bool(attempt.sent and not attempt.answer.first_token)
        failed = f"Replica {call.endpoint.id} failed: {lost}."
        if (
            self._deaths >= _MOST_DEATHS
            or self._silent_deaths >= _MOST_DEATHS_WITHOUT_A_TOKEN
            or self._tries >= _MOST_TRIES
        ):
            raise RequestError(502, f"{failed} It was not the first to fail on this request.", "replica_lost")
        if call.sent:
            self.continuation = Continuation(call, bytes(call.sent))
            if not (call.keeps_stream and self.continuation.plain and call.endpoint.engine in ("vllm", "simulated")):
                raise RequestError(502, f"{failed} This kind of stream cannot be continued.", "replica_lost")
        kind = "continuation" if call.sent else "retry"
        call.trace.attributes[f"mixfleet.{kind}.count"] = (
            int(call.trace.attributes.get(f"mixfleet.{kind}.count", 0)) + 1
        )
        call.trace.add(
            kind, attempt.ended, attempt.ended, {"mixfleet.replica": call.endpoint.id, "mixfleet.cause": str(lost)}
        )
        return Attempt(call, self._router, attempt.ended, self.continuation)
