"""Choose a replica for one request: forecast each, drop those with no room, and take the best."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mixfleet.config.settings import Slo
from mixfleet.scheduling.job import Job
from mixfleet.scheduling.lane import Lane

# Two guards keep running requests inside the token limit. The first bounds a replica's load, as if
# each running request were to be followed by another like it; that errs high, so it may pass the limit.
_LOAD_AIM = 1.12
_OWN_PROMPT_WEIGHT = 4
# The second paces prompts, since reading one delays every running request: they may fall behind by
# a few tokens' time, and must catch up to just under the limit before the next is sent.
PACE_AIM = 0.97
_DEBT_TOKENS = 3
_FIRST_TOKEN_WEIGHT = 0.1
_READING_WEIGHT = 2
# With no limits, an engine is sent enough prompts to stay busy, and the rest wait where short ones can pass.
_BACKLOG_S = 2
_SAMPLES_TO_TRUST = 5
_LAST_RESORT = 1e6


@dataclass(frozen=True, slots=True)
class Limits:
    """Seconds."""

    first_token: float = math.inf
    token: float = math.inf

    @classmethod
    def of(cls, slo: Slo) -> "Limits":
        return cls((slo.ttft_ms or math.inf) / 1000, (slo.tpot_ms or math.inf) / 1000)

    def met_by(self, first_token_s: float, token_s: float) -> bool:
        return first_token_s <= self.first_token and token_s <= self.token

    def __bool__(self) -> bool:
        return min(self.first_token, self.token) < math.inf


class Forecast(NamedTuple):
    lane: Lane
    uncached: float
    first_token_s: float
    token_s: float


class Choice(NamedTuple):
    best: Forecast | None
    nearest: Lane | None
    """Where the request would go if every replica had room."""
    soonest_s: float
    """Its first token on the best replica for that, with no other prompt to read."""
    reachable: bool
    """An idle replica would meet the limits."""


def choose(
    job: Job,
    lanes: Iterable[Lane],
    now: float,
    limits: Limits,
    hold_back: bool,
    mean_output: float,
    room: float,
    reserved: Container[Lane],
    may_try: bool,
) -> Choice:
    """`room` is the share of what a replica can carry that this job may fill. `may_try` if no prefix binds it."""
    best, nearest, reachable = None, None, False
    best_score = nearest_score = soonest = math.inf
    deadline = job.arrived + limits.first_token - now if hold_back and job.standing == "on time" else math.inf
    token_scale, first_scale = min(limits.token, 1), min(limits.first_token, 10)
    for lane in lanes:
        speed, others = lane.speed, lane.others
        uncached = job.prompt * (1 - lane.cached_share(job)) if job.blocks else job.prompt
        requests = lane.requests + others.requests
        alone = speed.step + speed.context * job.prompt + speed.request
        step = alone + speed.context * (lane.context + others.context) + speed.request * requests
        reading = uncached * lane.read_s
        backlog = lane.read_by - now if lane.read_by > now else 0.0
        first = lane.first_steps * step + reading
        token = step + speed.prefill * (lane.prefill + others.prefill + _OWN_PROMPT_WEIGHT * uncached) / mean_output
        reachable = reachable or (alone < limits.token and lane.first_steps * alone + reading < limits.first_token)
        if first < soonest:
            soonest = first
        first += backlog
        too_slow = speed.step + speed.request >= limits.token
        if not job.output:
            score = (lane.prefill + others.prefill + uncached + requests) * lane.read_s
        elif not hold_back:
            score = first + job.output * token
        else:
            score = token / token_scale + _FIRST_TOKEN_WEIGHT * first / first_scale
            score += _READING_WEIGHT * reading / first_scale + _LAST_RESORT * too_slow
        if may_try and not requests and lane.on_trial and lane.endpoint.speed.token_s(0, 1) < limits.token:
            # Or one that began slowly would be shunned, and never judged.
            score, too_slow = 0, False
        if lane in reserved:
            continue
        if score < nearest_score:
            nearest, nearest_score = lane, score
        if score >= best_score or (too_slow and deadline < math.inf):
            continue
        if requests and (job.output or job.flex):
            if requests >= lane.endpoint.most_running * (room if job.flex else 1):
                continue
            if not hold_back or too_slow:
                if backlog > room * _BACKLOG_S and lane.samples >= _SAMPLES_TO_TRUST:
                    continue
            elif (
                first > deadline
                or backlog > room * min(limits.first_token / 2, 10)
                or (mean_output > 1.5 and token > alone + room * (_LOAD_AIM * limits.token - alone))
                or (mean_output > 1.5 and _falls_behind(lane, uncached, now, room * limits.token, mean_output))
                or not _cache_holds(lane, job, room if job.flex else 1)
            ):
                continue
        best, best_score = Forecast(lane, uncached, first, token), score
    return Choice(best, nearest, soonest, reachable)


def _falls_behind(lane: Lane, uncached: float, now: float, token_s: float, mean_output: float) -> bool:
    debt = lane.debt_at(now)
    # Longer answers have longer to make up for a delay.
    return debt > 0 and debt + uncached * lane.speed.prefill > _DEBT_TOKENS * token_s * math.sqrt(mean_output / 200)


def _cache_holds(lane: Lane, job: Job, room: float) -> bool:
    needed = lane.cache + lane.others.cache + job.prompt * (1 - lane.shared_share(job)) + job.output
    return needed <= room * (lane.endpoint.cache_tokens or math.inf)
