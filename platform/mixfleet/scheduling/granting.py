"""Which new replicas to ask Serve for, and which nodes to close so that they start on the right hosts.

Serve cannot be told a host. So nothing is asked for until one has room and the wrong ones are closed,
and while a replica of several cards waits, smaller ones are held back from its pool.
"""

from collections.abc import Container, Mapping

from mixfleet.scheduling.occupancy import FreeCards, Occupancy, Running
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.step import Step


def grant(
    pool: str,
    short: Mapping[Placement, int],
    occupancy: Occupancy,
    step: Step,
    asked: Mapping[Placement, int],
    closed: Container[str] | None,
    paused: bool,
) -> None:
    """`short` says how many replicas each of the pool's placements lacks. While `paused`, no more are asked for."""
    before, free = occupancy.free_cards(pool), occupancy.free_cards(pool)
    taken: set[str] = set()
    first: Placement | None = None
    for placement in sorted(short, key=lambda p: -p.gpus):
        if first and max(placement.gpus, 1) < first.gpus:
            step.waiting[placement] = f"{first.model} takes its {first.gpus:g} cards first"
            step.crowded.add(placement)
            continue
        barred = occupancy.barred.get(placement, {})
        if barred.keys() >= free.keys():
            step.waiting[placement] = next(iter(barred.values()))
            step.due.add(placement)
            continue
        first = first or placement
        picks, right, at_once = _pick(placement, short[placement], occupancy, free, step.close)
        wrong = {node for node, cards in before.items() if picks and node not in right and cards.fits(placement.gpus)}
        if wrong & taken or step.close.intersection(picks[:at_once]):
            at_once = 0
        else:
            step.close |= wrong
            taken.update(picks[:at_once])
            at_once *= not paused and (closed is None or all(node in closed for node in wrong))
        # To take back what has been asked for could cancel a twin that is half loaded.
        granted = max(at_once, min(len(picks), asked.get(placement, 0) - step.targets[placement]))
        step.targets[placement] += granted
        if granted < len(picks):
            step.due.add(placement)
        if len(picks) < short[placement]:
            step.crowded.add(placement)
            cause = next((why for node, why in barred.items() if node in free and free[node].fits(placement.gpus)), "")
            step.waiting[placement] = cause or f"waiting for {placement.gpus:g} free card(s) in one host"
            if placement is first and placement.gpus > 1 and not any(r.moving for r in occupancy.of[placement]):
                _clear_a_host(placement, occupancy, step)


def _pick(
    placement: Placement, count: int, occupancy: Occupancy, free: Mapping[str, FreeCards], closing: Container[str]
) -> tuple[list[str], set[str], int]:
    """A node for each replica that has room, the nodes that suit the first, and how many may start with it."""
    twins, hosts = occupancy.twins[placement.model].copy(), occupancy.hosts
    renewing = {replica.node for replica in occupancy.of[placement] if replica.moving and replica.stale}
    picks: list[str] = []
    right: set[str] = set()
    at_once = 0
    while len(picks) < count and (nodes := occupancy.candidates(placement, free)):
        # A new engine build is tried on its own host. Otherwise a model spreads.
        rank = {node: (node not in renewing, twins[hosts[node]]) for node in nodes}
        lowest = min(rank.values())
        best = [node for node in nodes if rank[node] == lowest]
        right = right or set(best)
        at_once += at_once == len(picks) and right.issuperset(best)
        picks.append(node := min(best, key=lambda node: (node in closing, -free[node].whole)))
        free[node].take(placement.gpus)
        twins[hosts[node]] += 1
    return picks, right, at_once


def _clear_a_host(placement: Placement, occupancy: Occupancy, step: Step) -> None:
    """Stop smaller replicas in the host where that costs least. They start again once this one is placed."""
    best: list[Running] | None = None
    for node in occupancy.fleet[placement.pool.name].nodes:
        if node.key in occupancy.barred.get(placement, {}):
            continue
        everyone = occupancy.on_node[node.key]
        here = [replica for replica in everyone if replica.placement and not replica.leaving]
        movable = sorted((r for r in here if r.gpus < placement.gpus), key=lambda r: (r.ready, r.load, r.cards))
        for count in range(len(movable) + 1):
            if FreeCards(node, [r for r in here if r not in movable[:count]]).whole >= placement.gpus:
                if count == 0 and len(here) == len(everyone):
                    break  # This host's room has just been granted to another replica.
                best = movable[:count] if best is None or count < len(best) else best
                break
    for replica in best or ():
        if replica.placement:
            step.stop.add(replica.id)
            step.targets[replica.placement] = max(0, step.targets[replica.placement] - 1)
