"""Start one engine, prove that it works, and stop it."""

import asyncio
import io
import shlex
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp

from mixfleet.checkpoints.download import download
from mixfleet.checkpoints.fingerprints import fingerprints
from mixfleet.engines import failures
from mixfleet.engines.builds import checked_build, forget
from mixfleet.engines.engine import Address, Build, Launch, StartLog
from mixfleet.engines.environment import engine_environment
from mixfleet.engines.evidence import Verdict, judge
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.process import Process, free_port
from mixfleet.errors import ConfigError, StartError
from mixfleet.hardware.nvml import read_host
from mixfleet.hardware.pools import Node
from mixfleet.scheduling.memory import GIB
from mixfleet.scheduling.placement import Placement

# Compiling and capturing graphs takes minutes, and weights may come off a disk at 100 MB/s.
_START_S = 600
_START_S_PER_GIB = 10
_STOP_GRACE_S = 5
_TRIALS: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/completions", {"prompt": "Hello", "max_tokens": 2}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
    "transcribe": ("/v1/audio/transcriptions", {"language": "en", "max_completion_tokens": "2"}),
}


class Supervisor:
    address: Address
    build: Build
    log: StartLog
    verdict: Verdict
    setup: dict[str, str | None]

    def __init__(self, placement: Placement, cards: tuple[str, ...], node: Node) -> None:
        self.placement = placement
        self.engine = ENGINES[placement.engine]
        self.process: Process | None = None
        self._cards = cards
        self._node = node

    async def start(self, enter: Callable[[str], None]) -> None:
        """`enter` is told each stage as it begins."""
        try:
            self.build = await asyncio.to_thread(checked_build, self.placement, self._node)
        except ConfigError as error:
            raise StartError(str(error), "on this host") from None
        enter("downloading")
        weights, adapters = await self._files()
        enter("loading")
        self.process = process = self._spawn(weights, adapters)
        limit = self.placement.engine_args.start_timeout_s
        limit = limit or _START_S + _START_S_PER_GIB * self.placement.layout.weight_bytes / GIB
        try:
            async with asyncio.timeout(limit), self.client() as client:
                await self._until_healthy(process, client)
                enter("verifying")
                await self.try_a_request(client)
                await self._notice_another_build(client)
        except TimeoutError:
            raise failures.hung(self._cards, limit, process.lines) from None
        await self._verify(process)

    async def until_dead(self) -> str:
        """Returns what went wrong."""
        assert self.process
        while (code := self.process.exit_code()) is None:
            await asyncio.sleep(0.2)
        return str(failures.died(code, self.process.lines))

    async def stop(self, gently: bool = True) -> None:
        if self.process:
            await asyncio.to_thread(self.process.stop, _STOP_GRACE_S if gently else 0)

    def client(self) -> aiohttp.ClientSession:
        no_limit = aiohttp.ClientTimeout()
        if isinstance(self.address, str):
            return aiohttp.ClientSession(
                "http://localhost", connector=aiohttp.UnixConnector(self.address), timeout=no_limit
            )
        return aiohttp.ClientSession("http://{}:{}".format(*self.address), timeout=no_limit)

    async def _files(self) -> tuple[Path, dict[str, Path]]:
        placement = self.placement
        if placement.engine == "simulated":
            return Path(placement.checkpoint.location.path), {}
        try:
            adapters = {adapter.name: await asyncio.to_thread(download, adapter) for adapter in placement.adapters}
            return await asyncio.to_thread(download, placement.checkpoint), adapters
        except ConfigError as error:
            raise StartError(str(error).rstrip(".")) from None

    def _spawn(self, weights: Path, adapters: dict[str, Path]) -> Process:
        # A socket's path may be about 100 bytes long, which a deep TMPDIR would exceed.
        folder = Path(tempfile.mkdtemp(prefix="mixfleet-engine-", dir="/tmp"))
        launch = Launch(self.placement, self.build, weights, self._cards, folder, free_port(), adapters)
        self.address = self.engine.address(launch)
        extra = self.engine.environment(launch) | {"MIXFLEET_POOL": self.placement.pool.name}
        command = [*self.build.command, *self.engine.arguments(launch)]
        # Without what differs from one start to the next, so that two commands can be compared.
        names = {launch.socket: "SOCKET", str(weights): "SOURCE", str(launch.port): "PORT"}
        self.setup = {"command": shlex.join(names.get(word, word) for word in command), **fingerprints(weights)}
        return Process(
            command,
            engine_environment(self._cards, extra, self._node.driver),
            cwd=self.engine.working_folder(launch),
            remove=folder,
            echo=print,
        )

    async def _until_healthy(self, process: Process, client: aiohttp.ClientSession) -> None:
        began = time.monotonic()
        while (code := process.exit_code()) is None:
            try:
                async with client.get("/health") as response:
                    if response.status == 200:
                        return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(min(0.5, 0.05 + (time.monotonic() - began) / 20))
        await self.stop()
        forget(self.placement, self.build)
        raise failures.died(code, process.lines)

    async def try_a_request(self, client: aiohttp.ClientSession) -> None:
        path, body = _TRIALS[self.placement.task]
        body = {"model": self.placement.model, **body}
        if self.placement.task == "transcribe":
            content: dict[str, Any] = {"data": aiohttp.FormData(body | {"file": _silence()})}
        else:
            content = {"json": body}
        try:
            async with client.post(path, **content) as response:
                if response.status != 200:
                    said = (await response.text(errors="replace"))[:300]
                    raise StartError(f"the engine answered a trial request with {response.status}: {said}")
        except aiohttp.ClientError as error:
            raise StartError(f"the engine dropped a trial request: {error}") from None

    async def _notice_another_build(self, client: aiohttp.ClientSession) -> None:
        """A wrapper script hides an upgrade from the remembered probe, but the running engine knows."""
        if self.placement.engine != "vllm":
            return
        try:
            async with client.get("/version") as response:
                version = str((await response.json())["version"])
        except (aiohttp.ClientError, ValueError, LookupError):
            return
        if not (self.build.version or "").startswith(version):
            forget(self.placement, self.build)
            self.build = Build(self.build.command, version, self.build.flags)

    async def _verify(self, process: Process) -> None:
        self.log = self.engine.read_log(process.lines)
        real = self._cards and not self._node.described
        states = (await asyncio.to_thread(read_host)).states if real else None
        self.verdict = verdict = judge(self.placement, self._cards, process.tree(), states, self.log)
        if self.build.flags is None and self.placement.engine_args.args and self.placement.engine != "simulated":
            verdict.unverified.append("the engine printed no flag list")
        if verdict.wrong_cards:
            fix = "Check that engine.command keeps CUDA_VISIBLE_DEVICES"
            raise StartError(f"{'; '.join(verdict.wrong_cards)}. {fix}", "on this host")
        if verdict.slow and not self.placement.allow_fallback:
            fix = "Run `mixfleet doctor` on that host, or set allow_fallback to serve all the same"
            raise StartError(f"{'; '.join(verdict.slow)}. {fix}", "on this host")


def _silence() -> io.BytesIO:
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(16_000))
    sound.seek(0)
    return sound
