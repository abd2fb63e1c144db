"""Cards, and how they group into pools and nodes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from mixfleet.hardware.catalog import CARDS, GENERATIONS, generation_of, known_card, words_of

_MIG = re.compile(r"\s+MIG\s+(\S+)$", re.IGNORECASE)
# ECC hides about 6% of a card's memory, and that does not make it another kind of card.
_SAME_SIZE = 0.1


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    sm: int
    memory_mib: int

    @property
    def pool(self) -> "Pool":
        return pool_of(self.name, self.sm, self.memory_mib)


@dataclass(frozen=True)
class Pool:
    name: str
    sm: int
    memory_mib: int
    bandwidth_gbs: float
    tflops: float

    @property
    def is_cpu(self) -> bool:
        return self.sm == 0

    @property
    def is_mig(self) -> bool:
        return "-mig-" in self.name

    @property
    def generation(self) -> str:
        return "cpu" if self.is_cpu else generation_of(self.sm)

    @property
    def age(self) -> int:
        """Orders pools from the oldest generation to the newest."""
        return GENERATIONS.get(self.generation, range(self.sm, self.sm)).start

    def matches(self, wanted: str) -> bool:
        return wanted in (self.name, self.generation)

    def __str__(self) -> str:
        return self.name if self.is_cpu else f"{self.name} ({capability(self.sm)})"


CPU = Pool("cpu", sm=0, memory_mib=0, bandwidth_gbs=20, tflops=0.2)


@dataclass(frozen=True)
class Host:
    name: str
    driver: str | None
    cards: tuple[Card, ...]


@dataclass(frozen=True)
class Node:
    """The cards of one pool in one host. Each is one Ray node, and a replica never spans two."""

    host: str
    pool: Pool
    cards: tuple[str, ...]
    driver: str | None = None
    described: bool = False
    ray_id: str = ""
    release: str | None = None
    """Of the mixfleet that started it."""

    @property
    def key(self) -> str:
        return self.ray_id or f"{self.host}/{self.pool.name}"


def capability(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


def split_mig(name: str) -> tuple[str, str | None]:
    """The whole card's name, and the slice's profile if `name` is that of a MIG slice."""
    match = _MIG.search(name)
    return (name[: match.start()], match[1]) if match else (name, None)


@cache
def pool_of(name: str, sm: int, memory_mib: int) -> Pool:
    whole, profile = split_mig(name)
    generation = generation_of(sm)
    known = known_card(whole)
    if known:
        model, bandwidth, tflops = known.model, known.bandwidth_gbs, known.tflops
    else:
        model = "-".join(w for w in words_of(whole) if w not in (generation, "generation"))[:32].strip("-")
        bandwidth, tflops = 500, 100
    if profile:
        model += "-mig-" + "-".join(words_of(profile))
        share = memory_mib / known.memory_mib if known else 1
        bandwidth, tflops = bandwidth * share, tflops * share
    elif not known or abs(memory_mib / known.memory_mib - 1) > _SAME_SIZE:
        model = f"{re.sub(r'-[0-9]+gb$', '', model) or 'gpu'}-{round(memory_mib / 1024)}gb"
    return Pool(f"{generation}-{model}", sm, memory_mib, bandwidth, tflops)


def known_pools() -> list[Pool]:
    return [*(pool_of(card.names[0], card.sm, card.memory_mib) for card in CARDS), CPU]


def smallest(pools: Iterable[Pool]) -> Pool:
    """A pool's cards may differ a little in memory, and a replica must fit on any of them."""
    return min(pools, key=lambda pool: pool.memory_mib)


def nodes_of(host: Host, described: bool = False) -> list[Node]:
    if not host.cards:
        return [Node(host.name, CPU, (), host.driver, described)]
    groups = defaultdict(list)
    for card in host.cards:
        groups[card.pool.name].append(card)
    return [
        Node(host.name, smallest(c.pool for c in cards), tuple(c.uuid for c in cards), host.driver, described)
        for cards in groups.values()
    ]
