"""Metrics in Prometheus's text format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from mixfleet.telemetry.metrics import BOUNDS_S, Metric

_SUFFIXES = {"s": "_seconds", "J": "_joules", "W": "_watts", "By": "_bytes", "Cel": "_celsius", "1": "_ratio", "": ""}
_BOUNDS = [*map(str, map(float, BOUNDS_S)), "+Inf"]


@dataclass
class _Snapshot(Collector):
    metrics: Sequence[Metric]

    def collect(self) -> Iterator[Family]:
        for metric in self.metrics:
            name = metric.name.replace(".", "_") + _SUFFIXES[metric.unit]
            if metric.kind == "histogram":
                histogram = HistogramMetricFamily(name, metric.description, labels=metric.labels)
                for labels, (*counts, total) in metric.values.items():
                    histogram.add_metric(labels, list(zip(_BOUNDS, accumulate(counts), strict=True)), total)
                yield histogram
            else:
                kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                family = kind(name, metric.description, labels=metric.labels)
                for labels, value in metric.values.items():
                    family.add_metric(labels, value)
                yield family


def render(metrics: Sequence[Metric]) -> bytes:
    return generate_latest(_Snapshot(metrics))
