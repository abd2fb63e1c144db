"""The planner's reasoning: from what has been reported to replica counts. It does not touch Ray."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import median

from mixfleet.engines.kinds import ENGINES
from mixfleet.hardware.pools import Node
from mixfleet.planning.downloads import Downloads
from mixfleet.planning.hosts import Hosts
from mixfleet.planning.obstacles import Obstacles, find_obstacles
from mixfleet.planning.records import Records
from mixfleet.planning.reports import Deployment, GatewayReport, Orders, ReplicaReport, Target
from mixfleet.planning.roster import KnownModel, KnownReplica, Roster
from mixfleet.scheduling.capacity import Performance, typical_speed
from mixfleet.scheduling.occupancy import Running
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.reconcile import Hindrances, reconcile
from mixfleet.scheduling.scaling import Scaler
from mixfleet.scheduling.sizing import Need
from mixfleet.scheduling.speed import data_sheet_speed
from mixfleet.scheduling.step import Step

# A new planner waits this long for those that are running to report, before it acts without them.
_SETTLE_S = 6


class Ledger:
    def __init__(self, records: Records, hosts: Hosts, now: float) -> None:
        self.roster = Roster()
        self.records = records
        self.hosts = hosts
        self.scaler = Scaler()
        self.downloads = Downloads()
        self.settled = False
        self.wanted: dict[Deployment, int] = {}
        self.unmet: dict[str, str] = {}
        self.step = Step()
        self.closed: frozenset[str] = frozenset()
        self.usable: dict[str, Model] = {}
        """Each model, less the placements that cannot start."""
        self.obstacles: dict[Deployment, Obstacles] = {}
        self.retired: dict[str, list[KnownReplica]] = {}
        """By model, the replicas of placements that its new `args` lack. They serve until new ones do."""
        self.upcoming: dict[str, Model] = {}
        """By name, each model as it was last built. Its ingress may be yet to report."""
        self._born = now
        self._by_deployment: dict[Deployment, list[KnownReplica]] = {}
        self._targets: dict[Deployment, int] = {}
        self._start_s: dict[Deployment, float] = {}
        self._strangers: dict[str, float] = {}

    def see_nodes(self, nodes: list[Node], now: float) -> None:
        arrived = {node.pool.name for node in nodes if node.key not in self.hosts.nodes}
        self.roster.lose(self.hosts.nodes.keys() - {node.key for node in nodes})
        self.hosts.see(nodes, now)
        for model in self.roster.models.values():
            # A host that has just joined may be the one that was repaired.
            for placement in model.report.model.placements:
                if placement.pool.name in arrived:
                    model.failures.pop(placement.name, None)

    def replicas_of(self, model: KnownModel, placement: Placement) -> list[KnownReplica]:
        return self._by_deployment.get((model.report.app, placement.name), [])

    def wanted_of(self, model: KnownModel, placement: Placement) -> int:
        return self.wanted.get((model.report.app, placement.name), 0)

    def faults_of(self, model: KnownModel, placement: Placement) -> dict[str, str]:
        """By node, why it cannot start there."""
        faults = {node: why for (name, node), why in model.faults.items() if name == placement.name}
        faults |= self.obstacles.get((model.report.app, placement.name), Obstacles()).faults
        return {node: why for node, why in faults.items() if node in self.hosts.nodes}

    def orders_for(self, report: ReplicaReport, now: float) -> Orders:
        self.roster.hear_replica(report, now)
        app, name = report.deployment
        replica, model = self.roster.replicas.get(report.id), self.roster.models.get(app)
        current = bool(model and model.report.version == report.version)
        failure = model.resting(name, now) if model and current else None
        refusal = failure.reason if failure and failure.lasting else None
        if report.node in self.hosts.shut:
            refusal = "its host is drained"
        elif current and (obstacles := self.obstacles.get(report.deployment)):
            refusal = refusal or obstacles.faults.get(report.node)
        upcoming = self.upcoming.get(model.report.model.name) if model else None
        return Orders(
            stop=bool(replica and replica.told_to_stop),
            wait=bool(failure and not failure.lasting),
            refusal=refusal,
            linger=bool(upcoming and current and all(p.name != name for p in upcoming.placements))
            or bool(model and model.placement(name) is None),
        )

    def hear_gateway(self, report: GatewayReport, now: float) -> None:
        self.roster.hear_gateway(report, now)
        for name, router in report.routers.items():
            self.scaler.meters[name].add(router.demand, now)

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
        self._survey(served, now)
        self._act(served, now)
        self.retired = {name: self._retire(known) for name, known in served.items()}

    def closing(self) -> dict[Node, int]:
        """The nodes to keep Ray off, and how many replicas each has."""
        replicas, nodes = Counter(r.report.node for r in self.roster.replicas.values()), self.hosts.nodes
        return {nodes[key]: replicas[key] for key in self.step.close & nodes.keys()}

    def waiting(self, model: str) -> Counter[str | None]:
        return sum((Counter(router.waiting) for router in self.roster.routers(model)), Counter())

    def open_requests(self, model: str) -> Counter[str]:
        loads = (Counter({id: int(load.requests) for id, load in r.loads.items()}) for r in self.roster.routers(model))
        return sum(loads, Counter())

    def performance(self, model: KnownModel, placement: Placement) -> Performance:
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

    def _staying(self, known: KnownModel, placement: Placement) -> int:
        replicas = self.replicas_of(known, placement)
        return sum(not (replica.leaving or replica.report.node in self.hosts.shut) for replica in replicas)

    def _size(self, served: Mapping[str, KnownModel], now: float) -> None:
        needs, self.usable = [], {}
        before: dict[Placement, int] = {}
        for name, known in served.items():
            model = known.report.model
            staying = {p: self._staying(known, p) for p in model.placements}
            resting = {p: failure for p in model.placements if (failure := known.resting(p.name, now))}
            before |= {p: self.wanted.get((known.report.app, p.name), staying[p]) for p in model.placements}
            # Where a checkpoint cannot start at all, its next pool gets a try.
            dead = {p: failure.lasting for p, failure in resting.items() if failure.lasting and not staying[p]}
            lost = {p.entry for p, lasting in dead.items() if lasting == "anywhere"}
            usable = tuple(p for p in model.placements if p not in dead and p.entry not in lost)
            model = self.usable[name] = replace(model, placements=usable or tuple(dead)).on(self.hosts.open)
            performance = {p: self.performance(known, p) for p in model.placements}
            open = self.open_requests(name).total()
            needs.append(Need(model, known.report.settings, performance, self.waiting(name), open, resting))
        allocation = self.scaler.decide(needs, before, self.hosts.open, now)
        self.unmet = allocation.unmet
        self.wanted = {(served[p.model].report.app, p.name): allocation.counts.get(p, 0) for p in before}
        for name in self.scaler.meters.keys() - served.keys():
            del self.scaler.meters[name]

    def _survey(self, served: Mapping[str, KnownModel], now: float) -> None:
        """Have the weights of what is wanted fetched, and note which hosts cannot take it."""
        self.obstacles = {}
        for known in served.values():
            for placement in known.report.model.placements:
                site = self.hosts.open.get(placement.pool.name)
                if site and (self.wanted_of(known, placement) or placement.name in known.failures):
                    self.downloads.want(placement.files, site.nodes, now)
                    first = not self.replicas_of(known, placement)
                    found = find_obstacles(known, placement, site.nodes, self.downloads, first, now)
                    self.obstacles[known.report.app, placement.name] = found
                    known.note_faults(placement.name, found.faults, len(found.faults) == len(site.nodes), now)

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
                    stale=replica.stale,
                    moving=id in self.step.move,
                    drained=report.node in self.hosts.shut,
                    age_s=report.state_s,
                )
            )
        deployments = {p: (app, p.name) for app, model in apps.items() for p in model.report.model.placements}
        hindrances = Hindrances(
            resting={p for p, (app, name) in deployments.items() if apps[app].resting(name, now)},
            barred={p: o.awaited | o.faults for p, key in deployments.items() if (o := self.obstacles.get(key))},
            drained=list(self.hosts.shut.values()),
            closed=self.closed,
            asked={p: self._targets.get(key, 0) for p, key in deployments.items()},
            unmet=self.unmet,
        )
        self.step = reconcile(
            {p: self.wanted[key] for p, key in deployments.items()}, running, self.hosts.open, hindrances
        )
        self._targets = {deployments[p]: target for p, target in self.step.targets.items()}
        for id in self.step.stop:
            self.roster.replicas[id].told_to_stop = True

    def _retire(self, known: KnownModel) -> list[KnownReplica]:
        """One goes for each new replica that serves, and one at a time where anything waits for its pool's cards."""
        placements = known.report.model.placements
        old = [
            replica
            for (app, name), replicas in self._by_deployment.items()
            if app == known.report.app and known.placement(name) is None
            for replica in replicas
        ]
        serving = [replica for replica in old if replica.serving and replica.endpoint]
        ready = sum(replica.serving for p in placements for replica in self.replicas_of(known, p))
        kept = serving[: max(0, sum(self.wanted_of(known, p) for p in placements) - ready)]
        crowded = {placement.pool.name for placement in self.step.crowded}
        if len(kept) == len(old):
            in_the_way = [replica for replica in kept if replica.endpoint and replica.endpoint.pool in crowded]
            kept = [replica for replica in kept if replica not in in_the_way[:1]]
        for replica in old:
            replica.told_to_stop |= replica not in kept
        return kept
