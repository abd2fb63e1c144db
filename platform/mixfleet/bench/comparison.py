"""Compare two results, with bootstrap confidence intervals."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from mixfleet.bench.result import Answered, Run
from mixfleet.telemetry.statistics import percentile

_RESAMPLES = 400
_MOST_VALUES = 2000
# Two runs of one setup differ by about this much, in a way that neither run's own spread shows.
_LEAST_SLOWDOWN = 0.1
_LEAST_MS = 2
_FEWEST_FOR_A_TAIL = 40


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference:
    measure: str
    before: Estimate
    after: Estimate
    change: Estimate
    """After less before, with its 95% interval."""
    fell: bool


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def _p95(values: Sequence[float]) -> float:
    return percentile(values, 95) or 0


_MEASURES: dict[str, tuple[Callable[[Answered], float | None], Callable[[Sequence[float]], float]]] = {
    "first token p50, ms": (
        lambda a: _ms(a.sample.first_token_s or (None if a.sample.error else a.sample.seconds)),
        median,
    ),
    "first token p95, ms": (lambda a: _ms(a.sample.first_token_s), _p95),
    "token p50, ms": (lambda a: _ms(a.sample.token_s), median),
    "token p95, ms": (lambda a: _ms(a.sample.token_s), _p95),
    "energy per request, J": (lambda a: a.joules, fmean),
    "within limits, %": (lambda a: 100 * a.in_limits, fmean),
    "valid, %": (lambda a: 100 * (a.fault is None), fmean),
}


def compare_runs(before: Run, after: Run) -> list[Difference]:
    source, differences = random.Random(0), []
    for measure, (read, statistic) in _MEASURES.items():
        old, new = ([v for answer in run.answers if (v := read(answer)) is not None] for run in (before, after))
        if min(len(old), len(new)) < (_FEWEST_FOR_A_TAIL if statistic is _p95 else 1):
            continue
        olds, news = (
            [statistic(source.choices(v, k=min(len(v), _MOST_VALUES))) for _ in range(_RESAMPLES)] for v in (old, new)
        )
        was, now = _estimate(statistic(old), olds), _estimate(statistic(new), news)
        change = _estimate(now.value - was.value, [b - a for a, b in zip(olds, news, strict=True)])
        slower = (
            measure.endswith("ms") and change.low > 0 and change.value > max(_LEAST_MS, _LEAST_SLOWDOWN * was.value)
        )
        differences.append(Difference(measure, was, now, change, slower or (measure.endswith("%") and change.high < 0)))
    return differences


def _estimate(value: float, resampled: Sequence[float]) -> Estimate:
    return Estimate(value, percentile(resampled, 2.5) or 0, percentile(resampled, 97.5) or 0)


def setup_changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Of what both have a value for."""
    return {
        name: (value, after[name])
        for name, value in before.items()
        if value and after.get(name) and value != after[name]
    }
