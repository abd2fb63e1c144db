"""Carry one request to a replica and its answer back. HTTP and handles both come through here."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import orjson

from mixfleet.api.admission import Admission, Ticket
from mixfleet.api.answers import Answer, engine_error
from mixfleet.api.call import Call, invalid
from mixfleet.api.prompts import describe
from mixfleet.api.stages import add_engine_stages, add_gateway_stages, outcome_of
from mixfleet.api.upstream import ConnectionLost, Connections
from mixfleet.errors import RequestError
from mixfleet.scheduling.job import Job
from mixfleet.scheduling.routes import Route
from mixfleet.telemetry.otlp import Exporter

# The planner takes about this long to learn that a replica is gone.
_AVOID_S = 2
_MOST_UNREACHABLE = 8


class Dispatcher:
    def __init__(self) -> None:
        self.admission = Admission()
        self._connections = Connections()
        self._exporter = Exporter()

    def update(self, routes: Mapping[str, Route]) -> None:
        self._connections.keep_only([endpoint.id for route in routes.values() for endpoint in route.endpoints])
        self.admission.update(routes)

    def close(self) -> None:
        self._exporter.close()

    async def run(self, call: Call, body: Any) -> AsyncGenerator[bytes]:
        """Yields the whole answer once, or a stream's events as they come. Closing it stops the engine."""
        trace, answered = call.trace, False
        try:
            router = call.prepare(body, self.admission.routers)
            generates = router.route.task == "generate"
            try:
                payload = orjson.dumps(call.body)
            except TypeError as error:
                raise invalid(f"The request cannot be sent as JSON: {error}.") from None
            began = trace.start
            for tries_left in reversed(range(_MOST_UNREACHABLE)):
                ticket = Ticket(
                    router, job := Job(trace.start, 0, format=call.format, flex=call.flex, tenant=call.tenant)
                )
                describe(job, call.body, generates)
                answer, connection, sent = Answer(call.wants_usage), None, None
                try:
                    await self.admission.admit(ticket)
                    assert job.lane
                    endpoint = call.endpoint = job.lane.endpoint
                    call.check_supported(endpoint)
                    connection = await self._connections.open(endpoint)
                    connection.post(call.operation.path.encode(), payload, b"application/json")
                    sent = time.monotonic()
                    data = await connection.read()
                    if connection.status == 200 and call.streams:
                        heard = False
                        while data:
                            if events := answer.events(data):
                                if not heard and answer.first_token:
                                    heard = True
                                    job.lane.first_token(job, answer.first_token)
                                yield events
                            data = await connection.read()
                        data = answer.last_events()
                    else:
                        parts = [data]
                        while not connection.reusable and (data := await connection.read()):
                            parts.append(data)
                        if connection.status != 200:
                            raise engine_error(connection.status, b"".join(parts))
                        data = answer.whole(b"".join(parts), generates)
                    answered = answer.error is None
                    break
                except ConnectionLost as lost:
                    assert job.lane
                    job.lane.down_until = time.monotonic() + _AVOID_S
                    if sent or not tries_left:
                        raise RequestError(
                            502, f"Replica {job.lane.endpoint.id} failed: {lost}.", "replica_lost"
                        ) from None
                finally:
                    now = time.monotonic()
                    if connection:
                        self._connections.release(endpoint, connection)
                    add_gateway_stages(trace, ticket, began, sent or now)
                    if sent:
                        add_engine_stages(trace, answer, sent, now, generates)
                    self.admission.release(ticket, now, outcome_of(answer, now, generates) if answered else None)
                    began = now
            trace.end = began
            if answer.error:
                trace.fail("engine_error")
            if data:
                yield data
        except RequestError as error:
            trace.fail(error.code or str(error.status))
            raise
        except (asyncio.CancelledError, GeneratorExit):
            if not answered:
                trace.fail("cancelled")
            raise
        finally:
            trace.end = trace.end or time.monotonic()
            self._exporter.export(trace)
