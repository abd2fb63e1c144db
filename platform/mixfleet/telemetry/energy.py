"""Share each card's measured energy among the requests that were running on it. The rest is idle."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Use(NamedTuple):
    request: Hashable
    start: float
    end: float


def share(joules: float, start: float, end: float, uses: Iterable[Use]) -> tuple[dict[Hashable, float], float]:
    """The energy of one interval, taken as evenly drawn: by request, and what was drawn with none running."""
    watts = joules / (end - start)
    edges: list[tuple[float, int, Hashable]] = []
    for request, began, ended in uses:
        if began < end and ended > max(start, began):
            edges += (max(began, start), 1, request), (min(ended, end), -1, request)
    edges.sort(key=lambda edge: edge[:2])
    shares: dict[Hashable, float] = defaultdict(float)
    # `each` is what a request would have had so far, had it run from the start.
    each, running, busy_s, last = 0.0, 0, 0.0, start
    for at, change, request in edges:
        if running:
            each += watts * (at - last) / running
            busy_s += at - last
        shares[request] -= change * each
        running, last = running + change, at
    return shares, max(0.0, joules - watts * busy_s)
