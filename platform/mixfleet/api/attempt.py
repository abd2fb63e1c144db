"""One try at a request, on one replica."""

import time
from collections.abc import AsyncGenerator

from mixfleet.api.admission import Admission, Ticket
from mixfleet.api.answers import Answer, engine_error
from mixfleet.api.call import Call
from mixfleet.api.continuation import Continuation
from mixfleet.api.dialects import Json, parse
from mixfleet.api.operations import COMPLETIONS, TOKENIZE, Operation
from mixfleet.api.prompts import job_for
from mixfleet.api.stages import add_engine_stages, add_gateway_stages, outcome_of
from mixfleet.api.upstream import Connection, ConnectionLost, Connections
from mixfleet.errors import RequestError
from mixfleet.scheduling.routes import Endpoint
from mixfleet.scheduling.routing import Router

# The planner takes about this long to learn that a replica is gone.
_AVOID_S = 2


class Attempt:
    def __init__(self, call: Call, router: Router, began: float, continuation: Continuation | None = None) -> None:
        self.call = call
        self.answer = Answer(call.operation.dialect, call.hides_usage)
        self.sent: float | None = None
        self.ended = began
        self.last = b""
        """The whole answer, or a stream's last events. It is kept back until the replica is released."""
        self._began = began
        self._continuation = continuation
        self._ticket = Ticket(router, job_for(call))
        self._connection: Connection | None = None
        if continuation and call.endpoint:
            self._ticket.job.entry = call.endpoint.entry

    async def run(
        self, admission: Admission, connections: Connections, running: set[tuple[str, float]]
    ) -> AsyncGenerator[bytes]:
        """`running` holds the replica and start of each attempt that is drawing measured energy."""
        self._running = running
        call, ticket, answer, continuation = self.call, self._ticket, self.answer, self._continuation
        job = ticket.job
        try:
            await admission.admit(ticket)
            assert job.lane
            endpoint = call.endpoint = job.lane.endpoint
            operation, body = call.operation, call.body
            if continuation:
                rest = await continuation.request(
                    lambda body: self._tokenize(connections, endpoint, body), ticket.router.route.context
                )
                if rest is None:
                    self.last, answer.complete = continuation.ending(), True
                    return
                operation, body = COMPLETIONS, rest
            connection, data = await self._post(connections, endpoint, operation, body)
            if not call.streams:
                self.last = answer.whole(await connection.read_rest(data), operation.generates)
                call.content_type = connection.content_type or call.content_type
                return
            # Nothing is passed on before the first token, so that until then any request can be retried.
            events = b""
            while data and not answer.first_token:
                events += answer.events(data)
                data = await connection.read() if not answer.first_token else b""
            if answer.first_token:
                job.lane.first_token(job, answer.first_token)
                connection.tap = self._pass_through if call.write_through and not continuation else None
                while True:
                    if events:
                        yield continuation.restate(events) if continuation else events
                    events = b""
                    if not (data := await connection.read()):
                        break
                    events = answer.events(data)
            events += answer.last_events()
            self.last = continuation.restate(events) if continuation else events
        except ConnectionLost:
            assert job.lane
            job.lane.down_until = time.monotonic() + _AVOID_S
            raise
        finally:
            now = self.ended = time.monotonic()
            if self._connection:
                connections.release(self._connection)
            add_gateway_stages(call.trace, ticket, self._began, self.sent or now)
            if self.sent:
                add_engine_stages(call.trace, answer, self.sent, now, call.operation.generates)
                if endpoint.metered:
                    running.discard((endpoint.id, self.sent))
                    call.trace.stints.append((endpoint.id, self.sent, now))
            teaches = answer.complete and not answer.error and not continuation and call.operation.runs_model
            teaches = teaches and not call.has_many_answers
            admission.release(ticket, now, outcome_of(answer, now, call.operation.generates) if teaches else None)

    def _pass_through(self, data: bytes) -> bool:
        """Most tokens go from one socket to the other in this one call, and wake no task."""
        call = self.call
        if not (self.answer.is_ordinary(data) and call.write_through and call.write_through(data)):
            return False
        self.answer.chunks += 1
        call.note_sent(data)
        return True

    async def _post(
        self, connections: Connections, endpoint: Endpoint, operation: Operation, body: Json
    ) -> tuple[Connection, bytes]:
        """The connection, and the first part of a successful answer."""
        payload, content_type = self.call.encode(body, endpoint)
        if self._connection:
            connections.release(self._connection)
            self._connection = None
        connection = self._connection = await connections.open(endpoint)
        connection.post(operation.path.encode(), payload, content_type)
        self.sent = self.sent or time.monotonic()
        if endpoint.metered:
            self._running.add((endpoint.id, self.sent))
        data = await connection.read()
        if connection.status != 200:
            raise engine_error(connection.status, await connection.read_rest(data))
        return connection, data

    async def _tokenize(self, connections: Connections, endpoint: Endpoint, body: Json) -> list[int]:
        connection, data = await self._post(connections, endpoint, TOKENIZE, body)
        tokens = (parse(await connection.read_rest(data)) or {}).get("tokens")
        if not isinstance(tokens, list):
            raise RequestError(502, "The replica failed, and the stream could not be continued.", "replica_lost")
        return tokens
