"""Notice a replica that is far slower than its twins, or than its placement has been.

Speeds are compared as the time that the learned model gives for one fixed load, so a busy replica,
or one that is sent long prompts, looks no slower than an idle one.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from mixfleet.scheduling.speed import Speed

SAMPLES_TO_JUDGE = 12
NOISE = 1.25
_DEGRADED = 1.8
_SAMPLES_TO_JUDGE_FINELY = 50
_ALONE = 1.5
_JITTER_S = 0.002
# The first guess already allows for ordinary losses, and a small model is bound by neither figure.
_BELOW_DATA_SHEET = 4
_LEAST_STEP_S = 0.02
_ESTIMATES_KEPT = 15
_SAMPLES_APART = 20


@dataclass(frozen=True)
class Measured:
    speed: Speed
    samples: int
    load: tuple[float, float, float]
    """The context, requests and prompt tokens of its usual step. Its speed is known best there."""

    @property
    def telling(self) -> bool:
        """Where no tokens are written, time in the engine's queue cannot be told from time at work."""
        context, requests, _ = self.load
        return self.samples >= SAMPLES_TO_JUDGE and (context > 0 or requests < _ALONE)

    @property
    def token_s(self) -> float:
        return self.speed.token_s(*self.load)


class Estimates:
    """A replica's recent ones. After a stall tokens come in a burst, and for a while it looks faster than it is."""

    def __init__(self) -> None:
        self._recent: deque[Measured] = deque(maxlen=_ESTIMATES_KEPT)

    def usual(self, latest: Measured) -> Measured:
        """Takes `latest` in, and returns the median, or the slower of the middle two."""
        if not self._recent or abs(latest.samples - self._recent[-1].samples) >= _SAMPLES_APART:
            self._recent.append(latest)
        ranked = sorted(self._recent, key=lambda measured: measured.speed.token_s(*latest.load))
        return replace(ranked[len(ranked) // 2], samples=latest.samples)


@dataclass(frozen=True)
class Record:
    """A placement's speed while it was healthy, and what it ran on."""

    measured: Measured
    setup: dict[str, str | None]
    """The driver, the engine version and a digest of the engine's settings."""


def slowdown(measured: Measured, reference: Measured) -> float:
    """Each is trusted only near its own load, so it takes both to call one slower."""
    return min(
        measured.speed.token_s(*load) / max(reference.speed.token_s(*load), _JITTER_S)
        for load in (measured.load, reference.load)
    )


def degradation(now: Record, twins: Sequence[Measured], record: Record | None) -> str | None:
    if not now.measured.telling:
        return None
    if record and (factor := slowdown(now.measured, record.measured)) > _DEGRADED:
        return f"{factor:.1f} times slower than on record; {_changes(now, record) or 'driver and engine are the same'}"
    factors = [slowdown(now.measured, twin) for twin in twins if twin.telling]
    if factors and (factor := median(factors)) > _DEGRADED:
        return f"{factor:.1f} times slower than its twins"
    return None


def regression(now: Record, record: Record | None) -> str | None:
    """After an upgrade, a smaller loss than `degradation` looks for is worth knowing."""
    if record is None or all(now.setup.get(what) == record.setup.get(what) for what in ("driver", "engine version")):
        return None
    sure = now.measured.telling and min(now.measured.samples, record.measured.samples) >= _SAMPLES_TO_JUDGE_FINELY
    if sure and (factor := slowdown(now.measured, record.measured)) > NOISE:
        return f"{factor:.1f} times slower than on record; {_changes(now, record)}"
    return None


def _changes(now: Record, record: Record) -> str:
    return " and ".join(
        f"the {what} changed from {record.setup.get(what)} to {value}"
        for what, value in now.setup.items()
        if record.setup.get(what) != value
    )


def below_data_sheet(measured: Measured, guess: Speed) -> str | None:
    factor = measured.token_s / max(guess.token_s(*measured.load), 1e-9)
    if measured.telling and factor > _BELOW_DATA_SHEET and measured.token_s > _LEAST_STEP_S:
        return f"a token takes {1000 * measured.token_s:.0f} ms, {factor:.0f} times what the data sheet suggests"
    return None
