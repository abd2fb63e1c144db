"""One replica as a router sees it: its load, its speed, and the prefixes that it has cached."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

from mixfleet.scheduling.health import SAMPLES_TO_JUDGE, Measured
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.routes import Endpoint, Load
from mixfleet.scheduling.speed import Regression, Speed
from mixfleet.scheduling.traffic import Mean

BLOCK_CHARS = 2048
_TOKENS_PER_BLOCK = BLOCK_CHARS / 4
_CACHE_IF_UNKNOWN = 100_000
# A request waits for the step under way, and then for its own.
_STEPS_TO_FIRST_TOKEN = 1.5
_TOKENS_FOR_FULL_WEIGHT = 100
_INSTANT = 1e-12


class Lane:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.speed = speed = endpoint.speed
        self.requests = 0
        self.context = self.prefill = self.cache = 0.0
        self.others = Load()
        self.read_by = 0.0
        """When it will have read the prompts that it has been sent."""
        self._debt = self._repaid_per_s = 0.0
        """How far reading prompts has set its running requests behind the limit, at `_clock`."""
        self._reported = self._own_then = Load()
        self._gateways = 0
        self._usual = [Mean(0, worth=0) for _ in range(3)]
        self.down_until = 0.0
        self.on_trial = False
        """It has answered, but too few requests for its speed to be judged."""
        self.first_steps, self.read_s = _STEPS_TO_FIRST_TOKEN, max(speed.prefill, _INSTANT)
        self._decode = Regression((speed.step, speed.context, speed.request, speed.prefill))
        self._first = Regression((self.first_steps, self.read_s))
        self._clock = self._context_s = self._request_s = self._sent_tokens = 0.0
        self._cached: OrderedDict[Hashable, None] = OrderedDict()
        self._in_use: dict[Hashable, int] = {}
        self._most_blocks = (endpoint.cache_tokens or _CACHE_IF_UNKNOWN) / _TOKENS_PER_BLOCK

    @property
    def samples(self) -> int:
        return max(self._decode.samples, self._first.samples)

    def cached_share(self, job: Job) -> float:
        return _share(job, self._cached)

    def shared_share(self, job: Job) -> float:
        """The part of the prompt that a running request already holds in the cache."""
        return _share(job, self._in_use)

    @property
    def measured(self) -> Measured:
        context, requests, prefilled = (mean.value for mean in self._usual)
        return Measured(self.speed, self.samples, (context, requests, prefilled))

    @property
    def load(self) -> Load:
        return Load(self.requests, self.context, self.prefill, self.cache)

    def debt_at(self, now: float) -> float:
        return max(0.0, self._debt - self._repaid_per_s * (now - self._clock))

    def start(self, job: Job, now: float, token_aim_s: float) -> None:
        self._advance(now)
        job.lane, job.sent = self, now
        job.unshared = job.prompt * (1 - self.shared_share(job)) + job.output
        job.ahead = max(0.0, self.read_by - now) / self.read_s
        self.read_by = max(self.read_by, now) + job.uncached * self.read_s
        self._debt += job.uncached * self.speed.prefill if self.requests + self.others.requests else 0
        self._sent_tokens += job.uncached
        self._carry(job, 1)
        requests = self.requests + self.others.requests
        step_s = self.speed.token_s(self.context + self.others.context, requests)
        self._repaid_per_s = max(0.01, 1 - step_s / token_aim_s) * self.requests / requests
        job.mark = (self._context_s, self._request_s, self._sent_tokens, step_s)
        for block in job.blocks:
            self._in_use[block] = self._in_use.get(block, 0) + 1
        self._touch(job.blocks)

    def first_token(self, job: Job, now: float) -> None:
        """Engines read prompts in order, so only those sent after this one are left."""
        self.read_by = min(self.read_by, now + (self._sent_tokens - job.mark[2]) * self.read_s)

    def end(self, job: Job, now: float, outcome: Outcome | None) -> None:
        self._advance(now)
        self._carry(job, -1)
        for block in job.blocks:
            self._in_use[block] -= 1
            if not self._in_use[block]:
                del self._in_use[block]
        self._touch(job.blocks)
        if not self.requests:
            self.read_by = self._debt = self.context = self.prefill = self.cache = 0
        if outcome and now > job.sent:
            self._learn(job, now, outcome)
            self.on_trial = 0 < self.samples < SAMPLES_TO_JUDGE

    def observe_others(self, load: Load, gateways: int, now: float) -> None:
        self._advance(now)
        self.others = self._reported = load
        self._own_then, self._gateways = self.load, gateways

    def _carry(self, job: Job, sign: int) -> None:
        self.requests += sign
        self.context += sign * (job.prompt + job.output / 2)
        self.prefill += sign * job.uncached
        self.cache += sign * job.unshared
        if self._gateways:
            # Until the next report, each other gateway is taken to be adding as much as this one.
            parts = zip(self._reported, self.load, self._own_then, strict=True)
            self.others = Load(*(told + self._gateways * max(0, own - then) for told, own, then in parts))

    def _advance(self, now: float) -> None:
        self._debt = self.debt_at(now)
        elapsed, self._clock = now - self._clock, now
        self._context_s += elapsed * (self.context + self._reported.context)
        self._request_s += elapsed * (self.requests + self._reported.requests)

    def _touch(self, blocks: Sequence[Hashable]) -> None:
        # Engines drop a prompt's last block first, so what is cached is always a prefix.
        for block in reversed(blocks):
            self._cached[block] = None
            self._cached.move_to_end(block)
        while len(self._cached) > self._most_blocks:
            self._cached.popitem(last=False)

    def _learn(self, job: Job, now: float, outcome: Outcome) -> None:
        context_s, request_s, sent_tokens, step_s = job.mark
        context, requests = (
            ((self._context_s - context_s) / (now - job.sent)),
            (self._request_s - request_s) / (now - job.sent),
        )
        # Other gateways' prompts are taken to have come in proportion to their share of the load.
        later = (self._sent_tokens - sent_tokens) * requests / max(1.0, requests - self._reported.requests)
        own = job.uncached
        if outcome.prompt is not None:
            own = outcome.prompt - outcome.cached if outcome.cached is not None else own * outcome.prompt / job.prompt
        output = outcome.output or 0
        if outcome.first_token is None and output:
            # Only the whole time is known, so its own prompt counts as read among its tokens.
            self._learn_step((context, requests, (job.ahead + own + later) / output), (now - job.sent) / output, 1)
            self.read_s = max(self.speed.prefill, _INSTANT)
        elif outcome.first_token is not None:
            self._first.add((step_s, job.ahead + own), outcome.first_token - job.sent)
            self.first_steps, read_s = self._first.costs
            self.read_s = max(read_s, _INSTANT)
            if output > 1:
                token_s = (now - outcome.first_token) / (output - 1)
                weight = min(1.0, output / _TOKENS_FOR_FULL_WEIGHT)
                self._learn_step((context, requests, later / (output - 1)), token_s, weight)
            elif not self._decode.samples:
                # It writes no tokens, so all that it does is read.
                self.speed = replace(self.speed, prefill=self.read_s)
                self._usual[1].add(requests)
                self._usual[2].add(own)

    def _learn_step(self, load: tuple[float, float, float], seconds: float, weight: float) -> None:
        self._decode.add((1, *load), seconds, weight)
        self.speed = Speed(*self._decode.costs)
        for mean, amount in zip(self._usual, load, strict=True):
            mean.add(amount)


def known_blocks(blocks: Sequence[Hashable], known: Container[Hashable]) -> int:
    """How many of a prompt's first blocks are known."""
    if not blocks or blocks[0] not in known:
        return 0
    return bisect_left(blocks, True, key=lambda block: block not in known)


def _share(job: Job, known: Container[Hashable]) -> float:
    return min(1.0, BLOCK_CHARS * known_blocks(job.blocks, known) / max(1, job.size))
