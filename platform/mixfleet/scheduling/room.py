"""A running tally of the replicas that a plan gives each pool."""

from collections import Counter
from collections.abc import Iterable

from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.packing import Items, packs, units
from mixfleet.scheduling.placement import Placement

Counts = tuple[tuple[Placement, int], ...]


class Room:
    def __init__(self, fleet: Fleet) -> None:
        self._hosts = {name: tuple(Counter(site.sizes).items()) for name, site in fleet.items() if site.nodes}
        self._taken: dict[str, Items] = dict.fromkeys(self._hosts, ())

    def take(self, counts: Counts) -> bool:
        """Take room for all of `counts`, or for none."""
        if any(placement.pool.name not in self._hosts for placement, _ in counts):
            return False
        after = self._changed(counts)
        if fits := all(packs(items, self._hosts[pool]) for pool, items in after.items()):
            self._taken |= after
        return fits

    def give_back(self, counts: Counts) -> None:
        self._taken |= self._changed((placement, -count) for placement, count in counts)

    def _changed(self, counts: Iterable[tuple[Placement, int]]) -> dict[str, Items]:
        sizes: dict[str, dict[int, int]] = {}
        for placement, count in counts:
            pool, size = placement.pool.name, units(placement.gpus)
            tally = sizes.setdefault(pool, dict(self._taken[pool]))
            tally[size] = tally.get(size, 0) + count
        return {
            pool: tuple(sorted((item for item in tally.items() if item[1]), reverse=True))
            for pool, tally in sizes.items()
        }
