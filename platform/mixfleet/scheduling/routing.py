"""Decide when each request of one model goes, and to which replica.

When no replica can take a request within the model's limits it waits here, where it harms no request
that is running. Those that can still be on time go first, cheapest first. Late ones take what room is
left, and a small share of the work is kept for those that have waited longest.
"""

import heapq
import math
import random
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Literal

from mixfleet.scheduling.choice import PACE_AIM, Forecast, Limits, choose
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.lane import Lane, known_blocks
from mixfleet.scheduling.routes import Demand, Load, Route
from mixfleet.scheduling.traffic import Mean, Traffic
from mixfleet.scheduling.waiting import Line

Turn = Literal["on time", "late", "overdue", "flex"]

# Room also opens with time, as engines get through the prompts that they were sent.
TICK_S = 0.02
# The share of a replica that each may fill. The rest is kept for requests that can be on time.
_ROOM: dict[Turn, float] = {"on time": 1, "overdue": 1, "late": 0.8, "flex": 0.5}
_PATIENCE_S = 10
_OVERDUE_SHARE = 0.02
_MOST_OWED_S = 1
_LANES_COMPARED = 16
_LINES_TRIED = 4
_MOST_REMEMBERED_BLOCKS = 200_000


class Router:
    def __init__(self, route: Route, seed: int | None = None) -> None:
        self.lanes: dict[str, Lane] = {}
        self.traffic = Traffic()
        self.waiting: Counter[str] = Counter()
        """By key."""
        self._running: Counter[str] = Counter()
        self._lines: dict[tuple[str, str | None, int | None], Line] = {}
        self._demand: dict[str | None, Demand] = defaultdict(Demand)
        self._holders: OrderedDict[Hashable, Lane] = OrderedDict()
        self._random = random.Random(seed)
        self._freed: list[Lane] = []
        self._owed_s = 0.0
        self.limits = Limits()
        self._unreachable = Mean(0)
        self.update(route)

    @property
    def out_of_reach(self) -> bool:
        """Even idle replicas miss the limits, so holding requests back would only cost throughput."""
        return self._unreachable.value > 0.8

    def serves(self, format: str | None) -> bool:
        return bool(self._by_format.get(format))

    def waiting_by_format(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for (_, format, _), line in self._lines.items():
            # Batch work alone asks for no more cards, but it does wake a model that has none.
            counts[format] += line.length if not line.only_flex else not self.serves(format)
        return counts

    def update(self, route: Route) -> None:
        self.route = route
        self.lanes = {endpoint.id: self.lanes.get(endpoint.id) or Lane(endpoint) for endpoint in route.endpoints}
        self._by_format: dict[str | None, list[Lane]] = {None: list(self.lanes.values())}
        for lane in self.lanes.values():
            self._by_format.setdefault(lane.endpoint.format, []).append(lane)
        limits = Limits.of(route.settings.slo)
        if route.task == "generate" and limits != self.limits:
            self.limits, self._unreachable = limits, Mean(0, worth=0)

    def observe_others(self, loads: Mapping[str, Load], gateways: int, now: float) -> None:
        """Take in what other gateways, `gateways` of which have traffic, put on each replica."""
        for id, lane in self.lanes.items():
            lane.observe_others(loads.get(id, Load()), gateways, now)

    def take_demand(self) -> dict[str | None, Demand]:
        """What has arrived since the last call, by the format that it was held to."""
        demand, self._demand = self._demand, defaultdict(Demand)
        return dict(demand)

    def submit(self, job: Job) -> None:
        self.traffic.estimate(job, self.route.context, self.route.task == "generate" and not job.light)
        context = job.output * (job.prompt + job.output / 2)
        if not job.flex and not job.light:
            self._demand[job.format].add(Demand(1, job.prompt * self.traffic.uncached.value, job.output, context))
        job.cost_s = 0
        if lane := self._holder_of(job) or next(iter(self.lanes.values()), None):
            speed, uncached = lane.speed, job.prompt * (1 - lane.cached_share(job))
            job.cost_s = speed.prefill * uncached + speed.request * job.output + speed.context * context
        key = (job.tenant, job.format, job.entry)
        if key not in self._lines:
            self._lines[key] = Line()
        self._lines[key].add(job, "flex" if job.flex else "on time")
        self.waiting[job.tenant] += 1

    def end(self, job: Job, now: float, outcome: Outcome | None = None) -> None:
        """For every submitted job, whether it ran or still waits. Only a whole answer has an outcome."""
        if job.standing == "running":
            assert job.lane
            job.lane.end(job, now, outcome)
            _count_down(self._running, job.tenant)
            self._freed = [job.lane, *self._freed[:3]]
            if outcome:
                self.traffic.learn(job, outcome)
        elif job.standing not in ("new", "ended"):
            self._leave_line(job)
        job.standing = "ended"

    def assign(self, now: float) -> list[Job]:
        """The jobs to send now. Call it after `submit`, `end` and `update`, and often while any wait."""
        sent: list[Job] = []
        reserved: set[Lane] = set()
        while self.waiting and self.lanes:
            for line, job, turn in self._turns(now):
                hold_back = bool(self.limits) and not self.out_of_reach
                room = _ROOM[turn] if hold_back or turn == "flex" else 1
                mean_output = max(1.0, self.traffic.output.value)
                lanes, may_try = self._candidates(job, now), bool(job.output) and not self._holder_of(job)
                choice = choose(job, lanes, now, self.limits, hold_back, mean_output, room, reserved, may_try)
                doomed = not choice.reachable or now + choice.soonest_s > job.arrived + self.limits.first_token
                if hold_back and turn == "on time" and doomed and choice.nearest:
                    line.add(job, "late")
                    break
                if choice.best:
                    self._unreachable.add(bool(self.limits) and not choice.reachable)
                    self._send(job, choice.best, turn, now)
                    sent.append(job)
                    break
                # Or a stream of smaller requests would take each bit of room before there was enough.
                if choice.nearest and (turn == "overdue" or (turn == "on time" and len(self.waiting) > 1)):
                    reserved.add(choice.nearest)
            else:
                break
        return sent

    def _turns(self, now: float) -> Iterator[tuple[Line, Job, Turn]]:
        """The jobs that could go next, in order. The key with the fewest running is served first."""
        keys = [key for key in self._lines if key[1] in self._by_format]
        if len(keys) > 1:
            keys = heapq.nsmallest(_LINES_TRIED, keys, key=lambda k: (self._lines[k].only_flex, self._running[k[0]]))
        lines = [self._lines[key] for key in keys]
        first_token = self.limits.first_token
        patience = _PATIENCE_S if first_token == math.inf else max(_PATIENCE_S, 2 * first_token)
        for line in lines:
            while (job := line.oldest("on time")) and now - job.arrived > min(first_token, patience):
                line.add(job, "late")
            late = line.oldest("late")
            if late and now - late.arrived > patience and (self._owed_s >= 0 or not self.limits or self.out_of_reach):
                yield line, late, "overdue"
            if job := line.cheapest():
                yield line, job, "on time"
            elif late:
                yield line, late, "late"
        if all(line.only_flex for line in lines):
            yield from ((line, job, "flex") for line in lines if (job := line.oldest("flex")))

    def _send(self, job: Job, forecast: Forecast, turn: Turn, now: float) -> None:
        self._leave_line(job)
        job.standing, job.turn = "running", turn
        lane, job.uncached, job.first_token_s, job.token_s = forecast
        lane.start(job, now, PACE_AIM * self.limits.token)
        self._running[job.tenant] += 1
        self.traffic.uncached.add(job.uncached / job.prompt)
        self._owed_s += -job.cost_s if turn == "overdue" else _OVERDUE_SHARE * job.cost_s
        self._owed_s = min(max(self._owed_s, -_MOST_OWED_S), _MOST_OWED_S)
        for block in reversed(job.blocks):
            self._holders[block] = lane
            self._holders.move_to_end(block)
        while len(self._holders) > _MOST_REMEMBERED_BLOCKS:
            self._holders.popitem(last=False)

    def _candidates(self, job: Job, now: float) -> list[Lane]:
        """In a large fleet: a sample, the holder of the job's prefix, and those that have just had room."""
        lanes = self._by_format[job.format]
        if len(lanes) > _LANES_COMPARED:
            start, stride = self._random.randrange(len(lanes)), len(lanes) // _LANES_COMPARED
            lanes = [lanes[(start + n * stride) % len(lanes)] for n in range(_LANES_COMPARED)]
            for lane in filter(None, (self._holder_of(job), *self._freed)):
                if lane.endpoint.id in self.lanes and job.format in (None, lane.endpoint.format):
                    lanes.append(lane)
        return [lane for lane in lanes if lane.down_until <= now and job.entry in (None, lane.endpoint.entry)]

    def _holder_of(self, job: Job) -> Lane | None:
        """The replica that was last sent the longest known prefix of this prompt."""
        known = known_blocks(job.blocks, self._holders)
        return self._holders.get(job.blocks[known - 1]) if known else None

    def _leave_line(self, job: Job) -> None:
        key = (job.tenant, job.format, job.entry)
        _count_down(self.waiting, job.tenant)
        self._lines[key].length -= 1
        if not self._lines[key].length:
            del self._lines[key]


def _count_down(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
