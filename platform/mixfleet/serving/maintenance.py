"""Emptying a host, and moving its replicas to another engine build."""

from collections.abc import Iterator
from dataclasses import replace

from mixfleet.engines.engine import Build
from mixfleet.errors import ConfigError
from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.minimums import Claim, hold_minimums
from mixfleet.scheduling.occupancy import FreeCards, Running
from mixfleet.scheduling.placement import Placement
from mixfleet.serving.ledger import Ledger
from mixfleet.serving.overview import pending
from mixfleet.serving.roster import KnownModel, KnownReplica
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
    waits = {replica.report.id: _wait(ledger, known, p, replica, now) for known, p, replica in residents(ledger, host)}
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
    site, obstacles = (
        ledger.hosts.open.get(placement.pool.name),
        ledger.obstacles.get((known.report.app, placement.name)),
    )
    faults = obstacles.faults if obstacles else {}
    return bool(site) and any(node.key in nodes and node.key not in faults for node in (site.nodes if site else ()))


def _wait(ledger: Ledger, known: KnownModel, placement: Placement, replica: KnownReplica, now: float) -> str:
    name, id = known.report.model.name, replica.report.id
    if replica.leaving:
        return f"{name}: replica {id} is finishing its requests"
    why = pending(ledger, known, placement, now)
    return f"{name}: replica {id} serves until its replacement does" + (f" ({why})" if why else "")


def uses_host_build(placement: Placement, engine: str) -> bool:
    """As opposed to a build that its config names."""
    return placement.engine == engine and not placement.engine_args.command


def renew(ledger: Ledger, host: str, engine: str, build: Build, afresh: bool, now: float) -> HostWork:
    """Have the host's replicas that run another build replaced. Says what is left, and how the build has failed."""
    nodes = {node.key: node.pool.name for node in ledger.hosts.nodes_of(host)}
    left, failures = [], []
    for known, placement, replica in residents(ledger, host):
        report = replica.report
        if uses_host_build(placement, engine) and report.start_s is not None:
            replica.stale = (report.engine_command, report.engine_version) != (build.command, build.version)
        if replica.stale:
            left.append(_wait(ledger, known, placement, replica, now))
    for name, known in ledger.roster.served().items():
        if afresh:
            known.forgive(nodes)
        for placement in known.report.model.placements:
            if not uses_host_build(placement, engine) or placement.pool.name not in nodes.values():
                continue
            failure = known.failures.get(placement.name)
            causes = [why for (p, node), why in known.faults.items() if p == placement.name and node in nodes]
            if failure and failure.node in nodes and failure.lasting != "on this host":
                causes.append(failure.reason)
            failures += [f"{name}: {cause}" for cause in causes[:1]]
            ready = sum(replica.serving for replica in ledger.replicas_of(known, placement))
            if ready < ledger.step.targets.get(placement, 0) or placement in ledger.step.due:
                left.append(f"{name}: a replica is starting")
    return HostWork(left, failures)


def check_turn(ledger: Ledger, host: str) -> None:
    for replica in ledger.roster.replicas.values():
        if replica.stale and (other := ledger.hosts.name_of(replica.report.node)) != host:
            raise ConfigError(f"{other} is still changing its engine. Wait for it, since hosts go one at a time.")


def interrupted(ledger: Ledger, host: str, engine: str) -> list[str]:
    """The models whose only replica would have to stop before its replacement could start."""
    names = []
    for known, placement, _ in residents(ledger, host):
        model, site = known.report.model, ledger.hosts.open.get(placement.pool.name)
        if (
            site
            and uses_host_build(placement, engine)
            and sum(r.serving for p in model.placements for r in ledger.replicas_of(known, p)) == 1
        ):
            reports = [replica.report for replica in ledger.roster.replicas.values()]
            used = {
                n: [Running(r.id, None, r.node, r.cards, r.gpus) for r in reports if r.node == n.key]
                for n in site.nodes
            }
            if not any(FreeCards(node, running).fits(placement.gpus) for node, running in used.items()):
                names.append(model.name)
    return names
