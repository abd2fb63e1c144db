"""What runs where, and which hosts could take a replica more."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mixfleet.hardware.pools import Node
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.packing import CARD, units
from mixfleet.scheduling.placement import Placement


@dataclass(frozen=True)
class Running:
    id: str
    placement: Placement | None
    """None once its model is deleted or no longer has that placement. It holds its cards until it ends."""
    node: str
    cards: tuple[str, ...]
    gpus: float
    ready: bool = True
    leaving: bool = False
    outdated: bool = False
    """Its model's `args` have changed, and Serve is replacing it."""
    load: float = 0
    stale: bool = False
    """Its host has another engine build by now."""
    moving: bool = False
    """It serves until a replacement does."""
    drained: bool = False
    age_s: float = 0

    @property
    def stays(self) -> bool:
        return not (self.leaving or self.moving or self.drained)


class FreeCards:
    """Of one node."""

    def __init__(self, node: Node, replicas: Iterable[Running]) -> None:
        used: Counter[str] = Counter()
        for replica in replicas:
            used.update(dict.fromkeys(replica.cards, units(min(replica.gpus, 1))))
        self.whole = len(node.cards) - len(used)
        self._parts = [CARD - taken for taken in used.values()]

    def fits(self, gpus: float) -> bool:
        return self.whole >= gpus or any(part >= units(gpus) for part in self._parts)

    def take(self, gpus: float) -> None:
        size = units(gpus)
        for index, part in enumerate(self._parts):
            if part >= size:
                self._parts[index] -= size
                return
        cards = -(-size // CARD)
        self.whole -= cards
        self._parts.append(cards * CARD - size)


class Occupancy:
    def __init__(
        self, replicas: Sequence[Running], fleet: Fleet, barred: Mapping[Placement, Mapping[str, str]]
    ) -> None:
        """`fleet` is without drained hosts. `barred` says, by node, why a placement cannot start there."""
        self.fleet = fleet
        self.barred = barred
        self.on_node: dict[str, list[Running]] = defaultdict(list)
        self.of: dict[Placement, list[Running]] = defaultdict(list)
        """Without those that are leaving."""
        self.twins: dict[str, Counter[str]] = defaultdict(Counter)
        """By model and host, the replicas that stay."""
        self.hosts = {node.key: node.host for site in fleet.values() for node in site.nodes}
        for replica in replicas:
            self.on_node[replica.node].append(replica)
            if replica.placement and not replica.leaving:
                self.of[replica.placement].append(replica)
                if replica.stays and replica.node in self.hosts:
                    self.twins[replica.placement.model][self.hosts[replica.node]] += 1

    def free_cards(self, pool: str) -> dict[str, FreeCards]:
        return {node.key: FreeCards(node, self.on_node[node.key]) for node in self.fleet[pool].nodes}

    def candidates(self, placement: Placement, free: Mapping[str, FreeCards]) -> list[str]:
        barred = self.barred.get(placement, {})
        return [node for node, cards in free.items() if node not in barred and cards.fits(placement.gpus)]

    def settled(self, placement: Placement) -> int:
        """How many of its replicas are ready, and stay."""
        return sum(replica.ready and replica.stays for replica in self.of[placement])
