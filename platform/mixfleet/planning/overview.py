"""Put what the planner knows into the status document."""

import time
from collections import Counter, defaultdict

from mixfleet.hardware.nvml import CardState
from mixfleet.planning.accounts import HISTORY_STEP_S, HISTORY_STEPS, Accounts
from mixfleet.planning.findings import problems, warnings
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.roster import KnownModel, KnownReplica
from mixfleet.planning.routes import Routes
from mixfleet.scheduling.capacity import LONGEST_WINDOW_S
from mixfleet.scheduling.health import SAMPLES_TO_JUDGE
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.routes import Route
from mixfleet.status import (
    CardStatus,
    DecisionStatus,
    FleetStatus,
    HostStatus,
    ModelStatus,
    PlacementStatus,
    PoolStatus,
    ReplicaStatus,
    TrafficStatus,
)
from mixfleet.telemetry.finished import Finished
from mixfleet.telemetry.statistics import percentile


def overview(ledger: Ledger, routes: Routes, accounts: Accounts, troubles: list[str], now: float) -> FleetStatus:
    roster = ledger.roster
    served = {name: known for name, known in roster.served().items() if name in routes.by_model}
    apps = {known.report.app for known in served.values()}
    deploying = {app: view for app, view in roster.apps.items() if view.status == "DEPLOYING"}
    # Serve waits without end for the gateway of a host that is away.
    building = [app for app, view in deploying.items() if app not in apps and not view.running.get("gateway")]
    downloads = ledger.downloads.unfinished()
    recent = defaultdict(list)
    for finished in accounts.traces.recent(60, time.time()):
        recent[finished.model].append(finished)
    return FleetStatus(
        nodes=list(ledger.hosts.nodes.values()),
        hosts=_hosts(ledger),
        downloads=downloads,
        pools=_pools(ledger, accounts),
        models=[
            _model(ledger, served[name], routes.by_model[name], _traffic(served[name], accounts, recent[name]), now)
            for name in sorted(served)
        ],
        deploying=building,
        updating=[app for app in deploying if app not in building],
        decisions=[
            DecisionStatus(now - d.at, d.model, d.placement, d.before, d.after, d.reason)
            for d in reversed(ledger.scaler.decisions)
        ],
        problems=[*troubles, *problems(ledger, accounts, served.values())],
        warnings=list(warnings(ledger, served.values())),
    )


def _hosts(ledger: Ledger) -> list[HostStatus]:
    hosts = ledger.hosts
    replicas = Counter(hosts.name_of(replica.report.node) for replica in ledger.roster.replicas.values())
    listening = (report.listens for report, _ in ledger.roster.gateways.values() if not report.closed)
    gateways = {hosts.name_of(listens[0]) for listens in listening if listens}
    up, shut = ({node.host for node in nodes.values()} for nodes in (hosts.nodes, hosts.shut))
    drivers = {node.host: node.driver for node in reversed(hosts.known)}
    return [
        HostStatus(
            name,
            "away" if name not in up else "up" if name not in shut else "draining" if replicas[name] else "drained",
            driver,
            replicas[name],
            name in gateways,
        )
        for name, driver in sorted(drivers.items())
    ]


def _pools(ledger: Ledger, accounts: Accounts) -> list[PoolStatus]:
    holders = defaultdict(list)
    for id, replica in ledger.roster.replicas.items():
        for card in replica.report.cards:
            holders[card].append(id)
    return [
        PoolStatus(
            name,
            sorted({node.host for node in site.nodes}),
            site.pool.memory_mib,
            site.described,
            [
                _card(card, node.host, holders[card], accounts.cards.get(card, CardState()))
                for node in site.nodes
                for card in node.cards
            ],
        )
        for name, site in ledger.hosts.fleet.items()
    ]


def _card(uuid: str, host: str, replicas: list[str], state: CardState) -> CardStatus:
    return CardStatus(uuid, host, replicas, state.used_mib, state.power_w, state.temperature_c)


def _traffic(known: KnownModel, accounts: Accounts, recent: list[Finished]) -> TrafficStatus:
    slo, history = known.report.settings.slo, accounts.history.get(known.report.model.name, {})
    last = int(time.time() // HISTORY_STEP_S)
    return TrafficStatus(
        slo.ttft_ms,
        slo.tpot_ms,
        percentile((1000 * f.first_token_s for f in recent if f.first_token_s is not None), 95),
        percentile((1000 * f.token_s for f in recent if f.token_s is not None), 95),
        HISTORY_STEP_S,
        [history.get(step, [0, 0]) for step in range(last - HISTORY_STEPS + 1, last + 1)],
    )


def _model(ledger: Ledger, known: KnownModel, route: Route, traffic: TrafficStatus, now: float) -> ModelStatus:
    model = known.report.model
    open = ledger.open_requests(model.name)
    placements = []
    for entry in model.entries:
        active = [
            p for p in entry if ledger.wanted_of(known, p) or ledger.replicas_of(known, p) or p.name in known.failures
        ]
        for placement in active or entry[:1]:
            replicas = ledger.replicas_of(known, placement)
            placements.append(
                PlacementStatus(
                    checkpoint=placement.checkpoint.source,
                    commit=placement.checkpoint.location.commit,
                    format=placement.format,
                    pool=placement.pool.name,
                    gpus=placement.gpus,
                    engine=placement.engine,
                    support=placement.support.level,
                    wanted=ledger.wanted_of(known, placement),
                    ready=sum(replica.serving for replica in replicas),
                    pending=pending(ledger, known, placement, now),
                    failing=bool((failure := known.failures.get(placement.name)) and failure.persistent),
                    replicas=[_replica(ledger, replica, open[replica.report.id]) for replica in replicas],
                )
            )
    rate = sum(ledger.scaler.meters[model.name].rates(now, LONGEST_WINDOW_S / 2).values())
    return ModelStatus(
        model.name,
        route.task,
        route.context,
        route.ready,
        ledger.waiting(model.name).total(),
        rate,
        placements,
        traffic,
        list(route.adapters),
        sorted({placement.pool.name for placement in model.placements}),
    )


def _replica(ledger: Ledger, replica: KnownReplica, requests: int) -> ReplicaStatus:
    report, measured = replica.report, replica.measured
    return ReplicaStatus(
        id=report.id,
        host=ledger.hosts.name_of(report.node),
        cards=list(report.cards),
        state="draining" if replica.leaving else report.state,
        for_s=report.state_s,
        requests=requests,
        engine_version=report.engine_version,
        kernels=list(report.kernels),
        unverified=list(report.unverified),
        degraded=replica.fault,
        cache_use=report.cache_use,
        setup=dict(report.setup),
        token_ms=1000 * measured.token_s if measured and measured.samples >= SAMPLES_TO_JUDGE else None,
    )


def pending(ledger: Ledger, known: KnownModel, placement: Placement, now: float) -> str | None:
    if failure := known.resting(placement.name, now):
        return "failed to start" if failure.lasting else f"failed; the next try is in {failure.retry_at - now:.0f} s"
    replicas = [replica for replica in ledger.replicas_of(known, placement) if not replica.leaving]
    if waiting := ledger.step.waiting.get(placement):
        return waiting
    if any(replica.report.version != known.report.version for replica in replicas):
        return "its engines are being replaced, one at a time"
    if len(replicas) < ledger.wanted_of(known, placement):
        return "waiting for Serve to start a replica"
    return None
