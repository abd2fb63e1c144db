"""The replica counts of one scaling decision, and the moves that improve them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from mixfleet.config.settings import Settings
from mixfleet.scheduling.capacity import Performance, Worth
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.minimums import Claim
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.room import Room

# A free card is taken once a model has less than this much capacity for each request that arrives.
_HEADROOM = 1.2
# A card changes hands for this much more goodput.
_MOVE_MARGIN = 1.2
_FIRST_REPLICA = 1e9


@dataclass(frozen=True, eq=False)
class Need:
    """One model, as the scaler is told of it each time."""

    model: Model
    settings: Settings
    performance: Mapping[Placement, Performance]
    waiting: Mapping[str | None, int] = field(default_factory=dict)
    """Requests held at gateways, by the format that they ask for."""
    open: int = 0
    resting: Collection[Placement] = ()


class Sizing:
    def __init__(
        self,
        claims: Mapping[Need, Claim],
        worth: Mapping[Need, Worth],
        least: Mapping[Placement, int],
        fleet: Fleet,
    ) -> None:
        self.claims = claims
        self.owner = {placement: need for need in claims for placement in need.model.placements}
        self.counts = Counter(least)
        self.reasons: dict[Placement, str] = {}
        self.postponed: dict[Placement, float] = {}
        """The goodput that a move not yet worth its cost would add."""
        self._worth = worth
        self._least = least
        self._fleet = fleet
        self._room = Room(fleet)
        self._room.take(tuple(least.items()))

    def total(self, need: Need, format: str | None = None) -> int:
        return sum(self.counts[p] for p in need.model.placements if format in (None, p.format))

    def describe(self, need: Need, format: str | None = None) -> str:
        """Of the requests that are held to `format`, where only its replicas are short."""
        worth = self._worth[need]
        if format and worth.carried(self.counts) >= _HEADROOM * worth.rate:
            rate, carried = worth.rates.get(format, 0), worth.carried(self.counts, format)
            return f"{rate:.1f} requests/s arrive for {format}, and its replicas carry {carried:.1f}"
        return f"{worth.rate:.1f} requests/s arrive, and its replicas carry {worth.carried(self.counts):.1f}"

    def change(self, placement: Placement, by: int, reason: str) -> bool:
        if by < 0:
            self._room.give_back(((placement, -by),))
        elif not self._room.take(((placement, by),)):
            return False
        self.counts[placement] += by
        if reason:
            self.reasons[placement] = reason
        return True

    def keep(self, before: Mapping[Placement, int]) -> None:
        """What ran above the minimums stays while it has room, the busiest models first."""
        for need in sorted(self.claims, key=lambda need: -self._worth[need].rate):
            for placement in need.model.placements:
                while self.counts[placement] < before.get(placement, 0) and self._may_grow(placement):
                    if not self.change(placement, 1, ""):
                        break

    def is_spare(self, placement: Placement) -> bool:
        need = self.owner[placement]
        if self.counts[placement] <= self._least.get(placement, 0) or (self.total(need) == 1 and need.open):
            return False
        return self._step(placement, -1) <= 1e-9

    def improve(self, forgone: Mapping[Placement, float], settling: Collection[Placement]) -> bool:
        """Make the one change that adds the most goodput, if any is worth making."""
        wishes = {
            p: gain for p in self.owner if self._is_short(p) and self._may_grow(p) and (gain := self._step(p, 1)) > 0
        }
        urgency = {
            self.owner[p]: gain / (p.gpus or 1)
            for p, gain in sorted(wishes.items(), key=lambda w: w[1] / (w[0].gpus or 1))
        }
        for need in sorted(urgency, key=lambda need: -urgency[need]):
            options = [p for p in need.model.placements if p in wishes and p not in need.resting]
            if any(self.change(p, 1, self._why_grow(p)) for p in options):
                return True
            if any(self._take_from_others(p, wishes[p], forgone.get(p, 0), settling) for p in options):
                return True
        return False

    def _why_grow(self, placement: Placement) -> str:
        need = self.owner[placement]
        if self._is_awaited(placement, 0):
            return "requests wait, and it has no replica"
        return self.describe(need, placement.format)

    def _is_awaited(self, placement: Placement, having: int) -> bool:
        need = self.owner[placement]
        return any(
            need.waiting.get(format) and self.total(need, format) == having for format in (None, placement.format)
        )

    def _is_short(self, placement: Placement) -> bool:
        worth = self._worth[self.owner[placement]]
        return (
            self._is_awaited(placement, 0)
            or worth.carried(self.counts) < _HEADROOM * worth.rate
            or worth.carried(self.counts, placement.format) < _HEADROOM * worth.rates.get(placement.format, 0)
        )

    def _step(self, placement: Placement, by: int) -> float:
        """The goodput gained by one more replica, or lost by one fewer."""
        need = self.owner[placement]
        if self._is_awaited(placement, 0 if by > 0 else 1):
            return _FIRST_REPLICA
        worth = self._worth[need]
        counts = {p: self.counts[p] for p in need.model.placements}
        return abs(worth.of(counts | {placement: counts[placement] + by}) - worth.of(counts))

    def _may_grow(self, placement: Placement) -> bool:
        need, site = self.owner[placement], self._fleet.get(placement.pool.name)
        if site is None or any(
            self.counts[p] for p in need.model.placements if p.entry == placement.entry and p is not placement
        ):
            return False
        # One engine uses all of a host's cores, and nothing else bounds how many would fit.
        if placement.pool.is_cpu and need.settings.replicas.max is None and self.counts[placement] >= len(site.nodes):
            return False
        return self.claims[need].within_max((*((p, self.counts[p]) for p in need.model.placements), (placement, 1)))

    def _take_from_others(
        self, placement: Placement, gain: float, forgone: float, settling: Collection[Placement]
    ) -> bool:
        """While an engine starts, its cards serve nobody. They move once waiting has cost as much as that."""
        why = self._why_grow(placement)
        taken: list[Placement] = []
        surplus, idle_cost = gain / _MOVE_MARGIN, 0.0
        while victims := self._victims(placement):
            victim = min(victims, key=lambda other: victims[other] / other.gpus)
            surplus -= victims[victim]
            idle_cost += victims[victim] + (gain / 2 if victim in settling else 0)
            if surplus <= 0:
                break
            self.change(victim, -1, "")
            taken.append(victim)
            if not self.change(placement, 1, ""):
                continue
            if gain == _FIRST_REPLICA or forgone >= idle_cost * self.owner[placement].performance[placement].move_s:
                self.reasons[placement] = f"{why}; cards come from {', '.join(sorted({p.model for p in taken}))}"
                for other in taken:
                    self.reasons[other] = f"{placement.model} needs the cards more; {self.describe(self.owner[other])}"
                return True
            self.change(placement, -1, "")
            self.postponed[placement] = surplus
            break
        for other in taken:
            self.change(other, 1, "")
        return False

    def _victims(self, placement: Placement) -> dict[Placement, float]:
        return {
            other: self._loss(other)
            for other, count in self.counts.items()
            if other.pool.name == placement.pool.name and other is not placement and count > self._least.get(other, 0)
        }

    def _loss(self, placement: Placement) -> float:
        """Small where the model can make the replica up on free cards of another pool."""
        loss = self._step(placement, -1)
        for other in self.owner[placement].model.placements:
            if other.pool.name != placement.pool.name and self._may_grow(other) and self._room.take(((other, 1),)):
                self._room.give_back(((other, 1),))
                return loss if loss == _FIRST_REPLICA else loss / 4
        return loss
