"""The planner's hands on each node: an actor that reads its cards and downloads weights, and takes no card."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from mixfleet.checkpoints.download import Files, Progress, download, needs_download
from mixfleet.errors import ConfigError
from mixfleet.hardware import nvml
from mixfleet.hardware.pools import Node
from mixfleet.serving.remote import pinned_to

_SAMPLE_S = 0.25
_ANSWER_S = 3
# Files that are here already are found within this time, and so in one visit.
_QUICK_S = 0.3


@dataclass(frozen=True)
class Visit:
    states: dict[str, nvml.CardState]
    energy: list[tuple[float, dict[str, float]]]
    """When it was read, and each card's counter in joules."""
    now: float
    """On the same clock, which is the node's own."""
    downloads: list[Progress]


class Agent:
    def __init__(self, cards: tuple[str, ...]) -> None:
        self._cards = cards
        self._samples: deque[tuple[float, dict[str, float]]] = deque(maxlen=240)
        self._downloads: dict[Files, Progress] = {}
        self._tasks = {asyncio.get_event_loop().create_task(self._sample())} if cards else set()
        # One at a time, so that each sees the disk that the last one left.
        self._turn = asyncio.Lock()

    async def visit(self, wanted: Sequence[Files]) -> Visit:
        """Starts those of `wanted` that are not under way. An ended one is reported once."""
        new = [asyncio.create_task(self._download(files)) for files in wanted if files not in self._downloads]
        self._tasks = {task for task in (*self._tasks, *new) if not task.done()}
        if new:
            await asyncio.wait(new, timeout=_QUICK_S)
        states = (await asyncio.to_thread(nvml.read_host, ",".join(self._cards))).states if self._cards else {}
        progress = [self._downloads.get(files, Progress()) for files in wanted]
        visit = Visit(states, list(self._samples), time.monotonic(), progress)
        self._samples.clear()
        self._downloads = {files: progress for files, progress in self._downloads.items() if not progress.ended}
        return visit

    async def _download(self, files: Files) -> None:
        def note(done: int) -> None:
            self._downloads[files] = Progress(done)

        note(0)
        try:
            queued = await asyncio.to_thread(needs_download, files)
            async with self._turn if queued else contextlib.nullcontext():
                await asyncio.to_thread(download, files, note)
        except Exception as error:
            reason = str(error).rstrip(".") if isinstance(error, ConfigError) else f"{files.source}: {error!r}"
            self._downloads[files] = replace(self._downloads[files], ended=True, failure=reason)
        else:
            self._downloads[files] = replace(self._downloads[files], ended=True)

    async def _sample(self) -> None:
        with nvml.energy_counters(self._cards) as read:
            while True:
                self._samples.append((time.monotonic(), read()))
                await asyncio.sleep(_SAMPLE_S)


class Agents:
    """They end with the planner. A described node gets one only if it runs real engines."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def visit(self, nodes: Sequence[Node], wanted: Mapping[str, Sequence[Files]]) -> dict[str, Visit]:
        needed = [node for node in nodes if not node.described or node.key in wanted or node.key in self._actors]
        self._actors = {node.key: self._actors.get(node.key) or _start(node) for node in needed}
        answers = await asyncio.gather(*(self._ask(node.key, wanted.get(node.key, ())) for node in needed))
        return {node.key: answer for node, answer in zip(needed, answers, strict=True) if answer}

    async def _ask(self, node: str, wanted: Sequence[Files]) -> Visit | None:
        try:
            with contextlib.suppress(TimeoutError):
                visit: Visit = await asyncio.wait_for(self._actors[node].visit.remote(wanted), _ANSWER_S)
                return visit
        except RayError:
            del self._actors[node]
        return None


def _start(node: Node) -> Any:
    cards = () if node.described else node.cards
    return ray.remote(Agent).options(enable_task_events=False, **pinned_to(node.key)).remote(cards)
