"""From the counts that are wanted to the next step: how many to ask Serve for, and which to stop.

Serve picks the host of each new replica itself. So nothing is asked for until a host has room,
and while a replica of several cards waits, smaller ones are held back from its pool.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mixfleet.scheduling.fleet import Fleet, Site
from mixfleet.scheduling.packing import CARD, units
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.room import Room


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
    load: float = 0


@dataclass
class Step:
    targets: dict[Placement, int] = field(default_factory=dict)
    stop: set[str] = field(default_factory=set)
    waiting: dict[Placement, str] = field(default_factory=dict)
    """Why a placement has fewer replicas asked for than wanted."""


class _Host:
    def __init__(self, size: int, replicas: Sequence[Running]) -> None:
        used: Counter[str] = Counter()
        for replica in replicas:
            used.update(dict.fromkeys(replica.cards, units(min(replica.gpus, 1))))
        self.free = size - len(used)
        self._parts = [CARD - taken for taken in used.values()]

    def take(self, gpus: float) -> bool:
        size = units(gpus)
        for index, part in enumerate(self._parts):
            if part >= size:
                self._parts[index] -= size
                return True
        cards = -(-size // CARD)
        if self.free < cards:
            return False
        self.free -= cards
        self._parts.append(cards * CARD - size)
        return True


def reconcile(
    wanted: Mapping[Placement, int],
    replicas: Sequence[Running],
    fleet: Fleet,
    resting: Collection[Placement] = (),
) -> Step:
    """`wanted` lists every placement. Those `resting` failed to start, and get no new replica for now."""
    step = Step()
    staying: dict[Placement, list[Running]] = defaultdict(list)
    on_node: dict[str, list[Running]] = defaultdict(list)
    for replica in replicas:
        on_node[replica.node].append(replica)
        if replica.placement and not replica.leaving:
            staying[replica.placement].append(replica)
    rolling = {p for p, group in staying.items() if any(replica.outdated for replica in group)}
    counts = _with_room_to_roll(wanted, rolling - set(resting), fleet)
    for placement, count in counts.items():
        step.targets[placement] = count if placement in rolling else min(count, len(staying[placement]))
        if placement in rolling and placement in resting:
            step.targets[placement] = min(count, sum(replica.ready for replica in staying[placement]))
    short = [p for p, count in counts.items() if count > step.targets[p] and p not in resting]
    for name, site in fleet.items():
        _grant([p for p in short if p.pool.name == name], counts, site, on_node, step)
    _stop_surplus(counts, staying, rolling, on_node, step)
    return step


def _with_room_to_roll(wanted: Mapping[Placement, int], rolling: set[Placement], fleet: Fleet) -> dict[Placement, int]:
    """Serve starts a replacement before it stops an old replica, so in a full pool one must go first."""
    counts = dict(wanted)
    if rolling:
        room = Room(fleet)
        room.take(tuple((placement, count) for placement, count in wanted.items() if count))
        for placement in sorted(rolling, key=lambda p: (p.model, p.name)):
            if counts[placement] and not room.take(((placement, 1),)):
                counts[placement] -= 1
    return counts


def _grant(
    short: list[Placement],
    counts: Mapping[Placement, int],
    site: Site,
    on_node: Mapping[str, list[Running]],
    step: Step,
) -> None:
    if not short:
        return
    hosts = [_Host(len(node.cards), on_node[node.key]) for node in site.nodes]
    first: Placement | None = None
    for placement in sorted(short, key=lambda p: -p.gpus):
        if first and max(placement.gpus, 1) < first.gpus:
            step.waiting[placement] = f"{first.model} takes its {first.gpus:g} cards first"
            continue
        first = first or placement
        while step.targets[placement] < counts[placement]:
            if not any(host.take(placement.gpus) for host in sorted(hosts, key=lambda host: -host.free)):
                step.waiting[placement] = f"waiting for {placement.gpus:g} free card(s) in one host"
                break
            step.targets[placement] += 1
        if placement in step.waiting and placement is first and placement.gpus > 1:
            _clear_a_host(placement, site, on_node, step)


def _clear_a_host(placement: Placement, site: Site, on_node: Mapping[str, list[Running]], step: Step) -> None:
    """Stop smaller replicas in the host where that costs least. They start again once this one is placed."""
    best: list[Running] | None = None
    for node in site.nodes:
        here = [replica for replica in on_node[node.key] if replica.placement and not replica.leaving]
        movable = sorted((r for r in here if r.gpus < placement.gpus), key=lambda r: (r.ready, r.load, r.cards))
        for count in range(len(movable) + 1):
            rest = [replica for replica in here if replica not in movable[:count]]
            if _Host(len(node.cards), rest).free >= placement.gpus:
                if count == 0 and len(here) == len(on_node[node.key]):
                    break  # This host's room has just been granted to another replica.
                best = movable[:count] if best is None or count < len(best) else best
                break
    for replica in best or ():
        if replica.placement:
            step.stop.add(replica.id)
            step.targets[replica.placement] = max(0, step.targets[replica.placement] - 1)


def _stop_surplus(
    counts: Mapping[Placement, int],
    staying: Mapping[Placement, list[Running]],
    rolling: set[Placement],
    on_node: Mapping[str, list[Running]],
    step: Step,
) -> None:
    arriving = {
        placement.model
        for placement, target in step.targets.items()
        if sum(replica.ready for replica in staying[placement]) < target
    }
    for placement, count in counts.items():
        group = [replica for replica in staying[placement] if replica.id not in step.stop]
        if len(group) <= count or placement in rolling:
            continue
        # Those still starting go first, then those that share a host with a twin, then the least busy.
        twins = Counter(replica.node for replica in group)
        group.sort(key=lambda r: (r.ready, -twins[r.node], len(on_node[r.node]), r.load))
        for replica in group[: len(group) - count]:
            if not replica.ready:
                continue  # Serve itself cancels one that is starting, once the target is lower.
            if placement.model in arriving:
                step.targets[placement] += 1  # It serves until its replacement in another pool does.
            else:
                step.stop.add(replica.id)
