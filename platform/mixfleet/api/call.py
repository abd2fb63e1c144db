"""One request, checked and made ready for an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mixfleet.api.operations import Operation, operations_for
from mixfleet.errors import RequestError, suggest
from mixfleet.scheduling.routes import Endpoint
from mixfleet.scheduling.routing import Router
from mixfleet.telemetry.trace import Trace


@dataclass(slots=True)
class Call:
    operation: Operation
    trace: Trace
    body: dict[str, Any] = field(default_factory=dict)
    tenant: str = ""
    format: str | None = None
    flex: bool = False
    streams: bool = False
    wants_usage: bool = False
    endpoint: Endpoint | None = None
    """The replica that last had it."""

    @classmethod
    def begin(cls, operation: Operation, traceparent: str | None) -> "Call":
        trace = Trace.begin(operation.name, traceparent)
        trace.attributes = {"gen_ai.operation.name": operation.name, "gen_ai.provider.name": "mixfleet"}
        return cls(operation, trace)

    def prepare(self, body: Any, routers: Mapping[str, Router]) -> Router:
        """Takes the body over, and returns the router of the model that it asks for."""
        if not isinstance(body, dict):
            raise invalid("The request must be a JSON object.")
        router = self._find_model(body.get("model"), routers)
        route = router.route
        if self.operation.task != route.task:
            paths = " or ".join(operation.path for operation in operations_for(route.task))
            raise invalid(f"`{route.model}` is a model for the task `{route.task}`. Call it at {paths}.")
        self.body = body
        body["model"] = route.model
        self.flex = body.pop("service_tier", None) == "flex" or self.flex
        if route.task == "generate":
            self._ask_for_usage()
        self.trace.name = f"{self.operation.name} {route.model}"
        self.trace.attributes["gen_ai.request.model"] = route.model
        self.trace.attributes["gen_ai.request.stream"] = self.streams
        return router

    def _find_model(self, asked: Any, routers: Mapping[str, Router]) -> Router:
        if asked is None and len(routers) == 1:
            return next(iter(routers.values()))
        if not isinstance(asked, str):
            raise invalid("The request needs `model`, as text. GET /v1/models lists the names.")
        name, _, format = asked[:256].partition(":")
        if (router := routers.get(name)) is None:
            hint = suggest(name, routers) or " GET /v1/models lists the names."
            raise RequestError(404, f"No model is called `{name}`.{hint}", "model_not_found")
        self.format = format.lower() or None
        if self.format and self.format not in router.route.formats:
            known = ", ".join(router.route.formats)
            raise RequestError(404, f"`{name}` has no format `{format}`. It has: {known}.", "model_not_found")
        return router

    def _ask_for_usage(self) -> None:
        """A stream's token counts and timings come only in its usage chunk."""
        stream, options = self.body.get("stream"), self.body.get("stream_options")
        if not isinstance(stream, bool | None) or not isinstance(options, dict | None):
            raise invalid("`stream` must be true or false, and `stream_options` an object.")
        if stream:
            self.streams = True
            self.wants_usage = bool(options and options.get("include_usage"))
            if not self.wants_usage:
                kept = {key: value for key, value in (options or {}).items() if key != "continuous_usage_stats"}
                self.body["stream_options"] = kept | {"include_usage": True}

    def check_supported(self, endpoint: Endpoint) -> None:
        for name in endpoint.ignores:
            value = self.body.get(name)
            if value and not (name == "n" and value == 1) and value != {"type": "text"}:
                raise invalid(f"The engine that serves this model would ignore `{name}`. Remove it, or use vLLM.")


def invalid(message: str) -> RequestError:
    return RequestError(400, message, "invalid_request")
