"""A fleet's nodes, summed up by pool."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mixfleet.hardware.pools import Node, Pool, smallest


@dataclass(frozen=True)
class Site:
    """A pool and its nodes. It has none while the hosts of a pool that a config names are away."""

    pool: Pool
    nodes: tuple[Node, ...] = ()

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sorted(len(node.cards) for node in self.nodes))

    @property
    def described(self) -> bool:
        return bool(self.nodes) and self.nodes[0].described


Fleet = dict[str, Site]


def fleet_of(nodes: Iterable[Node]) -> Fleet:
    """By pool name, oldest generation first."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node.pool.name].append(node)
    sites = [Site(smallest(node.pool for node in group), tuple(group)) for group in groups.values()]
    sites.sort(key=lambda site: (site.pool.age, site.pool.memory_mib, site.pool.name))
    return {site.pool.name: site for site in sites}
