"""Export traces over OTLP, as the standard OTEL_* variables ask."""

import os
import random

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from mixfleet.telemetry.otlp_settings import SCOPE, exporter_for, resource
from mixfleet.telemetry.trace import Trace

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status(StatusCode.UNSET)
# The SDK's default holds only a third of a second of a busy gateway's spans.
_QUEUE_SPANS = 32_768


class SpanExporter:
    """Hands finished spans straight to the SDK's batch processor, which costs far less than a tracer."""

    def __init__(self) -> None:
        self._resource = resource()
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._processor = None
        if exporter := exporter_for("TRACES"):
            queue = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _QUEUE_SPANS)
            self._processor = BatchSpanProcessor(exporter, max_queue_size=queue)

    def export(self, trace: Trace) -> None:
        if self._processor is None:
            return
        caller = set_span_in_context(NonRecordingSpan(trace.parent)) if trace.parent else None
        if not self._sampler.should_sample(caller, trace.id, trace.name).decision.is_sampled():
            return
        root = SpanContext(trace.id, random.getrandbits(64), False, _SAMPLED)
        for name, start, end, attributes in (*trace.stages, (None, trace.start, trace.end, trace.attributes)):
            span = ReadableSpan(
                name or trace.name,
                SpanContext(trace.id, random.getrandbits(64), False, _SAMPLED) if name else root,
                root if name else trace.parent,
                self._resource,
                attributes,
                kind=SpanKind.INTERNAL if name else SpanKind.SERVER,
                status=Status(StatusCode.ERROR, trace.error) if trace.error and not name else _UNSET,
                start_time=int((trace.epoch + start) * 1e9),
                end_time=int((trace.epoch + end) * 1e9),
                instrumentation_scope=SCOPE,
            )
            self._processor.on_end(span)

    def close(self) -> None:
        if self._processor:
            self._processor.shutdown()


def export_one(trace: Trace) -> None:
    exporter = SpanExporter()
    exporter.export(trace)
    exporter.close()
