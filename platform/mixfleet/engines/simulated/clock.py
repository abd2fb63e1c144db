"""Runs a batcher in real time."""

import asyncio
import time
from dataclasses import dataclass, field

from mixfleet.engines.simulated.batcher import Batcher, Work
from mixfleet.engines.simulated.roofline import Roofline

# On a busy machine a late step is made up for, but only by this much.
_MOST_LAG_S = 0.25


@dataclass(eq=False)
class Progress:
    streams: bool
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0
    first_token: float = 0
    last_token: float = 0


class Clock:
    def __init__(self, roofline: Roofline, most_running: int) -> None:
        self.batcher: Batcher[Progress] = Batcher(roofline, most_running)
        self._task: asyncio.Task[None] | None = None

    def add(self, work: Work[Progress]) -> None:
        self.batcher.waiting.append(work)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        due = time.monotonic()
        while self.batcher.busy:
            steps = self.batcher.plan()
            now = time.monotonic()
            for work in steps.admitted:
                work.owner.admitted = now
            due = max(due, now - _MOST_LAG_S) + steps.seconds
            await asyncio.sleep(max(0, due - now))
            now = time.monotonic()
            for work in steps.prefilled:
                work.owner.first_token = now
            for work in self.batcher.complete(steps):
                work.owner.last_token = now
                work.owner.changed.set()
            for work in self.batcher.decoding:
                if work.owner.streams:
                    work.owner.changed.set()
