"""Emptying a host."""

from collections.abc import Iterator
from dataclasses import replace

from mixfleet.planning.ledger import Ledger
from mixfleet.planning.overview import pending
from mixfleet.planning.roster import KnownModel, KnownReplica
from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.minimums import Claim, hold_minimums
from mixfleet.scheduling.placement import Placement
from mixfleet.status import HostWork

Resident = tuple[KnownModel, Placement, KnownReplica]


def residents(ledger: Ledger, host: str) -> Iterator[Resident]:
    nodes = {node.key for node in ledger.hosts.nodes_of(host)}
    for known in ledger.roster.served().values():
        for placement in known.report.model.placements:
            for replica in ledger.replicas_of(known, placement):
                if replica.report.node in nodes:
                    yield known, placement, replica


def draining(ledger: Ledger, host: str, force: bool, now: float) -> HostWork:
    """What is left on a host that is drained, or would be. `force` stops what has nowhere to go."""
    risks, homeless = [], _homeless(ledger, host)
    for known, placement, replica in residents(ledger, host):
        name, failure = known.report.model.name, known.failures.get(placement.name)
        if replica.leaving:
            continue
        if name in homeless:
            risks.append(f"{name}: this is its last replica, and no other host has room for one")
        elif (
            failure
            and failure.persistent
            and replica.report.node in ledger.hosts.shut
            and ledger.wanted_of(known, placement)
        ):
            risks.append(f"{name}: its replacement does not start ({failure.reason})")
        else:
            continue
        replica.told_to_stop = force
    nodes = {node.key for node in ledger.hosts.nodes_of(host)}
    waits = {
        replica.report.id: awaited(ledger, known, p, replica, now) for known, p, replica in residents(ledger, host)
    }
    left = [
        waits.get(id, f"{replica.report.deployment[0]}: replica {id} is ending")
        for id, replica in ledger.roster.replicas.items()
        if replica.report.node in nodes
    ]
    return HostWork(left, list(dict.fromkeys(risks)))


def _homeless(ledger: Ledger, host: str) -> set[str]:
    """The models that would have no replica without this host."""
    rest = fleet_of(node for site in ledger.hosts.open.values() for node in site.nodes if node.host != host)
    keys = {node.key for site in rest.values() for node in site.nodes}
    here = {known.report.model.name for known, _, replica in residents(ledger, host) if replica.serving}
    claims = []
    for name, known in ledger.roster.served().items():
        model, bounds = known.report.model, known.report.settings.replicas
        running = {
            p: sum(r.report.node in keys for r in ledger.replicas_of(known, p) if not r.leaving)
            for p in model.placements
        }
        usable = tuple(p for p in model.placements if running[p] or _may_start(ledger, known, p, keys))
        if name in here and bounds.min == 0:
            bounds = bounds.model_copy(update={"min": 1})
        if usable:
            claims.append(Claim(replace(model, placements=usable), bounds, {p: n for p, n in running.items() if n}))
    return here - {placement.model for placement, count in hold_minimums(claims, rest).counts.items() if count}


def _may_start(ledger: Ledger, known: KnownModel, placement: Placement, nodes: set[str]) -> bool:
    site, faults = ledger.hosts.open.get(placement.pool.name), ledger.faults_of(known, placement)
    return site is not None and any(node.key in nodes and node.key not in faults for node in site.nodes)


def awaited(ledger: Ledger, known: KnownModel, placement: Placement, replica: KnownReplica, now: float) -> str:
    name, id = known.report.model.name, replica.report.id
    if replica.leaving:
        return f"{name}: replica {id} is finishing its requests"
    why = pending(ledger, known, placement, now)
    return f"{name}: replica {id} serves until its replacement does" + (f" ({why})" if why else "")
