"""Size all models together: minimums first, then each further card where it adds the most goodput.

Every decision starts from the last one and changes it only for a clear gain, so counts do not flap.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixfleet.scheduling.capacity import LONGEST_WINDOW_S, Meter, Worth
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.minimums import Allocation, Claim, hold_minimums
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.sizing import Need, Sizing

_CHANGES_AT_ONCE = 64
_DECISIONS_KEPT = 50
_LONGEST_GAP_S = 2


@dataclass(frozen=True)
class Decision:
    at: float
    model: str
    placement: str
    before: int
    after: int
    reason: str


class Scaler:
    def __init__(self) -> None:
        self.meters: dict[str, Meter] = defaultdict(Meter)
        self.decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self._needed_at: dict[Placement, float] = {}
        self._grown_at: dict[Placement, float] = {}
        self._forgone: dict[Placement, float] = {}
        self._decided_at = float("-inf")

    def decide(self, needs: Sequence[Need], before: Mapping[Placement, int], fleet: Fleet, now: float) -> Allocation:
        """`before` is the last decision or, for a model that has had none, what is running."""
        claims = {
            need: Claim(
                need.model,
                need.settings.replicas,
                {p: before[p] for p in need.model.placements if before.get(p)},
            )
            for need in needs
        }
        least = hold_minimums(list(claims.values()), fleet)
        worth = {need: self._worth(need, now) for need in needs}
        sizing = Sizing(claims, worth, least.counts, fleet)
        sizing.keep(before)
        self._release_idle(sizing, now)
        settling = {
            p
            for need in needs
            for p, does in need.performance.items()
            if now - self._grown_at.get(p, -1e9) < 2 * does.move_s
        }
        for _ in range(_CHANGES_AT_ONCE):
            if not sizing.improve(self._forgone, settling):
                break
        elapsed, self._decided_at = min(now - self._decided_at, _LONGEST_GAP_S), now
        self._forgone = {p: self._forgone.get(p, 0) + rate * elapsed for p, rate in sizing.postponed.items()}
        for need in needs:
            for placement in need.model.placements:
                was, count = before.get(placement, 0), sizing.counts[placement]
                if count > was:
                    self._grown_at[placement] = self._needed_at[placement] = now
                if count != was:
                    default = (
                        "to hold its minimum"
                        if count > was
                        else "its limits, its pool or another model's minimum changed"
                    )
                    reason = sizing.reasons.get(placement, default)
                    self.decisions.append(Decision(now, placement.model, placement.name, was, count, reason))
        for times in (self._needed_at, self._grown_at):
            for placement in times.keys() - sizing.owner.keys():
                del times[placement]
        return Allocation(dict(+sizing.counts), least.unmet)

    def _worth(self, need: Need, now: float) -> Worth:
        meter = self.meters[need.model.name]
        start_s = max((does.start_s for does in need.performance.values()), default=0)
        if not meter.typical.requests or not any(does.measured for does in need.performance.values()):
            return Worth({}, {})  # A data sheet alone is no reason to take cards.
        rates = meter.rates(now, min(max(start_s / 3, LONGEST_WINDOW_S / 2), LONGEST_WINDOW_S))
        for format, waiting in need.waiting.items():
            # A queue counts as the rate that would clear it within a couple of starts.
            rates[format] = rates.get(format, 0) + waiting / max(2 * start_s, 30)
        limit = Limits.of(need.settings.slo).token
        return Worth(rates, {p: does.requests_per_s(meter.typical, limit) for p, does in need.performance.items()})

    def _release_idle(self, sizing: Sizing, now: float) -> None:
        for need in sizing.claims:
            # The newest cards are given back first.
            for placement in reversed(need.model.placements):
                idle_s = need.settings.replicas.idle_s
                if idle_s is None:
                    idle_s = min(max(3 * need.performance[placement].start_s, 30), 600)
                if not sizing.is_spare(placement):
                    self._needed_at[placement] = now
                    continue
                since = self._needed_at.setdefault(placement, now)
                used = self.meters[need.model.name].last_seen
                while now - since >= idle_s and sizing.is_spare(placement):
                    if sizing.total(need) == 1 and now - used < idle_s:
                        break
                    sizing.change(placement, -1, f"not needed for {idle_s:.0f} s; {sizing.describe(need)}")
                    self._needed_at[placement] = now
