"""Pick a healthy replica to replace: for its host's new engine build, or to spread its model over hosts."""

from collections.abc import Container, Mapping, Sequence

from mixfleet.scheduling.occupancy import FreeCards, Occupancy, Running
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.step import Step


def next_move(
    pool: str, counts: Mapping[Placement, int], held: Container[Placement], occupancy: Occupancy, step: Step
) -> str | None:
    """One at a time in a pool, and only while nothing else there starts or stops. `counts` are the pool's."""
    here = [replica for node in occupancy.fleet[pool].nodes for replica in occupancy.on_node[node.key]]
    free = occupancy.free_cards(pool)
    for replica in here:
        if replica.moving and not replica.leaving and (placement := replica.placement):
            replaced = sum(other.stays for other in occupancy.of[placement]) >= counts[placement]
            if replaced or (placement not in held and _worth_it(replica, occupancy, free)):
                return replica.id
    if not _quiet(here, counts, occupancy, step):
        return None
    movable = (r for r in here if r.placement and r.placement not in held and _worth_it(r, occupancy, free))
    # The youngest has the least in its cache. It has often only stood in for one on a host that was away.
    chosen = min(movable, key=lambda r: (not r.stale, r.age_s, r.id), default=None)
    return chosen.id if chosen else None


def _quiet(here: Sequence[Running], counts: Mapping[Placement, int], occupancy: Occupancy, step: Step) -> bool:
    return all(r.ready and r.stays and not r.outdated and r.id not in step.stop for r in here) and all(
        step.targets[p] == occupancy.settled(p) and p not in step.due for p in counts
    )


def _worth_it(replica: Running, occupancy: Occupancy, free: Mapping[str, FreeCards]) -> bool:
    assert replica.placement
    if replica.stale:
        return replica.node not in occupancy.barred.get(replica.placement, {})
    twins, hosts = occupancy.twins[replica.placement.model], occupancy.hosts
    others = twins[hosts[replica.node]] - replica.stays
    return others > 0 and any(twins[hosts[node]] < others for node in occupancy.candidates(replica.placement, free))
