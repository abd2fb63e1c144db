"""Run a workload against a live model, and join each answer with its trace."""

import asyncio
import contextlib
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal

import aiohttp
from pydantic import TypeAdapter

from mixfleet.bench.load import Sample, Shot, fire
from mixfleet.bench.prompts import Prompt
from mixfleet.bench.result import Answered, Cards, Run, model_in
from mixfleet.scheduling.choice import Limits
from mixfleet.status import FleetStatus, ModelStatus
from mixfleet.telemetry.store import RECENT

_POLL_S = 1
# Energy is shared out a few seconds after a request ends.
_ENERGY_LAG_S = 4
_STATUS = TypeAdapter(FleetStatus)


@dataclass(frozen=True)
class Load:
    """With neither, requests go at the trace's own times."""

    rate: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g}/s" if self.rate else "as traced"

    def times(self, prompts: Sequence[Prompt]) -> list[float]:
        traced = [prompt.at or 0 for prompt in prompts]
        if self.rate is None:
            return traced
        if not traced[-1]:
            source = random.Random(0)
            traced = list(accumulate(source.expovariate(1) for _ in prompts))
        return [at * len(prompts) / self.rate / traced[-1] for at in traced]


class Runner:
    def __init__(
        self, client: aiohttp.ClientSession, asked: str, model: ModelStatus, limits: Limits, sampling: dict[str, Any]
    ) -> None:
        self._client, self._asked, self._model, self._limits, self._sampling = client, asked, model, limits, sampling
        self.salts = all(placement.engine in ("vllm", "simulated") for placement in model.placements)
        """Whether its engines can be given an empty prefix cache."""

    async def run(
        self,
        prompts: Sequence[Prompt],
        load: Load,
        cache: Literal["cold", "warm"],
        salt: str,
        done: Callable[[Sample], object],
    ) -> Run:
        """The first run with a salt finds the prefix cache empty."""
        prefix = secrets.token_hex(8)
        shots = [
            self._shot(prompt, at, salt, f"00-{prefix}{index:016x}-{prefix}-01")
            for index, (prompt, at) in enumerate(zip(prompts, load.times(prompts), strict=True))
        ]
        traces: dict[str, Any] = {}
        readings: dict[str, list[tuple[int, float | None]]] = defaultdict(list)
        watching = asyncio.create_task(self._watch(prefix, traces, readings))
        began = time.monotonic()
        try:
            samples = await fire(self._client, shots, load.concurrency, done)
        finally:
            watching.cancel()
        seconds = time.monotonic() - began
        await asyncio.sleep(_ENERGY_LAG_S if readings else _POLL_S / 2)
        await self._fetch_traces(prefix, traces)
        answers = [self._judge(n, prompts[n], sample, traces.get(sample.trace_id)) for n, sample in enumerate(samples)]
        cards = {}
        for pool, seen in readings.items():
            watts = [power for _, power in seen if power is not None]
            cards[pool] = Cards(peak_memory_mib=max(used for used, _ in seen), power_w=fmean(watts) if watts else None)
        return Run(load=str(load), cache=cache, seconds=seconds, answers=answers, cards=cards)

    def _shot(self, prompt: Prompt, at: float, salt: str, traceparent: str) -> Shot:
        body = dict(prompt.body)
        text = body.pop("prompt", None) or body.pop("input", None)
        if self._model.task != "generate":
            return Shot("/v1/embeddings", {"model": self._asked, "input": text}, at, {"traceparent": traceparent})
        body = self._sampling | body | {"model": self._asked, "stream": True, "stream_options": {"include_usage": True}}
        if self.salts:
            body |= {"cache_salt": f"{salt}-{prompt.round}"} | ({"ignore_eos": True} if prompt.fixed_length else {})
        if prompt.fixed_length:
            return Shot("/v1/completions", body | {"prompt": text}, at, {"traceparent": traceparent})
        body.setdefault("messages", [{"role": "user", "content": text}])
        return Shot("/v1/chat/completions", body, at, {"traceparent": traceparent})

    def _judge(self, index: int, prompt: Prompt, sample: Sample, trace: dict[str, Any] | None) -> Answered:
        stages: dict[str, float] = defaultdict(float)
        for stage in trace["stages"] if trace else ():
            stages[stage["name"]] += stage["seconds"]
        return Answered(
            prompt=index,
            sample=sample,
            fault="error" if sample.error else prompt.fault(sample.text, sample.finish_reason),
            in_limits=not sample.error
            and self._limits.met_by(sample.first_token_s or sample.seconds, sample.token_s or 0),
            stages=stages,
            joules=trace["joules"] if trace else None,
        )

    async def _fetch_traces(self, prefix: str, traces: dict[str, Any]) -> None:
        query = {"id": prefix, "within_s": str(2 * _ENERGY_LAG_S), "limit": str(RECENT)}
        with contextlib.suppress(aiohttp.ClientError):
            async with self._client.get("traces", params=query, raise_for_status=True) as response:
                traces |= {trace["id"]: trace for trace in (await response.json())["traces"]}

    async def _watch(
        self, prefix: str, traces: dict[str, Any], readings: dict[str, list[tuple[int, float | None]]]
    ) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._client.get("status", raise_for_status=True) as response:
                    fleet = _STATUS.validate_json(await response.read())
                ours = {r.id for placement in model_in(fleet, self._asked).placements for r in placement.replicas}
                for pool in fleet.pools:
                    if cards := [card for card in pool.cards if card.used_mib and ours.intersection(card.replicas)]:
                        watts = [card.power_w for card in cards if card.power_w is not None]
                        peak = max(card.used_mib or 0 for card in cards)
                        readings[pool.name].append((peak, sum(watts) if len(watts) == len(cards) else None))
            await asyncio.sleep(_POLL_S)
            await self._fetch_traces(prefix, traces)
