"""Run the product's own routing, scaling and placement in virtual time, on simulated engines."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from mixfleet.bench.virtual_engine import Events, VirtualEngine
from mixfleet.bench.workload import Arrival
from mixfleet.config.settings import Settings
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.simulated.batcher import Batcher, Work
from mixfleet.engines.simulated.roofline import roofline
from mixfleet.engines.simulated.text import CHARS_PER_TOKEN
from mixfleet.scheduling.capacity import LONGEST_WINDOW_S, Performance, typical_speed
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.occupancy import Running
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.reconcile import reconcile
from mixfleet.scheduling.routes import Demand, Endpoint, Route
from mixfleet.scheduling.routing import TICK_S, Router
from mixfleet.scheduling.scaling import Scaler
from mixfleet.scheduling.sizing import Need
from mixfleet.scheduling.speed import data_sheet_speed

_THINK_S = 1
_OPENING_S = 60


@dataclass(slots=True, eq=False)
class Request:
    arrival: Arrival
    model: str
    first_token_s: float | None = None
    """None if it was refused."""
    token_s: float = 0
    cached: int = 0
    pool: str = ""

    def within(self, limits: Limits) -> bool:
        return self.first_token_s is not None and limits.met_by(self.first_token_s, self.token_s)


@dataclass(eq=False)
class Replica:
    id: str
    placement: Placement
    node: str
    cards: tuple[str, ...]
    engine: VirtualEngine[Job]
    began: float
    endpoint: Endpoint | None = None
    leaving: bool = False


@dataclass
class Run:
    requests: list[Request] = field(default_factory=list)
    seconds: float = 0
    gpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By pool, while requests were arriving."""
    replicas: list[tuple[float, Counter[str]]] = field(default_factory=list)
    """Each model's serving replicas, second by second."""


class Simulation:
    """The fleet starts sized for the trace's first minute, as if it had been serving all along."""

    def __init__(
        self,
        models: Mapping[Model, Settings],
        fleet: Fleet,
        start_s: float = 60,
        speed: Callable[[Placement], float] = lambda _: 1,
    ) -> None:
        self.models = {model.name: (model, settings) for model, settings in models.items()}
        self.fleet = fleet
        self.events = Events()
        self.scaler = Scaler()
        self.replicas: dict[str, Replica] = {}
        self.routers: dict[str, Router] = {}
        self.wanted: Mapping[Placement, int] = {}
        self.finished_at = 0.0
        self._start_s = start_s
        self._speed = speed
        self._ids = itertools.count()
        self._ticking: set[str] = set()
        self._run = Run()

    def run(self, arrivals: Sequence[Arrival]) -> Run:
        only = next(iter(self.models))
        self._run = run = Run([Request(a, a.model or only) for a in arrivals], arrivals[-1].at)
        self.routers = {name: self.new_router(self._route(name)) for name in self.models}
        self.wanted = self.opening_counts(run.requests)
        while self._carry_out(start_s=0):
            pass
        self._arrive_next(iter(run.requests))
        self.events.at(_THINK_S, self._think)
        self.events.run()
        for replica in list(self.replicas.values()):
            self._remove(replica)
        return run

    def new_router(self, route: Route) -> Router:
        return Router(route, seed=0)

    def longest_wait_s(self, job: Job) -> float:
        router = self.routers[job.owner.model]
        return router.route.settings.queue.longest_wait_s(job.flex, loading=not router.lanes)

    def opening_counts(self, requests: Sequence[Request]) -> Mapping[Placement, int]:
        scaler, seconds = Scaler(), min(_OPENING_S, max(self._run.seconds, 1))
        opening = {name: Demand() for name in self.models}
        for request in itertools.takewhile(lambda r: r.arrival.at <= seconds, requests):
            prompt, output = request.arrival.prompt, request.arrival.output
            demand = Demand(1, prompt, output, output * (prompt + output / 2))
            opening[request.model].add(demand, (not request.arrival.flex) / seconds)
        for second in reversed(range(LONGEST_WINDOW_S)):
            for name, demand in opening.items():
                scaler.meters[name].add({None: demand} if demand.requests else {}, -second)
        counts: Mapping[Placement, int] = {}
        while (more := scaler.decide(self._needs(trusting=True), counts, self.fleet, 0).counts) != counts:
            counts = more
        return counts

    def next_counts(self) -> Mapping[Placement, int]:
        for name, router in self.routers.items():
            self.scaler.meters[name].add(router.take_demand(), self.events.now)
        return self.scaler.decide(self._needs(), self.wanted, self.fleet, self.events.now).counts

    def _needs(self, trusting: bool = False) -> list[Need]:
        return [
            Need(
                model,
                settings,
                {placement: self._performance(placement, trusting) for placement in model.placements},
                self.routers[name].waiting_by_format(),
                sum(lane.requests for lane in self.routers[name].lanes.values()),
            )
            for name, (model, settings) in self.models.items()
        ]

    def _performance(self, placement: Placement, trusting: bool = False) -> Performance:
        lanes = self.routers[placement.model].lanes
        learned = typical_speed(lane.measured for id, lane in lanes.items() if self.replicas[id].placement is placement)
        return Performance(
            learned or data_sheet_speed(placement),
            ENGINES["simulated"].most_running(placement),
            placement.layout.cache_tokens(placement.context),
            self._start_s,
            measured=trusting or learned is not None,
        )

    def _route(self, name: str) -> Route:
        model, settings = self.models[name]
        serving = (r.endpoint for r in self.replicas.values() if r.placement.model == name and not r.leaving)
        first = model.placements[0]
        return Route(name, first.task, first.context, (), tuple(filter(None, serving)), settings)

    def _think(self) -> None:
        now = self.events.now
        self.wanted = self.next_counts()
        self._carry_out(self._start_s)
        self._run.replicas.append((now, Counter({name: len(router.lanes) for name, router in self.routers.items()})))
        if now < self._run.seconds or any(router.waiting for router in self.routers.values()):
            self.events.at(now + _THINK_S, self._think)

    def _carry_out(self, start_s: float) -> bool:
        """Do as Serve would. Says whether anything was started."""
        for replica in [r for r in self.replicas.values() if r.leaving and not r.engine.batcher.busy]:
            self._remove(replica)
        running = [
            Running(r.id, r.placement, r.node, r.cards, r.placement.gpus, bool(r.endpoint), r.leaving)
            for r in self.replicas.values()
        ]
        wanted = {p: self.wanted.get(p, 0) for model, _ in self.models.values() for p in model.placements}
        step, started = reconcile(wanted, running, self.fleet), False
        for id in step.stop:
            self.replicas[id].leaving = True
            self._publish(self.replicas[id].placement.model)
        for placement, target in step.targets.items():
            staying = [r for r in self.replicas.values() if r.placement is placement and not r.leaving]
            for replica in [r for r in staying[target:] if not r.endpoint]:
                self._remove(replica)
            for _ in range(target - len(staying)):
                started |= self._start(placement, start_s)
        return started

    def _start(self, placement: Placement, start_s: float) -> bool:
        used: dict[str, float] = {}
        for replica in self.replicas.values():
            used |= {card: used.get(card, 0) + min(replica.placement.gpus, 1) for card in replica.cards}
        nodes, share = self.fleet[placement.pool.name].nodes, min(placement.gpus, 1)
        free = {node.key: [card for card in node.cards if used.get(card, 0) + share <= 1.0001] for node in nodes}
        node = max(free, key=lambda key: len(free[key]))
        cards = tuple(sorted(free[node], key=lambda card: -used.get(card, 0))[: placement.layout.cards])
        if len(cards) < placement.gpus:
            return False
        speed = self._speed(placement) * float(placement.engine_args.args.get("speed", 1))
        batcher: Batcher[Job] = Batcher(roofline(placement, speed), ENGINES["simulated"].most_running(placement))
        engine = VirtualEngine(self.events, batcher, self._first_token, self._end)
        replica = Replica(str(next(self._ids)), placement, node, cards, engine, self.events.now)
        self.replicas[replica.id] = replica
        if start_s:
            self.events.at(self.events.now + start_s, partial(self._become_ready, replica))
        else:
            self._become_ready(replica)
        return True

    def _become_ready(self, replica: Replica) -> None:
        if replica.id in self.replicas:
            placement, does = replica.placement, self._performance(replica.placement)
            # vLLM prints the size of its cache when it starts.
            cache = replica.engine.batcher.roofline.cache_tokens
            replica.endpoint = Endpoint(
                replica.id, placement.format, placement.pool.name, does.speed, does.most_running, cache
            )
            self._publish(placement.model)

    def _remove(self, replica: Replica) -> None:
        del self.replicas[replica.id]
        held_s = max(0, min(self.events.now, self._run.seconds) - replica.began)
        self._run.gpu_seconds[replica.placement.pool.name] += held_s * replica.placement.gpus

    def _publish(self, model: str) -> None:
        self.routers[model].update(self._route(model))
        self._assign(model)

    def _arrive_next(self, requests: Iterator[Request]) -> None:
        if request := next(requests, None):
            self.events.at(request.arrival.at, partial(self._arrive, request, requests))

    def _arrive(self, request: Request, rest: Iterator[Request]) -> None:
        self._arrive_next(rest)
        arrival, router = request.arrival, self.routers[request.model]
        too_long = arrival.prompt + arrival.output > router.route.context
        if too_long or router.waiting[""] >= router.route.settings.queue.max_requests:
            return
        job = Job(arrival.at, arrival.prompt * CHARS_PER_TOKEN, blocks=arrival.blocks, flex=arrival.flex, owner=request)
        router.submit(job)
        self._assign(request.model)
        if job.standing != "running":
            self.events.at(arrival.at + self.longest_wait_s(job), partial(self._give_up, job))

    def _give_up(self, job: Job) -> None:
        if job.standing != "running":
            self.routers[job.owner.model].end(job, self.events.now)

    def _assign(self, model: str) -> None:
        router = self.routers[model]
        for job in router.assign(self.events.now):
            assert job.lane
            arrival = job.owner.arrival
            output = arrival.output if router.route.task == "generate" else 1
            self.replicas[job.lane.endpoint.id].engine.add(Work(job, arrival.prompt, output, arrival.blocks))
        if router.waiting and model not in self._ticking:
            self._ticking.add(model)
            self.events.at(self.events.now + TICK_S, partial(self._tick, model))

    def _tick(self, model: str) -> None:
        self._ticking.remove(model)
        self._assign(model)

    def _first_token(self, work: Work[Job]) -> None:
        job = work.owner
        assert job.lane
        job.owner.first_token_s = self.events.now - job.arrived
        job.lane.first_token(job, self.events.now)

    def _end(self, work: Work[Job]) -> None:
        job, now = work.owner, self.events.now
        assert job.lane
        request, first_token = job.owner, job.arrived + job.owner.first_token_s
        request.token_s = (now - first_token) / max(1, work.output - 1)
        self.finished_at = now
        request.cached, request.pool = work.cached, job.lane.endpoint.pool
        self.routers[request.model].end(job, now, Outcome(first_token, work.prompt, work.output, work.cached))
        self._assign(request.model)
