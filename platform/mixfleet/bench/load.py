"""Send requests to a live server, at given times or a given concurrency, and time each."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import aiohttp
import orjson

from mixfleet.api.answers import error_message
from mixfleet.api.dialects import OPENAI, Json, documents_in, parse

_SILENCE_S = 1000


@dataclass(frozen=True)
class Shot:
    path: str
    body: Json
    at: float = 0
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Sample:
    sent: float = 0
    """Seconds after the run began."""
    seconds: float = 0
    first_token_s: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None
    pool: str = ""
    format: str = ""
    trace_id: str = ""

    @property
    def token_s(self) -> float | None:
        if self.first_token_s is None or self.output_tokens < 2:
            return None
        return (self.seconds - self.first_token_s) / (self.output_tokens - 1)


def session(url: str, headers: dict[str, str] | None = None) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    headers = {"content-type": "application/json", **(headers or {})}
    return aiohttp.ClientSession(url + "/", headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def fire(
    client: aiohttp.ClientSession,
    shots: Sequence[Shot],
    concurrency: int | None = None,
    done: Callable[[Sample], object] = lambda _: None,
) -> list[Sample]:
    """With no concurrency, each goes at its time whatever became of the others, and is timed from then."""
    began, samples = time.monotonic(), [Sample() for _ in shots]
    pending = zip(shots, samples, strict=True)

    async def one(shot: Shot, sample: Sample, due: float) -> None:
        sample.sent = due - began
        try:
            await _send(client, shot, sample, due)
        except (aiohttp.ClientError, TimeoutError) as error:
            sample.error = f"{type(error).__name__}: {error}"
        sample.seconds = time.monotonic() - due
        done(sample)

    async def user() -> None:
        for shot, sample in pending:
            await one(shot, sample, time.monotonic())

    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(concurrency or 0, len(shots))):
            tasks.create_task(user())
        for shot, sample in () if concurrency else pending:
            await asyncio.sleep(began + shot.at - time.monotonic())
            tasks.create_task(one(shot, sample, min(began + shot.at, time.monotonic())))
    return samples


async def _send(client: aiohttp.ClientSession, shot: Shot, sample: Sample, due: float) -> None:
    async with client.post(shot.path.lstrip("/"), data=orjson.dumps(shot.body), headers=shot.headers) as response:
        sample.pool, sample.format, sample.trace_id = (
            response.headers.get(f"x-mixfleet-{name}", "") for name in ("pool", "format", "trace-id")
        )
        if response.status != 200 or not shot.body.get("stream"):
            document = parse(await response.read()) or {}
            if response.status != 200:
                sample.error = f"{response.status}: {error_message(document)}"
            sample.finish_reason = None if sample.error else "stop"
            _read(document if not sample.error else {}, sample)
            return
        received = bytearray()
        async for data in response.content.iter_any():
            received += data
            if sample.first_token_s is None and any(map(OPENAI.has_token, documents_in(bytes(received)))):
                sample.first_token_s = time.monotonic() - due
    for document in documents_in(bytes(received)):
        _read(document, sample)


def _read(document: Json, sample: Sample) -> None:
    if document.get("error"):
        sample.error = error_message(document)
    for choice in (document.get("choices") or ())[:1]:
        sample.text += (choice.get("delta") or choice.get("message") or {}).get("content") or choice.get("text") or ""
        sample.finish_reason = choice.get("finish_reason") or sample.finish_reason
    if usage := document.get("usage"):
        sample.input_tokens, sample.output_tokens = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
