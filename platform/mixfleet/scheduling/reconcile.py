"""From the counts that are wanted to the next step: how many to ask Serve for, and which to stop."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field

from mixfleet.hardware.pools import Node
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.granting import grant
from mixfleet.scheduling.moves import next_move
from mixfleet.scheduling.occupancy import Occupancy, Running
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.room import Room
from mixfleet.scheduling.step import Step


@dataclass(frozen=True)
class Hindrances:
    resting: Collection[Placement] = ()
    """They failed to start, and get no new replica for now."""
    barred: Mapping[Placement, Mapping[str, str]] = field(default_factory=dict)
    """By node, why a placement cannot start there."""
    drained: Sequence[Node] = ()
    closed: Container[str] | None = None
    """The nodes that Ray is kept off by now. None where the caller itself places replicas."""
    asked: Mapping[Placement, int] = field(default_factory=dict)
    """The last step's targets."""
    unmet: Container[str] = ()
    """The models that have no room for their minimum."""


def reconcile(
    wanted: Mapping[Placement, int], replicas: Sequence[Running], fleet: Fleet, hindrances: Hindrances | None = None
) -> Step:
    """`wanted` lists every placement, and `fleet` is without drained hosts."""
    hindrances = hindrances or Hindrances()
    occupancy, resting = Occupancy(replicas, fleet, hindrances.barred), hindrances.resting
    step = Step(close={node.key for node in hindrances.drained})
    rolling = {p for p, group in occupancy.of.items() if any(replica.outdated for replica in group)}
    counts = _with_room_to_roll(wanted, rolling - set(resting), fleet)
    by_pool: dict[str, dict[Placement, int]] = defaultdict(dict)
    short: dict[str, dict[Placement, int]] = defaultdict(dict)
    for placement, count in counts.items():
        group = occupancy.of[placement]
        staying = sum(replica.stays for replica in group)
        by_pool[placement.pool.name][placement] = count
        if placement in rolling:
            step.targets[placement] = min(count, sum(r.ready for r in group)) if placement in resting else count
            continue
        step.targets[placement] = min(count, staying) + len(group) - staying
        if count > staying and placement not in resting:
            short[placement.pool.name][placement] = count - staying
    for pool in short.keys() & fleet.keys():
        leaky = hindrances.closed is not None and any(
            node.pool.name == pool and node.key not in hindrances.closed for node in hindrances.drained
        )
        grant(pool, short[pool], occupancy, step, hindrances.asked, hindrances.closed, paused=leaky)
    for placement in rolling:
        if placement.pool.name not in short:
            step.close.update(hindrances.barred.get(placement, ()))  # Serve starts a roll's replicas unasked.
    steady = {placement: count for placement, count in counts.items() if placement not in rolling}
    _stop_surplus(steady, occupancy, step)
    _stop_replaced(steady, occupancy, hindrances, step)
    for pool in by_pool.keys() & fleet.keys():
        step.move.update(filter(None, [next_move(pool, by_pool[pool], {*resting, *rolling}, occupancy, step)]))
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


def _stop_surplus(counts: Mapping[Placement, int], occupancy: Occupancy, step: Step) -> None:
    arriving = {
        placement.model
        for placement, target in step.targets.items()
        if sum(replica.ready for replica in occupancy.of[placement]) < target or placement in step.due
    }
    for placement, count in counts.items():
        group = [replica for replica in occupancy.of[placement] if replica.stays and replica.id not in step.stop]
        # Those still starting go first, then those that share a host with a twin, then the least busy.
        twins = Counter(replica.node for replica in group)
        group.sort(key=lambda r: (r.ready, -twins[r.node], len(occupancy.on_node[r.node]), r.load))
        for replica in group[: max(0, len(group) - count)]:
            if not replica.ready:
                continue  # Serve itself cancels one that is starting, once the target is lower.
            if placement.model in arriving:
                step.targets[placement] += 1  # It serves until its replacement in another pool does.
            else:
                step.stop.add(replica.id)


def _stop_replaced(counts: Mapping[Placement, int], occupancy: Occupancy, hindrances: Hindrances, step: Step) -> None:
    """Those that move, or are on a drained host, stop as their replacements become ready."""
    lacking = [p for p, count in counts.items() if occupancy.settled(p) < count and p not in hindrances.resting]
    serving = {p.model for p in step.targets if occupancy.settled(p)}
    for placement, count in counts.items():
        going = [replica for replica in occupancy.of[placement] if not replica.stays and replica.id not in step.stop]
        if not going:
            continue
        going.sort(key=lambda r: (r.ready, r.load))
        needed = max(0, count - occupancy.settled(placement))
        elsewhere = any(p.model == placement.model and p is not placement for p in lacking)
        if going[0].drained and (elsewhere or (placement.model in hindrances.unmet and placement.model not in serving)):
            needed = len(going)
        elif going[0].stale and placement in step.crowded:
            needed = 0  # Its own cards are the only ones for its replacement.
        for position, replica in enumerate(going):
            if not replica.ready or position < len(going) - needed:
                step.stop.add(replica.id)
                step.targets[placement] -= 1
