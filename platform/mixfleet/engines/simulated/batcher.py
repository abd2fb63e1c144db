"""Continuous batching with chunked prefill and an LRU prefix cache, with no clock of its own."""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mixfleet.engines.simulated.roofline import Roofline

CHUNK_TOKENS = 2048
MOST_RUNNING = 256
BLOCK_TOKENS = 512

Owner = TypeVar("Owner")


@dataclass(slots=True, eq=False)
class Work(Generic[Owner]):
    owner: Owner
    prompt: int
    output: int
    blocks: Sequence[Hashable] = ()
    """One key for each whole block of the prompt, standing for all the text up to its end."""
    cached: int = 0
    left: int = 0
    first_step: int | None = None
    ended: bool = False


@dataclass(slots=True)
class Steps(Generic[Owner]):
    """One step with prefill in it, or a run of steps that only decode."""

    count: int
    seconds: float
    admitted: list[Work[Owner]] = field(default_factory=list)
    prefilled: list[Work[Owner]] = field(default_factory=list)


class Batcher(Generic[Owner]):
    def __init__(self, roofline: Roofline, most_running: int = MOST_RUNNING) -> None:
        self.roofline = roofline
        self.step = 0
        self.waiting: deque[Work[Owner]] = deque()
        self.decoding: dict[Work[Owner], None] = {}
        self._prefilling: deque[Work[Owner]] = deque()
        self._most_running = most_running
        self._endings: list[tuple[int, int, Work[Owner]]] = []
        self._order = itertools.count()
        self._context = 0
        self._held = 0
        self._pinned: dict[Hashable, int] = {}
        self._reusable: OrderedDict[Hashable, None] = OrderedDict()

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self._prefilling)

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self._prefilling or self.waiting)

    @property
    def cache_use(self) -> float:
        return self._held / self.roofline.cache_tokens

    def produced(self, work: Work[Owner]) -> int:
        return 0 if work.first_step is None else min(work.output, self.step - work.first_step + 1)

    def plan(self, most: int = 1) -> Steps[Owner]:
        """The next steps, up to `most` of them, ending no later than the next request does."""
        steps: Steps[Owner] = Steps(1, 0, self._admit())
        if not self._prefilling:
            steps.count = min(most, self._endings[0][0] - self.step) if self._endings else 1
            steps.seconds = self.decode_seconds(steps.count)
            return steps
        budget = CHUNK_TOKENS
        for work in self._prefilling:
            taken = min(budget, work.left)
            work.left -= taken
            budget -= taken
            if work.left:
                break
            steps.prefilled.append(work)
        steps.seconds = self.decode_seconds(1) + (CHUNK_TOKENS - budget) * self.roofline.token_s
        return steps

    def decode_seconds(self, count: int) -> float:
        line, batch = self.roofline, len(self.decoding)
        context = self._context + batch * (count - 1) / 2
        return count * (line.base_s + context * line.cached_token_s + batch * line.token_s)

    def steps_within(self, seconds: float) -> int:
        """How many steps that only decode have begun after this long."""
        count = math.ceil(seconds / self.decode_seconds(1))
        while count > 1 and self.decode_seconds(count - 1) >= seconds:
            count -= 1
        return max(count, 1)

    def complete(self, steps: Steps[Owner]) -> list[Work[Owner]]:
        """Take the planned steps, and return the requests that they ended."""
        self.step += steps.count
        self._context += steps.count * len(self.decoding)
        for work in steps.prefilled:
            if not work.ended:
                self._prefilling.remove(work)
                work.first_step = self.step
                self.decoding[work] = None
                self._context += work.prompt + 1
                heapq.heappush(self._endings, (self.step + work.output - 1, next(self._order), work))
        ended = []
        while self._endings and self._endings[0][0] <= self.step:
            work = heapq.heappop(self._endings)[2]
            if not work.ended:
                self.remove(work)
                ended.append(work)
        return ended

    def remove(self, work: Work[Owner]) -> None:
        if work.ended:
            return
        work.ended = True
        if work in self.decoding:
            del self.decoding[work]
            self._context -= work.prompt + self.produced(work)
        elif work in self._prefilling:
            self._prefilling.remove(work)
        else:
            self.waiting.remove(work)
            return
        self._held -= _private_tokens(work)
        # A prompt's last block is the first to be dropped.
        for block in reversed(work.blocks):
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._held -= BLOCK_TOKENS
                if work.first_step is not None:
                    self._reusable[block] = None

    def _admit(self) -> list[Work[Owner]]:
        admitted = []
        ahead = sum(work.left for work in self._prefilling)
        while self.waiting and self.running < self._most_running and ahead < CHUNK_TOKENS:
            work = self.waiting[0]
            needed = _private_tokens(work) + BLOCK_TOKENS * sum(b not in self._pinned for b in work.blocks)
            if self.running and self._held + needed > self.roofline.cache_tokens:
                break
            for index, block in enumerate(work.blocks):
                if work.cached == index * BLOCK_TOKENS and (block in self._pinned or block in self._reusable):
                    work.cached += BLOCK_TOKENS
                self._reusable.pop(block, None)
                self._pinned[block] = self._pinned.get(block, 0) + 1
            self._held += needed
            while self._reusable and self._held + BLOCK_TOKENS * len(self._reusable) > self.roofline.cache_tokens:
                self._reusable.popitem(last=False)
            work.left = max(1, work.prompt - work.cached)
            ahead += work.left
            self._prefilling.append(self.waiting.popleft())
            admitted.append(work)
        return admitted


def _private_tokens(work: Work[Owner]) -> int:
    return work.prompt + work.output - BLOCK_TOKENS * len(work.blocks)
