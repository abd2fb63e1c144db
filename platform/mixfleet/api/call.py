"""One request, checked and made ready for an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from mixfleet.api.dialects import DONE, Json
from mixfleet.api.forms import write_form
from mixfleet.api.guards import guard, salted
from mixfleet.api.operations import CHAT, COMPLETIONS, TRANSCRIPTIONS, Operation, operations_for
from mixfleet.config.keys import Key
from mixfleet.errors import RequestError, invalid, suggest
from mixfleet.scheduling.routes import Endpoint
from mixfleet.scheduling.routing import Router
from mixfleet.telemetry.trace import Trace

JSON_TYPE = b"application/json"


@dataclass(slots=True)
class Call:
    operation: Operation
    trace: Trace
    key: Key | None = None
    """None for handles, and on a gateway with no keys."""
    body: Json = field(default_factory=dict)
    format: str | None = None
    flex: bool = False
    streams: bool = False
    hides_usage: bool = False
    has_media: bool = False
    endpoint: Endpoint | None = None
    """The replica that last had it."""
    content_type: bytes = JSON_TYPE
    """The answer's."""
    sent: bytearray = field(default_factory=bytearray)
    """The stream so far, if it `keeps_stream`, or else only its end."""
    keeps_stream: bool = False
    write_through: Callable[[bytes], bool] | None = None
    """Sends events straight to the client, unless it is not ready for them."""

    @classmethod
    def begin(cls, operation: Operation, traceparent: str | None) -> "Call":
        trace = Trace.begin(operation.name, traceparent)
        trace.attributes = {"gen_ai.operation.name": operation.name, "gen_ai.provider.name": "mixfleet"}
        return cls(operation, trace)

    def prepare(self, body: Any, routers: Mapping[str, Router]) -> Router:
        """Takes the body over, and returns the router of the model that it asks for."""
        if not isinstance(body, dict):
            raise invalid("The request must be a JSON object.")
        name = self._find_model(body.get("model"), routers)
        route = routers[name].route
        self.trace.name = f"{self.operation.name} {name}"
        self.trace.attributes["gen_ai.request.model"] = name
        if route.task not in self.operation.tasks:
            paths = " or ".join(operation.path for operation in operations_for(route.task)[:2])
            raise invalid(f"`{name}` is {_KINDS[route.task]} model, and cannot answer this. Call it at {paths}.")
        self.body = body
        body["model"] = name
        self.flex = body.pop("service_tier", None) == "flex" or bool(self.key and self.key.flex)
        self.has_media = guard(body, route, self.key.sha256 if self.key else None)
        self._read_stream_options()
        self.trace.attributes["gen_ai.request.stream"] = self.streams
        return routers[name]

    @property
    def has_many_answers(self) -> bool:
        """Its token count is then a sum, which says nothing of speed."""
        prompt = self.body.get("prompt")
        batch = isinstance(prompt, list) and len(prompt) > 1 and type(prompt[0]) is not int
        return batch or self.body.get("n") not in (None, 1)

    def note_sent(self, events: bytes) -> None:
        if self.keeps_stream:
            self.sent += events
        else:
            self.sent[:] = events[-len(DONE) :]

    def encode(self, body: Json, endpoint: Endpoint) -> tuple[bytes, bytes]:
        """The bytes to send, and their content type."""
        for name in endpoint.ignores:
            value = body.get(name)
            if value and not (name == "n" and value == 1) and value != {"type": "text"}:
                raise invalid(f"The engine that serves this model would ignore `{name}`. Remove it, or use vLLM.")
        if self.operation is TRANSCRIPTIONS:
            return write_form(body)
        if self.key and self.operation.runs_model:
            # How soon a first token comes would tell one key what another has asked.
            if endpoint.engine == "llama.cpp":
                body = body | {"cache_prompt": False}
            elif endpoint.engine != "transformers":
                body = body | {"cache_salt": salted(self.key.sha256, body.get("cache_salt"))}
        try:
            return orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS), JSON_TYPE
        except TypeError as error:
            raise invalid(f"The request cannot be sent as JSON: {error}.") from None

    def _find_model(self, asked: Any, routers: Mapping[str, Router]) -> str:
        if asked is None and len(routers) == 1:
            asked = next(iter(routers))
        if not isinstance(asked, str):
            raise invalid("The request needs `model`, as text. GET /v1/models lists the names.")
        name, _, format = asked[:256].partition(":")
        if self.key and not self.key.may_use(name):
            raise RequestError(403, f"This key may use only: {', '.join(self.key.models)}.", "model_not_allowed")
        if (router := routers.get(name)) is None:
            hint = suggest(name, (n for n in routers if not self.key or self.key.may_use(n)))
            raise RequestError(
                404, f"No model is called `{name}`.{hint or ' GET /v1/models lists them.'}", "model_not_found"
            )
        self.format = format.lower() or None
        if self.format and self.format not in router.route.formats:
            known = ", ".join(router.route.formats)
            raise RequestError(404, f"`{name}` has no format `{format}`. It has: {known}.", "model_not_found")
        return name

    def _read_stream_options(self) -> None:
        stream, options = self.body.get("stream"), self.body.get("stream_options")
        if self.operation is TRANSCRIPTIONS:
            self.streams = str(stream).lower() in ("true", "1")
        elif self.operation.generates:
            if not isinstance(stream, bool | None) or not isinstance(options, dict | None):
                raise invalid("`stream` must be true or false, and `stream_options` an object.")
            self.streams = bool(stream)
        if self.streams and self.operation in (CHAT, COMPLETIONS) and not (options and options.get("include_usage")):
            # A stream's token counts and timings come only in its usage chunk.
            kept = {key: value for key, value in (options or {}).items() if key != "continuous_usage_stats"}
            self.body["stream_options"], self.hides_usage = kept | {"include_usage": True}, True


_KINDS = {"generate": "a text", "embed": "an embedding", "rerank": "a reranking", "transcribe": "a speech"}
