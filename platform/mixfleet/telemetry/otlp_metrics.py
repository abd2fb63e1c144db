"""Metrics as OTLP carries them."""

import time
from collections.abc import Sequence

from opentelemetry.sdk.metrics import export

from mixfleet.telemetry.metrics import BOUNDS_S, Labels, Metric
from mixfleet.telemetry.otlp_settings import SCOPE, resource

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE


def to_otlp(metrics: Sequence[Metric], since_ns: int) -> export.MetricsData:
    converted = [
        export.Metric(metric.name, metric.description, metric.unit, _data(metric, since_ns, time.time_ns()))
        for metric in metrics
        if metric.values
    ]
    return export.MetricsData([export.ResourceMetrics(resource(), [export.ScopeMetrics(SCOPE, converted, "")], "")])


def _data(metric: Metric, since_ns: int, now_ns: int) -> export.Sum | export.Gauge | export.Histogram:
    def named(labels: Labels) -> dict[str, str]:
        names = ("gen_ai.request.model" if name == "model" else f"mixfleet.{name}" for name in metric.labels)
        return dict(zip(names, labels, strict=True)) | {"gen_ai.provider.name": "mixfleet"}

    if metric.kind == "histogram":
        buckets = [
            # The least and the greatest value are not kept.
            export.HistogramDataPoint(named(labels), since_ns, now_ns, sum(counts), total, counts, BOUNDS_S, None, None)
            for labels, (*counts, total) in metric.values.items()
        ]
        return export.Histogram(buckets, _CUMULATIVE)
    points = [export.NumberDataPoint(named(labels), since_ns, now_ns, float(v)) for labels, v in metric.values.items()]
    return export.Sum(points, _CUMULATIVE, True) if metric.kind == "counter" else export.Gauge(points)
