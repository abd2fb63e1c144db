"""How much traffic a model has, how much a replica can carry, and what more replicas are worth."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from statistics import median

from mixfleet.scheduling.health import SAMPLES_TO_JUDGE, Measured
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.routes import Demand
from mixfleet.scheduling.speed import Speed

LONGEST_WINDOW_S = 20
# Capacity adds goodput one for one until it nears demand. Beyond that it only absorbs bursts, and
# its worth falls to nothing.
_FULL_WORTH_BELOW = 0.8
_NO_WORTH_ABOVE = 1.5
_TOKEN_AIM = 0.95
_LEAST_MOVE_S = 20


@dataclass(frozen=True)
class Performance:
    """What one replica of a placement does."""

    speed: Speed
    most_running: int
    cache_tokens: int | None
    start_s: float = 60
    measured: bool = False

    @property
    def move_s(self) -> float:
        """What a move costs. However fast an engine starts, its cache is cold and the old one must drain."""
        return max(self.start_s, _LEAST_MOVE_S)

    def requests_per_s(self, demand: Demand, token_limit_s: float) -> float:
        speed = self.speed
        work_s = speed.prefill * demand.prompt + speed.request * demand.output + speed.context * demand.context
        if not demand.output:
            return demand.requests / max(work_s, 1e-9)
        batch = min(self.most_running, (self.cache_tokens or float("inf")) * demand.output / max(demand.context, 1))
        step_s = speed.step + max(batch, 1) * work_s / demand.output
        if speed.step + speed.request < _TOKEN_AIM * token_limit_s:
            step_s = min(step_s, _TOKEN_AIM * token_limit_s)
        # The fixed part of each step is lost, and the rest of the time goes to the requests' own work.
        return (1 - speed.step / step_s) * demand.requests / max(work_s, 1e-9)


def typical_speed(twins: Iterable[Measured]) -> Speed | None:
    speeds = [astuple(twin.speed) for twin in twins if twin.samples >= SAMPLES_TO_JUDGE]
    return Speed(*map(median, zip(*speeds, strict=True))) if speeds else None


class Meter:
    """One model's recent demand, by the format that requests were held to."""

    def __init__(self) -> None:
        self.typical = Demand()
        """In proportion only: what its requests are like."""
        self.last_seen = float("-inf")
        self._samples: deque[tuple[float, str | None, float]] = deque()

    def add(self, demand: Mapping[str | None, Demand], now: float) -> None:
        for format, arrived in demand.items():
            self._samples.append((now, format, arrived.requests))
            self.typical.add(self.typical, max(-1, -arrived.requests / 1000))
            self.typical.add(arrived)
            self.last_seen = now
        while self._samples and self._samples[0][0] < now - LONGEST_WINDOW_S:
            self._samples.popleft()

    def rates(self, now: float, window_s: float) -> dict[str | None, float]:
        """Requests a second. A burst that fills only half of the window does not count."""
        halves: dict[str | None, list[float]] = defaultdict(lambda: [0, 0])
        for at, format, requests in self._samples:
            if now - at < window_s:
                halves[format][now - at < window_s / 2] += requests
        return {format: min(sum(both), 2.5 * min(both)) / window_s for format, both in halves.items()}


@dataclass(frozen=True)
class Worth:
    """The goodput that a model gets from a set of replicas."""

    rates: Mapping[str | None, float]
    capacity: Mapping[Placement, float]

    @property
    def rate(self) -> float:
        return sum(self.rates.values())

    def carried(self, counts: Mapping[Placement, int], format: str | None = None) -> float:
        return sum(each * counts.get(p, 0) for p, each in self.capacity.items() if format in (None, p.format))

    def of(self, counts: Mapping[Placement, int]) -> float:
        held = sum(_goodput(rate, self.carried(counts, format)) for format, rate in self.rates.items() if format)
        return held + _goodput(self.rate, self.carried(counts))


def _goodput(rate: float, capacity: float) -> float:
    if rate <= 0:
        return 0
    ratio = min(capacity / rate, _NO_WORTH_ABOVE)
    fading = max(0.0, ratio - _FULL_WORTH_BELOW)
    return rate * (ratio - fading**2 / (2 * (_NO_WORTH_ABOVE - _FULL_WORTH_BELOW)))
