"""The few statistics that reports use."""

from collections.abc import Iterable


def percentile(values: Iterable[float], percent: float) -> float | None:
    ordered = sorted(values)
    if not ordered:
        return None
    position = (len(ordered) - 1) * percent / 100
    low = int(position)
    return ordered[low] + (ordered[min(low + 1, len(ordered) - 1)] - ordered[low]) * (position - low)


def spread_ms(seconds: Iterable[float]) -> dict[str, float | None]:
    values = [1000 * value for value in seconds]
    return {"p50": percentile(values, 50), "p95": percentile(values, 95)}
