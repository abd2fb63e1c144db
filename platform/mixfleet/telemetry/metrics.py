"""The fleet's metrics, as plain tallies that are cheap to add to. Exporters read them."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from mixfleet.telemetry.finished import Finished

Labels = tuple[str, ...]

SERVED = ("model", "format", "pool")
BOUNDS_S = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.02,
    0.03,
    0.04,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2,
    3,
    5,
    10,
    20,
    40,
    80,
    160,
    320,
)


@dataclass
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    description: str
    labels: Labels = SERVED
    values: dict[Labels, Any] = field(default_factory=lambda: defaultdict(float))
    """For a histogram: each bucket's count, and then the sum."""

    def observe(self, labels: Labels, seconds: float) -> None:
        if (tally := self.values.get(labels)) is None:
            tally = self.values[labels] = [0] * (len(BOUNDS_S) + 2)
        tally[bisect_left(BOUNDS_S, seconds)] += 1
        tally[-1] += seconds


class RequestMetrics:
    """Labels take only names from the config and the fleet, so a client cannot add series."""

    def __init__(self) -> None:
        self.duration = Metric("gen_ai.server.request.duration", "histogram", "s", "From arrival to the last byte.")
        self.first_token = Metric("gen_ai.server.time_to_first_token", "histogram", "s", "From arrival.")
        self.token = Metric(
            "gen_ai.server.time_per_output_token", "histogram", "s", "A request's mean, after the first."
        )
        self.stages = Metric(
            "mixfleet.stage.duration", "histogram", "s", "Each stage of a request.", (*SERVED, "stage")
        )
        self.requests = Metric(
            "mixfleet.requests", "counter", "", "The rate of `good` is goodput.", (*SERVED, "result")
        )
        self.tokens = Metric("mixfleet.tokens", "counter", "", "Tokens in and out.", (*SERVED, "type"))
        self.energy = Metric("mixfleet.energy", "counter", "J", "Drawn by cards for requests.")
        self.idle_energy = Metric("mixfleet.idle_energy", "counter", "J", "Drawn by cards with none.", ("pool",))

    @property
    def all(self) -> list[Metric]:
        return list(vars(self).values())

    def add(self, finished: Finished) -> None:
        served = (finished.model, finished.format, finished.pool)
        self.requests.values[*served, finished.result] += 1
        if not finished.pool:
            return
        self.tokens.values[*served, "input"] += finished.input_tokens
        self.tokens.values[*served, "output"] += finished.output_tokens
        for name, seconds in finished.stages:
            self.stages.observe((*served, name), seconds)
        if finished.result in ("good", "late"):
            self.duration.observe(served, finished.seconds)
        if finished.first_token_s is not None:
            self.first_token.observe(served, finished.first_token_s)
        if finished.token_s is not None:
            self.token.observe(served, finished.token_s)
