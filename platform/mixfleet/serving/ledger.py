"""The planner's reasoning: from what has been reported to replica counts and routes. It does not touch Ray."""

import uuid
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import median

from mixfleet.engines.kinds import ENGINES
from mixfleet.hardware.pools import Node
from mixfleet.scheduling.capacity import Performance, typical_speed
from mixfleet.scheduling.fleet import Fleet, Site, fleet_of
from mixfleet.scheduling.health import Record, degradation
from mixfleet.scheduling.minimums import Claim
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.reconcile import Running, Step, reconcile
from mixfleet.scheduling.routes import Endpoint, Load, Route
from mixfleet.scheduling.scaling import Scaler
from mixfleet.scheduling.sizing import Need
from mixfleet.scheduling.speed import data_sheet_speed
from mixfleet.serving.records import Records, settings_digest
from mixfleet.serving.reports import Briefing, Deployment, GatewayReport, Orders, ReplicaReport, Target
from mixfleet.serving.roster import KnownModel, KnownReplica, Roster

# A new planner waits this long for those that are running to report, before it acts without them.
_SETTLE_S = 6
_STARVED_S = 3


class Ledger:
    def __init__(self, records: Records, now: float) -> None:
        self.roster = Roster()
        self.records = records
        self.scaler = Scaler()
        self.fleet: Fleet = {}
        self.nodes: dict[str, Node] = {}
        self.settled = False
        self.wanted: dict[Deployment, int] = {}
        self.unmet: dict[str, str] = {}
        self.step = Step()
        self.routes: dict[str, Route] = {}
        self.routes_version = ""
        self._unheard: frozenset[str] = frozenset()
        self._usable: dict[str, Model] = {}
        self._born = now
        self._by_deployment: dict[Deployment, list[KnownReplica]] = {}
        self._targets: dict[Deployment, int] = {}
        self._start_s: dict[Deployment, float] = {}
        self._starved_since: dict[tuple[str, str], float] = {}
        self._strangers: dict[str, float] = {}

    def see_nodes(self, nodes: list[Node]) -> None:
        arrived = {node.pool.name for node in nodes if node.key not in self.nodes}
        self.nodes, self.fleet = {node.key: node for node in nodes}, fleet_of(nodes)
        for model in self.roster.models.values():
            # A host that has just joined may be the one that was repaired.
            for placement in model.report.model.placements:
                if placement.pool.name in arrived:
                    model.failures.pop(placement.name, None)

    def host_of(self, node: str) -> str:
        return self.nodes[node].host if node in self.nodes else "a lost host"

    def replicas_of(self, model: KnownModel, placement: Placement) -> list[KnownReplica]:
        return self._by_deployment.get((model.report.app, placement.name), [])

    def wanted_of(self, model: KnownModel, placement: Placement) -> int:
        return self.wanted.get((model.report.app, placement.name), 0)

    def orders_for(self, report: ReplicaReport, now: float) -> Orders:
        self.roster.hear_replica(report, now)
        replica, model = self.roster.replicas.get(report.id), self.roster.models.get(report.deployment[0])
        failure = model.resting(report.deployment[1], now) if model and model.report.version == report.version else None
        return Orders(
            bool(replica and replica.told_to_stop),
            bool(failure and not failure.lasting),
            failure.reason if failure and failure.lasting else None,
        )

    def hear_gateway(self, report: GatewayReport, now: float) -> None:
        self.roster.hear_gateway(report, now)
        for name, router in report.routers.items():
            self.scaler.meters[name].add(router.demand, now)

    def briefing(self, report: GatewayReport) -> Briefing:
        routes = {name: route for name, route in self.routes.items() if report.only in (None, name)}
        others = {}
        for name in routes:
            busy = [router for router in self.roster.routers(name, but=report.id) if router.loads or router.demand]
            loads: dict[str, Load] = defaultdict(Load)
            for router in busy:
                for id, load in router.loads.items():
                    loads[id] = Load(*map(sum, zip(loads[id], load, strict=True)))
            if busy:
                others[name] = dict(loads), len(busy)
        if self.routes_version in ("", report.routes_version) or (report.only and not routes):
            return Briefing(report.routes_version, None, others)
        return Briefing(self.routes_version, routes, others, self._unheard)

    def targets(self, running: Mapping[Deployment, frozenset[str]], now: float) -> dict[Deployment, Target]:
        """A deployment with no target keeps its count."""
        roster, answer = self.roster, {}
        unknown = set().union(*running.values()) - roster.replicas.keys() - roster.ended.keys()
        self._strangers = {id: self._strangers.get(id, now) for id in unknown}
        for deployment, ids in running.items():
            roster.hear_serve(deployment, ids, now)
            if deployment in self._targets and all(now - self._strangers[id] > _SETTLE_S for id in ids & unknown):
                leaving = (id for id in ids if id in roster.replicas and roster.replicas[id].told_to_stop)
                answer[deployment] = Target(self._targets[deployment], frozenset(leaving) | (ids & roster.ended.keys()))
        return answer

    def think(self, now: float) -> None:
        roster = self.roster
        roster.expire(now)
        self.settled = self.settled or roster.everyone_has_reported() or now - self._born > _SETTLE_S
        if not self.settled:
            return
        self._by_deployment = defaultdict(list)
        for replica in roster.replicas.values():
            self._by_deployment[replica.report.deployment].append(replica)
        served = roster.served()
        self._size(served, now)
        self._act(served, now)
        routes = {name: self._route(model, now) for name, model in served.items()}
        unheard = frozenset(
            app for app, view in roster.apps.items() if app not in roster.models and view.may_be_a_model
        )
        if (routes, unheard) != (self.routes, self._unheard) or not self.routes_version:
            self.routes, self._unheard, self.routes_version = routes, unheard, uuid.uuid4().hex

    def judge_speeds(self) -> None:
        for model in self.roster.models.values():
            for placement in model.report.model.placements:
                twins = [r for r in self.replicas_of(model, placement) if r.measured]
                for replica in twins:
                    assert replica.measured
                    node = self.nodes.get(replica.report.node)
                    setup = {
                        "driver": node.driver if node else None,
                        "engine version": replica.report.engine_version,
                    }
                    now = Record(replica.measured, setup | {"engine settings": settings_digest(placement)})
                    others = [twin.measured for twin in twins[:16] if twin is not replica and twin.measured]
                    replica.degraded = degradation(now, others, self.records.get(placement))
                    if (
                        not replica.degraded
                        and not replica.report.degraded
                        and replica.report.version == model.report.version
                    ):
                        self.records.offer(placement, now)

    def waiting(self, model: str) -> Counter[str | None]:
        return sum((Counter(router.waiting) for router in self.roster.routers(model)), Counter())

    def open_requests(self, model: str) -> Counter[str]:
        loads = (Counter({id: int(load.requests) for id, load in r.loads.items()}) for r in self.roster.routers(model))
        return sum(loads, Counter())

    def _performance(self, model: KnownModel, placement: Placement) -> Performance:
        replicas, record = self.replicas_of(model, placement), self.records.get(placement)
        learned = typical_speed(r.measured for r in replicas if r.measured) or (
            record.measured.speed if record else None
        )
        deployment = (model.report.app, placement.name)
        if starts := [r.report.start_s for r in replicas if r.report.start_s is not None]:
            self._start_s[deployment] = median(starts)
        siblings = [seconds for (app, _), seconds in self._start_s.items() if app == model.report.app]
        return Performance(
            learned or data_sheet_speed(placement),
            ENGINES[placement.engine].most_running(placement),
            next((r.report.cache_tokens for r in replicas if r.report.cache_tokens), None)
            or placement.layout.cache_tokens(placement.context),
            self._start_s.get(deployment, max(siblings, default=60)),
            measured=learned is not None,
        )

    def _size(self, served: Mapping[str, KnownModel], now: float) -> None:
        needs, self._usable = [], {}
        before: dict[Placement, int] = {}
        for name, known in served.items():
            model = known.report.model
            staying = {p: sum(not r.leaving for r in self.replicas_of(known, p)) for p in model.placements}
            resting = {p: failure for p in model.placements if (failure := known.resting(p.name, now))}
            before |= {p: self.wanted.get((known.report.app, p.name), staying[p]) for p in model.placements}
            # Where a checkpoint cannot start at all, its next pool gets a try.
            dead = {p: failure.lasting for p, failure in resting.items() if failure.lasting and not staying[p]}
            lost = {p.entry for p, lasting in dead.items() if lasting == "anywhere"}
            usable = tuple(p for p in model.placements if p not in dead and p.entry not in lost)
            model = self._usable[name] = replace(model, placements=usable or tuple(dead)).on(self.fleet)
            performance = {p: self._performance(known, p) for p in model.placements}
            open = self.open_requests(name).total()
            needs.append(Need(model, known.report.settings, performance, self.waiting(name), open, resting))
        allocation = self.scaler.decide(needs, before, self.fleet, now)
        self.unmet = allocation.unmet
        self.wanted = {(served[p.model].report.app, p.name): allocation.counts.get(p, 0) for p in before}
        for name in self.scaler.meters.keys() - served.keys():
            del self.scaler.meters[name]

    def _act(self, served: Mapping[str, KnownModel], now: float) -> None:
        apps = {model.report.app: model for model in served.values()}
        open = sum((self.open_requests(name) for name in served), Counter[str]())
        running = []
        for id, replica in self.roster.replicas.items():
            report = replica.report
            model = apps.get(report.deployment[0])
            running.append(
                Running(
                    id=id,
                    placement=model.placement(report.deployment[1]) if model else None,
                    node=report.node,
                    cards=report.cards,
                    gpus=report.gpus,
                    ready=report.state == "ready",
                    leaving=replica.leaving,
                    outdated=bool(model and model.report.version != report.version),
                    load=-1 if replica.degraded else open[id],
                )
            )
        placements = {p: app for app, model in apps.items() for p in model.report.model.placements}
        wanted = {p: self.wanted[app, p.name] for p, app in placements.items()}
        resting = [p for p, app in placements.items() if apps[app].resting(p.name, now)]
        self.step = reconcile(wanted, running, self.fleet, resting)
        self._targets = {(placements[p], p.name): target for p, target in self.step.targets.items()}
        for id in self.step.stop:
            self.roster.replicas[id].told_to_stop = True

    def _route(self, known: KnownModel, now: float) -> Route:
        model, settings = known.report.model, known.report.settings
        serving = {p: [r for r in self.replicas_of(known, p) if r.serving] for p in model.placements}
        formats = tuple(dict.fromkeys(placement.format for placement in model.placements))
        ready = tuple((p, len(replicas)) for p, replicas in serving.items() if replicas)
        claim = Claim(self._usable[model.name], settings.replicas)
        return Route(
            model=model.name,
            task=model.placements[0].task,
            context=model.placements[0].context,
            formats=formats,
            endpoints=tuple(self._endpoint(known, p, r) for p, replicas in serving.items() for r in replicas),
            settings=settings,
            ready=claim.meets_min(ready),
            hopeless={format: why for format in formats if (why := self._hopeless(known, format, now))},
            adapters=tuple(adapter.name for adapter in model.placements[0].adapters),
            media_domains=tuple(sorted(set.intersection(*map(_media_domains, model.placements)))),
            local_media=all(p.engine_args.args.get("allowed-local-media-path") for p in model.placements),
            app=known.report.app,
            created=int(known.report.began),
        )

    def _endpoint(self, model: KnownModel, placement: Placement, replica: KnownReplica) -> Endpoint:
        if replica.endpoint is None:
            report, does = replica.report, self._performance(model, placement)
            replica.endpoint = Endpoint(
                id=report.id,
                format=placement.format,
                pool=placement.pool.name,
                speed=replica.measured.speed if replica.measured else does.speed,
                most_running=does.most_running,
                cache_tokens=report.cache_tokens or does.cache_tokens,
                entry=zlib.crc32(repr((placement.checkpoint.location, placement.checkpoint.weight_files)).encode()),
                address=report.address,
                secret=report.secret,
                metered=bool(report.cards) and not self.fleet.get(placement.pool.name, Site(placement.pool)).described,
                engine=placement.engine,
                ignores=ENGINES[placement.engine].ignores,
            )
        return replica.endpoint

    def _hopeless(self, known: KnownModel, format: str, now: float) -> str | None:
        """Why a request for this format should be refused, and not kept waiting."""
        name, app = known.report.model.name, known.report.app
        placements = [p for p in known.report.model.placements if p.format == format]
        if any(r.serving for p in placements for r in self.replicas_of(known, p)):
            return None
        failures = {p: failure for p in placements if (failure := known.resting(p.name, now))}
        failures = {p: f for p, f in failures.items() if f.persistent}
        wanted = [p for p in placements if self.wanted[app, p.name]]
        if failures and all(p in failures for p in wanted):
            return next(iter(failures.values())).reason
        waiting = self.waiting(name)
        others = any(self.wanted[app, p.name] for p in known.report.model.placements)
        if wanted or not (waiting[format] or (waiting[None] and not others)):
            self._starved_since.pop((name, format), None)
            return None
        if now - self._starved_since.setdefault((name, format), now) < _STARVED_S:
            return None
        return self.unmet.get(name) or f"no card is free for its {format} checkpoint, or `replicas.max` forbids one"


def _media_domains(placement: Placement) -> set[str]:
    domains = placement.engine_args.args.get("allowed-media-domains") or []
    return set(map(str, domains if isinstance(domains, list) else [domains]))
