"""Tell a frozen engine from a busy one. Both may answer /health, so this looks for work being done."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

import aiohttp
import psutil

from mixfleet.engines.supervisor import Supervisor
from mixfleet.errors import StartError

STALL_S = 30
_LOOKS = 15
# Of vLLM's and llama.cpp's metrics, those that move with each step.
_WORK = re.compile(r"^\S*(?:tokens_total|kv_cache_usage_perc|n_decode_total)(?!_bucket|_created).*$", re.MULTILINE)
_CACHE_USE = re.compile(r"^vllm:kv_cache_usage_perc(?:\{.*\})? ([\d.e+-]+)$", re.MULTILINE)


class Watchdog:
    def __init__(self, supervisor: Supervisor, bytes_out: Callable[[], int], has_callers: Callable[[], bool]) -> None:
        self.cache_use: float | None = None
        self._supervisor = supervisor
        self._bytes_out = bytes_out
        self._has_callers = has_callers
        self._limit_s = supervisor.placement.engine_args.stall_timeout_s or STALL_S
        self._cpu_s = 0.0
        self._busy_looks = 0

    async def until_frozen(self) -> str:
        trial: asyncio.Task[bool] | None = None
        signs: tuple[object, ...] = ()
        work: list[str] = []
        moved = time.monotonic()
        async with self._supervisor.client() as client:
            while (stalled_s := time.monotonic() - moved) < self._limit_s:
                if trial is None and stalled_s > self._limit_s / 3:
                    # Its callers may only be idle, or slow to read.
                    trial = asyncio.create_task(self._answers(client))
                await asyncio.sleep(self._limit_s / _LOOKS)
                seen = await self._work(client)
                work = work if seen is None else seen
                before, signs = signs, (self._bytes_out(), work, self._processes())
                idle = seen is not None and trial is None and not self._has_callers()
                if idle or signs != before or (trial and trial.done() and trial.result()):
                    if trial:
                        trial.cancel()
                    trial, moved = None, time.monotonic()
        return f"the engine made no progress for {self._limit_s:.0f} s, and did not answer a trial request"

    async def _answers(self, client: aiohttp.ClientSession) -> bool:
        try:
            await self._supervisor.try_a_request(client)
        except StartError:
            return False
        return True

    async def _work(self, client: aiohttp.ClientSession) -> list[str] | None:
        """None if it does not answer at all."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(self._limit_s / _LOOKS), client.get("/metrics") as response:
                text = await response.text(errors="replace")
                self.cache_use = max(map(float, _CACHE_USE.findall(text)), default=None)
                return _WORK.findall(text)
        return None

    def _processes(self) -> object:
        """Compiling a kernel starts processes. On the CPU one step can take minutes, and shows as CPU time."""
        assert self._supervisor.process
        pids = self._supervisor.process.tree()
        if not self._supervisor.placement.pool.is_cpu:
            return pids
        with contextlib.suppress(psutil.Error):
            cpu_s = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
            busy, self._cpu_s = cpu_s - self._cpu_s > self._limit_s / _LOOKS / 10, cpu_s
            self._busy_looks += busy
        return self._busy_looks
