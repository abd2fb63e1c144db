"""Whether and how to export, as the standard OTEL_* variables say."""

import os
from importlib import import_module
from typing import Any, Literal

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

SCOPE = InstrumentationScope("mixfleet")
_CLASSES = {"TRACES": ("trace_exporter", "OTLPSpanExporter"), "METRICS": ("metric_exporter", "OTLPMetricExporter")}


def exporter_for(signal: Literal["TRACES", "METRICS"]) -> Any:
    """None unless an endpoint or an exporter has been asked for."""

    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    wanted = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if "otlp" not in wanted or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    transport, (module, name) = "grpc" if setting("PROTOCOL") == "grpc" else "http", _CLASSES[signal]
    return getattr(import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}"), name)()


class _OneResource(Resource):
    """The encoder groups spans by resource, and the SDK's hash writes out all the attributes each time."""

    __hash__ = object.__hash__


def resource() -> Resource:
    found = Resource.create()
    unnamed = str(found.attributes[SERVICE_NAME]).startswith("unknown_service")
    return _OneResource({**found.attributes, **({SERVICE_NAME: "mixfleet"} if unnamed else {})})
