"""A replica's speed, learned from the requests that it serves."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixfleet.scheduling.placement import Placement

# A first guess only: what engines commonly reach of a data sheet's figures.
_GUESSED_EFFICIENCY = 0.65
_FORGET = 0.995
_WEIGHT_OF_GUESS = 0.05
_WORST_SURPRISE = 4


@dataclass(frozen=True, slots=True)
class Speed:
    """Seconds. Tokens come one to a step, and a step lasts longer for all that shares it."""

    step: float
    context: float
    """For each token in the context of the running requests."""
    request: float
    """For each running request."""
    prefill: float
    """For each prompt token that is read meanwhile."""

    def token_s(self, context: float, requests: float, prefilled: float = 0) -> float:
        return self.step + self.context * context + self.request * requests + self.prefill * prefilled


def data_sheet_speed(placement: Placement) -> Speed:
    """Each step reads the weights and the cache once, and does two operations per parameter and token."""
    checkpoint, layout = placement.checkpoint, placement.layout
    bandwidth = _GUESSED_EFFICIENCY * placement.peak_bandwidth
    compute = 2 * checkpoint.active_parameters / (_GUESSED_EFFICIENCY * placement.peak_flops)
    return Speed(layout.weight_bytes / bandwidth, layout.cache_bytes_per_token / bandwidth, compute, compute)


class Regression:
    """Least squares on relative error, with recent samples counting most and no negative cost.

    Costs that the traffic has not yet exercised keep the guess's proportions to those that it has.
    """

    def __init__(self, guess: Sequence[float]) -> None:
        self.samples = 0
        self._guess = [float(cost) for cost in guess]
        self._scale = 1.0
        self._factors = [1.0] * len(guess)
        self._moments = [[0.0] * (len(guess) + 1) for _ in guess]

    @property
    def costs(self) -> list[float]:
        return [guess * factor for guess, factor in zip(self._guess, self._factors, strict=True)]

    def add(self, amounts: Sequence[float], seconds: float, weight: float = 1) -> None:
        terms = [guess * amount for guess, amount in zip(self._guess, amounts, strict=True)]
        expected = sum(map(float.__mul__, terms, self._factors))
        if seconds <= 0 or expected <= 0:
            return
        self.samples += 1
        if self.samples > 3:
            # One stalled request must not pass for a slow card. A lasting change still gets through.
            seconds = min(max(seconds, expected / _WORST_SURPRISE), expected * _WORST_SURPRISE)
        self._scale *= (seconds / sum(terms) / self._scale) ** max(0.05, 1 / self.samples)
        row = [term / (sum(terms) * self._scale) for term in (*terms, seconds)]
        if self.samples > 8 and not 0.6 < seconds / expected < 1.7:
            keep = _FORGET ** (20 * weight)
        else:
            keep = _FORGET**weight
        pull = _WEIGHT_OF_GUESS / self._scale**2
        for index, (moments, value) in enumerate(zip(self._moments, row, strict=False)):
            value *= weight
            moments[:] = [keep * old + value * other for old, other in zip(moments, row, strict=True)]
            # One sweep of coordinate descent for each sample is enough, as it starts from the last answer.
            own = moments[index]
            others = sum(map(float.__mul__, moments, self._factors)) - own * self._factors[index]
            self._factors[index] = max(0.0, (moments[-1] - others + pull * self._scale) / (own + pull))
