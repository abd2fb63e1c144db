"""Find room for every model's minimum at once.

Each model offers the ways to meet its minimum, best first. Models are admitted one by one, and
when one finds no room, a search tries the other ways of those already admitted.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product

from mixfleet.config.settings import MAX_REPLICAS, Replicas
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.room import Counts, Room

# Both limits are far beyond what a few hosts need, and keep a plan for 1,000 cards under a second.
_SEARCH_STEPS = 20_000
_WAYS_TRIED = 2_000


@dataclass(frozen=True, eq=False)
class Claim:
    model: Model
    bounds: Replicas
    running: Mapping[Placement, int] = field(default_factory=dict)

    @property
    def least(self) -> int:
        return self.bounds.least(len(self.model.entries))

    def within_max(self, counts: Counts) -> bool:
        return _total(counts) <= self.bounds.most and all(
            _in_pool(counts, name) <= bounds.most for name, bounds in self.bounds.pools.items()
        )

    def meets_min(self, counts: Counts) -> bool:
        return _total(counts) >= self.least and all(
            _in_pool(counts, name) >= (bounds.min or 0) for name, bounds in self.bounds.pools.items()
        )


@dataclass(frozen=True)
class Allocation:
    counts: dict[Placement, int]
    unmet: dict[str, str]
    """By model name, why its minimum is not held."""


def hold_minimums(claims: Sequence[Claim], fleet: Fleet) -> Allocation:
    ways = {claim: _ways(claim, fleet) for claim in claims}
    order = sorted(claims, key=lambda claim: (not claim.running, _freedom(ways[claim])))
    search = _Search(fleet, _SEARCH_STEPS)
    short = search.run(order, ways, one_each=False)
    if any(not search.chosen[claim] for claim in short) and any(_total(way) > 1 for way in search.chosen.values()):
        # Not all can be met, so no model gets a second new replica while another could have its first.
        again = _Search(fleet, 0)
        still_short = again.run(order, ways, one_each=True)
        if sum(map(bool, again.chosen.values())) > sum(map(bool, search.chosen.values())):
            search.chosen, short = again.chosen, still_short
    counts = {placement: count for chosen in search.chosen.values() for placement, count in chosen}
    unmet = {claim.model.name: _why_short(claim, counts, fleet, search.gave_up) for claim in short}
    return Allocation(counts, unmet)


class _Search:
    def __init__(self, fleet: Fleet, steps: int) -> None:
        self.chosen: dict[Claim, Counts] = {}
        self._room = Room(fleet)
        self._fleet = fleet
        self._admitted: dict[Claim, list[Counts]] = {}
        self._steps = steps
        self.gave_up = False

    def run(self, order: Sequence[Claim], ways: Mapping[Claim, list[Counts]], one_each: bool) -> list[Claim]:
        """Returns those whose minimum has no room."""
        # What runs is set aside first, so that a newcomer cannot take a serving model's cards.
        for claim in ways:
            self.top_up(claim, ways[claim], only_running=True)
        for claim in order if one_each else ():
            self.top_up(claim, ways[claim], only_running=False, most=1)
        short = [claim for claim in order if not self.admit(claim, ways[claim])]
        for claim in short:
            self.top_up(claim, ways[claim], only_running=False)
        return short

    def admit(self, claim: Claim, ways: list[Counts]) -> bool:
        held = self.chosen.pop(claim)
        self._room.give_back(held)
        way = next((way for way in ways if self._room.take(way)), None)
        if way is not None:
            self.chosen[claim] = way
        elif not self._rearrange(claim, ways):
            self._room.take(held)
            self.chosen[claim] = held
            return False
        self._admitted[claim] = ways
        return True

    def top_up(self, claim: Claim, ways: list[Counts], only_running: bool, most: int = MAX_REPLICAS) -> None:
        """Give a model as much of its minimum as there is room for, one replica at a time."""
        counts = Counter(dict(self.chosen.get(claim, ())))
        goal = min(most, _total(ways[0]) if ways else claim.least)
        for _ in range(goal - counts.total()):
            homes = {placement.entry: placement for placement in counts}
            for placement in sorted(claim.model.placements, key=lambda p: counts[p]):
                if (
                    homes.get(placement.entry, placement) is placement
                    and (not only_running or counts[placement] < claim.running.get(placement, 0))
                    and claim.within_max((*counts.items(), (placement, 1)))
                    and self._room.take(((placement, 1),))
                ):
                    counts[placement] += 1
                    break
            else:
                break
        self.chosen[claim] = tuple(counts.items())

    def _rearrange(self, claim: Claim, ways: list[Counts]) -> bool:
        if self._steps < len(self.chosen):
            self.gave_up = True
            return False
        room = Room(self._fleet)
        movable = {claim: ways}
        for other, counts in self.chosen.items():
            if len(options := self._admitted.get(other, [])) > 1:
                movable[other] = [counts, *(way for way in options if way != counts)]
            else:
                room.take(counts)
        order = sorted(movable, key=lambda c: (c is not claim, _freedom(movable[c])))
        path: list[Counts] = []
        untried = [iter(ways)]
        # No one model may use up the steps that the ones after it will need.
        stop = self._steps // 2
        while untried and len(path) < len(order):
            if self._steps <= stop:
                self.gave_up = True
                return False
            self._steps -= 1
            way = next(untried[-1], None)
            if way is None:
                untried.pop()
                room.give_back(path.pop() if path else ())
            elif room.take(way):
                path.append(way)
                untried.append(iter(movable[order[len(path) % len(order)]]))
        if untried:
            self.chosen |= dict(zip(order, path, strict=True))
            self._room = room
        return bool(untried)


def _ways(claim: Claim, fleet: Fleet) -> list[Counts]:
    """Each checkpoint takes one pool, and gets one replica before any gets two."""
    entries = [[p for p in entry if p.pool.name in fleet] for entry in claim.model.entries]
    entries = [entry for entry in entries if entry]
    least = claim.bounds.least(len(entries) or 1)
    pools = sum(bounds.min or 0 for bounds in claim.bounds.pools.values())
    if not least and not pools:
        return [()]
    claim = Claim(claim.model, claim.bounds.model_copy(update={"min": least}), claim.running)
    running = tuple((placement, count) for placement, count in claim.running.items() if count)
    lowest = max(least, *(bounds.min or 0 for bounds in claim.bounds.pools.values()), 0)
    for evenly in (True, False):
        valid: list[Counts] = []
        # A pool's minimum may be better met by one replica more than by moving a checkpoint there.
        for total in {*range(lowest, min(lowest + len(entries), least + pools) + 1), max(lowest, pools)}:
            candidates = (
                tuple((placement, count) for placement, count in zip(homes, shares, strict=True) if count)
                for shares in _shares(total, len(entries), evenly)
                for homes in product(*entries)
            )
            kept = [running] if evenly and _is_even(running, total, len(entries)) else []
            ways = dict.fromkeys([*kept, *islice(candidates, _WAYS_TRIED)])
            valid += [way for way in ways if claim.meets_min(way) and claim.within_max(way)]
        if valid:
            first_choices = {entry[0] for entry in entries}
            return sorted(valid, key=lambda way: _cost(way, claim, first_choices))
    return []


def _is_even(counts: Counts, total: int, entries: int) -> bool:
    used = {placement.entry for placement, _ in counts}
    return _total(counts) == total and len(counts) == len(used) == min(total, entries)


def _shares(total: int, entries: int, evenly: bool) -> Iterator[tuple[int, ...]]:
    low, high = (0, total) if not evenly else (1, total) if total >= entries else (0, 1)

    def split(left: int, parts: int) -> Iterator[tuple[int, ...]]:
        if not parts:
            yield from [()] if left == 0 else []
            return
        for first in range(min(high, left - low * (parts - 1)), max(low, left - high * (parts - 1)) - 1, -1):
            yield from ((first, *rest) for rest in split(left - first, parts - 1))

    return split(total, entries)


def _cost(way: Counts, claim: Claim, first_choices: set[Placement]) -> tuple[float, ...]:
    used = {placement for placement, _ in way}
    moved = len(claim.running.keys() - used)
    starts = sum(max(0, count - claim.running.get(placement, 0)) for placement, count in way)
    preferences = ([count * value for value in placement.preference] for placement, count in way)
    displaced = len(used - first_choices - claim.running.keys())
    return moved, displaced, _total(way), starts, *(sum(column) for column in zip(*preferences, strict=True))


def _freedom(ways: list[Counts]) -> tuple[int, float]:
    """Models with the fewest pools to choose from, and then the largest replicas, choose first."""
    placements = {placement for way in ways for placement, _ in way}
    spare_choices = len(placements) - len({placement.entry for placement in placements})
    return spare_choices, -max((placement.gpus for placement in placements), default=0)


def _total(counts: Counts) -> int:
    return sum(count for _, count in counts)


def _in_pool(counts: Counts, wanted: str) -> int:
    return sum(count for placement, count in counts if placement.pool.matches(wanted))


def _why_short(claim: Claim, counts: Mapping[Placement, int], fleet: Fleet, gave_up: bool) -> str:
    placements = claim.model.placements
    pools = list(dict.fromkeys(placement.pool.name for placement in placements))
    present = [placement for placement in placements if placement.pool.name in fleet]
    if not present:
        return f"no host of {' or '.join(pools[:3])} is in the fleet. Add one, or name another pool"
    for name, bounds in claim.bounds.pools.items():
        if bounds.min and not any(placement.pool.matches(name) for placement in present):
            return f"replicas.pools asks for `{name}`, but it can run only on {', '.join(pools)}. Change that"
    have = sum(counts.get(placement, 0) for placement in placements)
    needs = " or ".join(dict.fromkeys(f"{p.gpus:g} card(s) in one host of {p.pool.name}" for p in present))
    return (
        f"there is room for {have} replica(s), short of its minimum; each needs {needs}. Add cards, or lower a `min`"
        + (". The search for a rearrangement was cut short" if gave_up else "")
    )
