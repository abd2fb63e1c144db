"""Put what the planner knows into the status document."""

from collections import defaultdict
from collections.abc import Iterator

from mixfleet.hardware.drivers import differing_drivers
from mixfleet.scheduling.capacity import LONGEST_WINDOW_S
from mixfleet.scheduling.health import SAMPLES_TO_JUDGE, below_data_sheet
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.speed import data_sheet_speed
from mixfleet.serving.ledger import Ledger
from mixfleet.serving.roster import KnownModel, KnownReplica
from mixfleet.status import (
    CardStatus,
    DecisionStatus,
    FleetStatus,
    ModelStatus,
    PlacementStatus,
    PoolStatus,
    ReplicaStatus,
)


def overview(ledger: Ledger, now: float) -> FleetStatus:
    roster = ledger.roster
    served = {name: known for name, known in roster.served().items() if name in ledger.routes}
    apps = {known.report.app for known in served.values()}
    building = [app for app, view in roster.apps.items() if view.status == "DEPLOYING" and app not in apps]
    return FleetStatus(
        nodes=list(ledger.nodes.values()),
        pools=_pools(ledger),
        models=[_model(ledger, served[name], now) for name in sorted(served)],
        deploying=building if ledger.settled else ["the planner"],
        decisions=[
            DecisionStatus(now - d.at, d.model, d.placement, d.before, d.after, d.reason)
            for d in reversed(ledger.scaler.decisions)
        ],
        problems=[
            *_fleet_problems(ledger),
            *(p for known in served.values() for p in _problems(ledger, known, now)),
        ],
        warnings=[
            *differing_drivers({node.host: node.driver for node in ledger.nodes.values()}),
            *(warning for known in served.values() for warning in _warnings(ledger, known)),
        ],
    )


def _pools(ledger: Ledger) -> list[PoolStatus]:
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
            [CardStatus(card, node.host, holders[card]) for node in site.nodes for card in node.cards],
        )
        for name, site in ledger.fleet.items()
    ]


def _model(ledger: Ledger, known: KnownModel, now: float) -> ModelStatus:
    model = known.report.model
    route, open = ledger.routes[model.name], ledger.open_requests(model.name)
    placements = []
    for entry in model.entries:
        active = [
            p
            for p in entry
            if ledger.wanted.get((known.report.app, p.name)) or ledger.replicas_of(known, p) or p.name in known.failures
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
                    wanted=ledger.wanted.get((known.report.app, placement.name), 0),
                    ready=sum(replica.serving for replica in replicas),
                    pending=_pending(ledger, known, placement, now),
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
    )


def _host(ledger: Ledger, node: str) -> str:
    return ledger.nodes[node].host if node in ledger.nodes else "a lost host"


def _degraded(replica: KnownReplica) -> str | None:
    return "; ".join(filter(None, (*replica.report.degraded, replica.degraded))) or None


def _replica(ledger: Ledger, replica: KnownReplica, requests: int) -> ReplicaStatus:
    report, measured = replica.report, replica.measured
    return ReplicaStatus(
        id=report.id,
        host=_host(ledger, report.node),
        cards=list(report.cards),
        state="draining" if replica.leaving else report.state,
        for_s=report.state_s,
        requests=requests,
        engine_version=report.engine_version,
        kernels=list(report.kernels),
        unverified=list(report.unverified),
        degraded=_degraded(replica),
        token_ms=1000 * measured.token_s if measured and measured.samples >= SAMPLES_TO_JUDGE else None,
    )


def _pending(ledger: Ledger, known: KnownModel, placement: Placement, now: float) -> str | None:
    if failure := known.resting(placement.name, now):
        return "failed to start" if failure.lasting else f"failed; the next try is in {failure.retry_at - now:.0f} s"
    replicas = [replica for replica in ledger.replicas_of(known, placement) if not replica.leaving]
    if any(replica.report.version != known.report.version for replica in replicas):
        return "its engines are being replaced, one at a time"
    if len(replicas) < ledger.wanted.get((known.report.app, placement.name), 0):
        return ledger.step.waiting.get(placement, "waiting for Serve to start a replica")
    return None


def _fleet_problems(ledger: Ledger) -> Iterator[str]:
    roster = ledger.roster
    if ledger.records.problem:
        yield ledger.records.problem
    for app, view in roster.apps.items():
        if view.status in ("DEPLOY_FAILED", "UNHEALTHY") and not (app in roster.models and view.running):
            lines = view.message.strip().splitlines() or [view.status]
            said = lines[-1] if "Traceback" in view.message else "\n".join(lines)
            stays = (
                " What was running stays up, and does not scale until this is fixed." if app in roster.models else ""
            )
            yield f"Application {app} did not deploy. {said}{stays}"
    served = roster.served()
    for app, known in roster.models.items():
        if (holder := served[known.report.model.name]) is not known:
            yield f"Applications {holder.report.app} and {app} both serve `{known.report.model.name}`. Rename one."


def _problems(ledger: Ledger, known: KnownModel, now: float) -> Iterator[str]:
    model = known.report.model
    if known.report.problem:
        yield known.report.problem
    if model.name in ledger.unmet:
        yield f"{model.name}: {ledger.unmet[model.name]}."
    for placement in model.placements:
        replicas = ledger.replicas_of(known, placement)
        current = sum(r.serving and r.report.version == known.report.version for r in replicas)
        failure = known.failures.get(placement.name)
        if failure and (failure.lasting or current < ledger.wanted.get((known.report.app, placement.name), 0)):
            yield f"{model.name}: {placement.name} failed on {_host(ledger, failure.node)}: {failure.reason}."
        for replica in replicas:
            if reason := _degraded(replica):
                host = _host(ledger, replica.report.node)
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
