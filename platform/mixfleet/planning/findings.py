"""What `status` tells the operator is wrong, or worth knowing."""

from collections import Counter
from collections.abc import Iterable, Iterator

from mixfleet.cluster.serve_api import last_words
from mixfleet.hardware.drivers import differing_drivers
from mixfleet.hardware.nvml import CardState
from mixfleet.planning.accounts import Accounts
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.replan import hints
from mixfleet.planning.roster import KnownModel
from mixfleet.scheduling.health import below_data_sheet
from mixfleet.scheduling.speed import data_sheet_speed
from mixfleet.state import release


def problems(ledger: Ledger, accounts: Accounts, models: Iterable[KnownModel]) -> Iterator[str]:
    yield from _fleet_problems(ledger, accounts)
    for known in models:
        yield from _problems(ledger, known)


def warnings(ledger: Ledger, models: Iterable[KnownModel]) -> Iterator[str]:
    yield from differing_drivers({node.host: node.driver for node in ledger.hosts.nodes.values()})
    up = {node.host for node in ledger.hosts.nodes.values()}
    for host in sorted({node.host for node in ledger.hosts.known} - up):
        if not ledger.hosts.is_drained(host):
            yield f"{host} is away. If it is gone for good, `mixfleet drain {host}` ends this warning."
    for known in models:
        yield from hints(known, ledger.hosts.fleet)
        yield from _warnings(ledger, known)


def _fleet_problems(ledger: Ledger, accounts: Accounts) -> Iterator[str]:
    roster = ledger.roster
    yield from filter(None, (ledger.records.memory.problem, ledger.hosts.memory.problem, accounts.problem))
    for host in sorted({node.host for node in ledger.hosts.nodes.values() if node.release not in (None, release())}):
        yield f"{host} runs another mixfleet than the head. Install the same on both, and restart their nodes."
    twins = Counter(
        (host, pool) for host, pool, _ in {(n.host, n.pool.name, n.cards) for n in ledger.hosts.nodes.values()}
    )
    for host in sorted({host for (host, _), count in twins.items() if count > 1}):
        yield f"Several hosts are called {host}, and are taken for one. Start all but one with `mixfleet node --name`."
    for node in ledger.hosts.nodes.values():
        for card in node.cards:
            if causes := accounts.cards.get(card, CardState()).throttled_by:
                yield f"{node.host}: card {card} is throttled by {' and '.join(causes)}. Check its cooling and power."
    for app, view in roster.apps.items():
        if view.status in ("DEPLOY_FAILED", "UNHEALTHY") and not (app in roster.models and view.running):
            said = last_words(view.message) or view.status
            stays = (
                " What was running stays up, and does not scale until this is fixed." if app in roster.models else ""
            )
            yield f"Application {app} did not deploy. {said}{stays}"
    served = roster.served()
    for app, known in roster.models.items():
        if (holder := served[known.report.model.name]) is not known:
            yield f"Applications {holder.report.app} and {app} both serve `{known.report.model.name}`. Rename one."


def _problems(ledger: Ledger, known: KnownModel) -> Iterator[str]:
    model = known.report.model
    if known.report.problem:
        yield known.report.problem
    yield from model.absences(ledger.hosts.fleet)
    if model.name in ledger.unmet:
        yield f"{model.name}: {ledger.unmet[model.name]}."
    for placement in model.placements:
        replicas = ledger.replicas_of(known, placement)
        current = sum(r.serving and r.report.version == known.report.version for r in replicas)
        failure = known.failures.get(placement.name)
        faults = ledger.faults_of(known, placement)
        if failure and (failure.lasting or current < ledger.wanted_of(known, placement)):
            faults[failure.node] = failure.reason
        for node, why in faults.items():
            yield f"{model.name}: {placement.name} failed on {ledger.hosts.name_of(node)}: {why}."
        for replica in replicas:
            if reason := replica.fault:
                host = ledger.hosts.name_of(replica.report.node)
                yield f"{model.name}: replica {replica.report.id} on {host} is degraded: {reason}."
    if any(router.out_of_reach for router in ledger.roster.routers(model.name)):
        yield (
            f"{model.name}: its limits are out of reach even on idle replicas, so requests are not held back "
            "for them. Raise `slo`, or use faster cards or a smaller format."
        )


def _warnings(ledger: Ledger, known: KnownModel) -> Iterator[str]:
    model = known.report.model
    yield from model.warnings
    placed = {placement.checkpoint.source for placement in model.placements}
    unplaced = {r.checkpoint: r for r in reversed(model.rejected) if r.checkpoint not in placed}
    for rejection in unplaced.values():
        yield f"{model.name}: {rejection.checkpoint} is not served. On {rejection.pool}: {rejection.reason}."
    for placement in model.placements:
        replicas = ledger.replicas_of(known, placement)
        if replicas and placement.caveat:
            yield f"{model.name}: {placement.caveat}."
        for replica in replicas:
            if (
                replica.measured
                and not placement.pool.is_cpu
                and (slow := below_data_sheet(replica.measured, data_sheet_speed(placement)))
            ):
                yield f"{model.name}: on replica {replica.report.id}, {slow}."
