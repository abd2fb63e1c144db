"""The simulated engine, in virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Generic

from mixfleet.engines.simulated.batcher import Batcher, Owner, Steps, Work

_ANY_NUMBER = 1 << 30


class Events:
    def __init__(self) -> None:
        self.now = 0.0
        self._order = itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []

    def at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (when, next(self._order), action))

    def run(self) -> None:
        while self._due:
            self.now, _, action = heapq.heappop(self._due)
            action()


class VirtualEngine(Generic[Owner]):
    """Runs of steps that only decode are taken as one event, and cut short when a request arrives."""

    def __init__(
        self,
        events: Events,
        batcher: Batcher[Owner],
        on_first_token: Callable[[Work[Owner]], None],
        on_end: Callable[[Work[Owner]], None],
    ) -> None:
        self.batcher = batcher
        self._events = events
        self._on_first_token = on_first_token
        self._on_end = on_end
        self._steps: Steps[Owner] | None = None
        self._began = 0.0

    def add(self, work: Work[Owner]) -> None:
        self.batcher.waiting.append(work)
        if self._steps is None:
            self._begin(self.batcher.plan(_ANY_NUMBER), self._events.now)
        elif self._steps.count > 1:
            count = self.batcher.steps_within(self._events.now - self._began)
            if count < self._steps.count:
                self._begin(Steps(count, self.batcher.decode_seconds(count)), self._began)

    def _begin(self, steps: Steps[Owner], when: float) -> None:
        self._steps, self._began = steps, when
        self._events.at(when + steps.seconds, lambda: self._complete(steps))

    def _complete(self, steps: Steps[Owner]) -> None:
        if steps is not self._steps:
            return
        ended = self.batcher.complete(steps)
        self._steps = None
        if self.batcher.busy:
            self._begin(self.batcher.plan(_ANY_NUMBER), self._events.now)
        for work in steps.prefilled:
            self._on_first_token(work)
        for work in ended:
            self._on_end(work)
