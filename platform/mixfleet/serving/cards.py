"""Read each GPU node's cards for the planner, whether or not anything runs on them."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixfleet.hardware import nvml
from mixfleet.hardware.pools import Node

_SAMPLE_S = 0.25
_ANSWER_S = 3


@dataclass(frozen=True)
class CardReadings:
    states: dict[str, nvml.CardState]
    energy: list[tuple[float, dict[str, float]]]
    """When it was read, and each card's counter in joules."""
    now: float
    """On the same clock, which is the node's own."""


class CardReader:
    def __init__(self, cards: tuple[str, ...]) -> None:
        self._cards = cards
        self._samples: deque[tuple[float, dict[str, float]]] = deque(maxlen=240)
        self._task = asyncio.get_event_loop().create_task(self._sample())

    async def read(self) -> CardReadings:
        states = (await asyncio.to_thread(nvml.read_host, ",".join(self._cards))).states
        now, samples = time.monotonic(), list(self._samples)
        self._samples.clear()
        return CardReadings(states, samples, now)

    async def _sample(self) -> None:
        with nvml.energy_counters(self._cards) as read:
            while True:
                self._samples.append((time.monotonic(), read()))
                await asyncio.sleep(_SAMPLE_S)


class CardReaders:
    """One actor on each node with real cards. They end with the planner."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def read(self, nodes: list[Node]) -> dict[str, CardReadings]:
        self._actors = {n.key: self._actors.get(n.key) or _start(n) for n in nodes if n.cards and not n.described}
        asked = list(self._actors)
        answers = await asyncio.gather(*map(self._ask, asked))
        return {node: answer for node, answer in zip(asked, answers, strict=True) if answer}

    async def _ask(self, node: str) -> CardReadings | None:
        try:
            with contextlib.suppress(TimeoutError):
                readings: CardReadings = await asyncio.wait_for(self._actors[node].read.remote(), _ANSWER_S)
                return readings
        except RayError:
            del self._actors[node]
        return None


def _start(node: Node) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node.key, soft=False)
    return (
        ray.remote(CardReader)
        .options(num_cpus=0, scheduling_strategy=strategy, enable_task_events=False)
        .remote(node.cards)
    )
