"""Other routers' policies, for the simulator to compare with. Each is given the truth that it could use."""

import math
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass, field
from typing import Literal, get_args

from mixfleet.bench.simulator import Simulation
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.lane import Lane
from mixfleet.scheduling.routes import Route

Policy = Literal["Blackwell alone", "round robin", "two choices", "fewest requests", "fewest tokens", "cache aware"]
CACHE_BLIND: tuple[Policy, ...] = get_args(Policy)[:-1]
_ADA_SPEED = 12_400  # prompt tokens a second


@dataclass(eq=False)
class _Worker:
    lane: Lane
    speed: float
    requests: int = 0
    tokens: float = 0
    prefixes: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)


@dataclass(frozen=True)
class Peer:
    policy: Policy
    cap: float | None = None
    """The most open requests on an L40S, and in proportion on a faster card. The rest wait in order of arrival."""
    patience_s: float | None = None
    """A request that has waited this long behind the cap is refused."""
    match: float = 0.3
    imbalance: int = 32
    """The share of a prompt that must be cached to follow it, and the gap in load that overrides that."""

    def __str__(self) -> str:
        name = self.policy + (f" ({self.match:g}, {self.imbalance})" if self.policy == "cache aware" else "")
        return name + (f", cap {self.cap:g}, refusing after {self.patience_s:g} s" if self.cap else "")


class PeerRouter:
    """Has as much of Router's interface as the simulator uses."""

    def __init__(self, route: Route, peer: Peer, true_speed: Callable[[str], float]) -> None:
        self.waiting = Counter()
        self._peer = peer
        self._true_speed = true_speed
        self._workers: dict[str, _Worker] = {}
        self._queue: deque[Job] = deque()
        self._open: dict[Job, _Worker] = {}
        self._random = random.Random(0)
        self._turn = 0
        self.update(route)

    @property
    def ongoing(self) -> int:
        return len(self._open) + self.waiting[""]

    def update(self, route: Route) -> None:
        self.route = route
        self._workers = {
            e.id: self._workers.get(e.id) or _Worker(Lane(e), self._true_speed(e.id)) for e in route.endpoints
        }
        self.lanes = {id: worker.lane for id, worker in self._workers.items()}
        self._usable = list(self._workers.values())
        if self._peer.policy == "Blackwell alone":
            self._usable = [worker for worker in self._usable if worker.lane.endpoint.pool.startswith("blackwell")]

    def submit(self, job: Job) -> None:
        job.standing = "on time"
        self._queue.append(job)
        self.waiting += Counter([""])

    def end(self, job: Job, now: float, outcome: Outcome | None = None) -> None:
        if job.standing == "on time":
            self.waiting -= Counter([""])
        job.standing = "ended"
        if worker := self._open.pop(job, None):
            worker.requests -= 1
            worker.tokens -= job.size

    def assign(self, now: float) -> list[Job]:
        sent = []
        while self.waiting and (workers := [worker for worker in self._usable if self._has_room(worker)]):
            job = self._queue.popleft()
            if job.standing == "ended":
                continue
            self.waiting -= Counter([""])
            worker = self._open[job] = self._pick(job, workers)
            worker.requests += 1
            worker.tokens += job.size
            job.lane, job.standing = worker.lane, "running"
            sent.append(job)
        return sent

    def _has_room(self, worker: _Worker) -> bool:
        return self._peer.cap is None or worker.requests < self._peer.cap * worker.speed / _ADA_SPEED

    def _pick(self, job: Job, workers: list[_Worker]) -> _Worker:
        match self._peer.policy:
            case "round robin":
                self._turn += 1
                return workers[self._turn % len(workers)]
            case "two choices":
                return min(self._random.sample(workers, min(2, len(workers))), key=lambda w: w.requests)
            case "fewest requests":
                return min(workers, key=lambda worker: worker.requests)
            case "cache aware":
                return self._follow_the_cache(job, workers)
        return min(workers, key=lambda worker: (worker.tokens + job.size) / worker.speed)

    def _follow_the_cache(self, job: Job, workers: list[_Worker]) -> _Worker:
        """As vllm-router and SMG do, but falling back on true speeds and knowing each cache's size."""

        def matched(worker: _Worker) -> int:
            return next((n for n, block in enumerate(job.blocks) if block not in worker.prefixes), len(job.blocks))

        best = max(workers, key=matched)
        lightest = min(workers, key=lambda worker: (worker.tokens + job.size) / worker.speed)
        if (
            matched(best) <= self._peer.match * len(job.blocks)
            or best.requests - lightest.requests > self._peer.imbalance
        ):
            best = lightest
        for block in reversed(job.blocks):
            best.prefixes[block] = None
            best.prefixes.move_to_end(block)
        while len(best.prefixes) * 512 > (best.lane.endpoint.cache_tokens or 0):
            best.prefixes.popitem(last=False)
        return best


class PeerSimulation(Simulation):
    """A fixed set of replicas, behind a peer's router or, with none, behind mixfleet's."""

    def __init__(self, models, fleet, counts, peer: Peer | None, **options) -> None:
        super().__init__(models, fleet, **options)
        self.counts, self.peer = counts, peer

    def new_router(self, route):
        if self.peer is None:
            return super().new_router(route)
        return PeerRouter(route, self.peer, lambda id: 1 / self.replicas[id].engine.batcher.roofline.token_s)

    def longest_wait_s(self, job):
        return (self.peer and self.peer.patience_s) or super().longest_wait_s(job)

    def opening_counts(self, requests):
        return self.counts

    def next_counts(self):
        return self.counts


@dataclass(frozen=True)
class Autoscaling:
    """Serve's own policy. The defaults are Serve's."""

    target_ongoing_requests: float = 2
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600
    look_back_period_s: int = 30

    def __str__(self) -> str:
        return "target {:g}, delays {:g} and {:g} s, look-back {} s".format(*astuple(self))


class AutoscaledSimulation(PeerSimulation):
    """Each model scales alone by its ongoing requests. A new replica takes the fastest free card, or waits for one."""

    def __init__(self, models, fleet, counts, peer, autoscaling: Autoscaling, **options) -> None:
        super().__init__(models, fleet, Counter(counts), peer, **options)
        self.autoscaling = autoscaling
        self.targets = {model.name: sum(counts.get(p, 0) for p in model.placements) for model in models}
        self.history = {name: deque(maxlen=autoscaling.look_back_period_s) for name in self.targets}
        self.since = dict.fromkeys(self.targets, (0, 0))

    def next_counts(self):
        cards = {name: sum(site.sizes) for name, site in self.fleet.items()}
        for name, (model, _) in self.models.items():
            self._retarget(name, most=sum(cards.values()) - 1)
            homes = [entry[0] for entry in sorted(model.entries, key=lambda entry: -entry[0].pool.sm)]
            for placement in reversed(homes):
                surplus = sum(self.counts[p] for p in homes) - self.targets[name]
                self.counts[placement] -= min(self.counts[placement], max(0, surplus))
            for placement in homes:
                free = cards[placement.pool.name] - sum(
                    n for p, n in self.counts.items() if p.pool.name == placement.pool.name
                )
                self.counts[placement] += min(free, self.targets[name] - sum(self.counts[p] for p in homes))
        return self.counts

    def _retarget(self, name: str, most: int) -> None:
        settings, now, history = self.autoscaling, self.events.now, self.history[name]
        history.append(self.routers[name].ongoing)
        desired = min(most, max(1, math.ceil(sum(history) / len(history) / settings.target_ongoing_requests)))
        direction = (desired > self.targets[name]) - (desired < self.targets[name])
        if direction != self.since[name][0]:
            self.since[name] = direction, now
        if direction and now - self.since[name][1] >= (
            settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        ):
            self.targets[name], self.since[name] = desired, (0, now)
