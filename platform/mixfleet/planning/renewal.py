"""Moving a host's replicas to another engine build."""

from mixfleet.engines.engine import Build
from mixfleet.errors import ConfigError
from mixfleet.planning.draining import awaited, residents
from mixfleet.planning.ledger import Ledger
from mixfleet.scheduling.occupancy import FreeCards, Running
from mixfleet.scheduling.placement import Placement
from mixfleet.status import HostWork


def uses_host_build(placement: Placement, engine: str) -> bool:
    """As opposed to a build that its config names."""
    return placement.engine == engine and not placement.engine_args.command


def renew(ledger: Ledger, host: str, engine: str, build: Build, afresh: bool, now: float) -> HostWork:
    """Have the host's replicas that run another build replaced. Says what is left, and how the build has failed."""
    nodes = {node.key: node.pool.name for node in ledger.hosts.nodes_of(host)}
    left, failures = [], []
    for known, placement, replica in residents(ledger, host):
        report = replica.report
        if uses_host_build(placement, engine) and afresh:
            replica.stale = (report.engine_command, report.engine_version) != (build.command, build.version)
        elif uses_host_build(placement, engine) and report.engine_command:
            # A running engine may word its version otherwise, and would then be replaced without end.
            replica.stale |= report.engine_command != build.command
        if replica.stale:
            left.append(awaited(ledger, known, placement, replica, now))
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
