"""One request's trace, as plain values that are cheap to record."""

import random
import time
from dataclasses import dataclass, field

from opentelemetry.trace import SpanContext, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Attributes = dict[str, str | int | float | bool]

_PROPAGATOR = TraceContextTextMapPropagator()


Stage = tuple[str, float, float, Attributes]
"""Its name, start and end."""


@dataclass(slots=True)
class Trace:
    """Times are those of `time.monotonic`, and `epoch` turns them into Unix time."""

    name: str
    id: int
    parent: SpanContext | None
    start: float
    epoch: float
    end: float = 0
    attributes: Attributes = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    error: str | None = None
    first_token_s: float | None = None
    token_s: float | None = None
    stints: list[tuple[str, float, float]] = field(default_factory=list)
    """The replicas on real cards that it ran on, and when."""

    @classmethod
    def begin(cls, name: str, traceparent: str | None = None) -> "Trace":
        parent = None
        if traceparent:
            context = get_current_span(_PROPAGATOR.extract({"traceparent": traceparent})).get_span_context()
            parent = context if context.is_valid else None
        now = time.monotonic()
        return cls(name, parent.trace_id if parent else random.getrandbits(128), parent, now, time.time() - now)

    @property
    def hex_id(self) -> str:
        return f"{self.id:032x}"

    def fail(self, kind: str) -> None:
        self.error = self.attributes["error.type"] = kind

    def add(self, name: str, start: float, end: float, attributes: Attributes | None = None) -> None:
        self.stages.append((name, start, max(start, end), attributes or {}))
