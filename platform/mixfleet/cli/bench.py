"""`mixfleet bench`."""

import asyncio
import hashlib
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mixfleet.bench.load import session
from mixfleet.bench.prompts import Prompt, made_up, read_prompts, read_schema
from mixfleet.bench.result import Result, Run, live_setup, model_in
from mixfleet.bench.runner import Load, Runner
from mixfleet.bench.workload import Arrival, read_trace, repeated
from mixfleet.cli.bench_report import print_result
from mixfleet.cli.live import base_url, fleet_status, key_header
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.scheduling.choice import Limits

_SYNTHETIC_REQUESTS = 64
_SEARCH_RUNS = 10
_SEARCH_S = 20
_IN_LIMITS = 0.95
_MOST_REQUESTS = 100_000


def bench(
    model: Annotated[str, typer.Argument(help="A live model, or model:format.")] = "chat",
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own prompts, as JSONL.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Azure CSV or Mooncake JSONL.")] = None,
    input_tokens: Annotated[int, typer.Option(min=1, max=10**7, help="Of synthetic prompts.")] = 256,
    output_tokens: Annotated[int, typer.Option(min=1, help="Of synthetic answers.")] = 64,
    requests: Annotated[int | None, typer.Option(min=1, max=_MOST_REQUESTS, help="In each run.")] = None,
    rate: Annotated[list[float] | None, typer.Option(min=0.001, max=1e5, help="Requests a second. May repeat.")] = None,
    concurrency: Annotated[list[int] | None, typer.Option(min=1, help="Requests at once. May repeat.")] = None,
    find_rate: Annotated[bool, typer.Option("--find-rate", help="Search for the highest rate within limits.")] = False,
    cold_only: Annotated[bool, typer.Option("--cold-only", help="Do not repeat each run on a warm cache.")] = False,
    ttft_ms: Annotated[float | None, typer.Option(min=0.001, help="Default: the model's slo.")] = None,
    tpot_ms: Annotated[float | None, typer.Option(min=0.001, help="Default: the model's slo.")] = None,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    max_tokens: Annotated[int, typer.Option(min=1, help="For prompts that set none.")] = 1024,
    schema: Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON schema for every answer.")] = None,
    note: Annotated[str, typer.Option(help="Kept in the result.")] = "",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: bench-TIME.json.")] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Measure a live model's speed, energy and share of valid answers."""
    if (prompts and trace) or (schema and not prompts):
        raise ConfigError("Give --prompts or --trace, not both. --schema goes with --prompts.")
    began = datetime.now(UTC)
    out = out or Path(f"bench-{began:%Y%m%d-%H%M%S}.json")
    if out.exists() or not out.absolute().parent.is_dir():
        raise ConfigError(f"{out} exists already, or its folder does not. Choose another with --out.")
    if prompts:
        work = read_prompts(prompts, read_schema(schema) if schema else None)
        work = list(islice(cycle(work), requests or len(work)))
    elif trace:
        arrivals = read_trace(trace)
        work = made_up(repeated(arrivals, requests or min(len(arrivals), _MOST_REQUESTS)))
    else:
        work = made_up([Arrival(0, input_tokens, output_tokens)] * (requests or _SYNTHETIC_REQUESTS))
    served = model_in(fleet_status(url), model)
    if served.task not in ("generate", "embed"):
        raise ConfigError(f"`{model}` is for the task {served.task}, and bench measures text and embedding models.")
    ttft_ms, tpot_ms = ttft_ms or served.traffic.ttft_limit_ms, tpot_ms or served.traffic.tpot_limit_ms
    limits = Limits((ttft_ms or math.inf) / 1000, (tpot_ms or math.inf) / 1000)
    if find_rate and not limits:
        raise ConfigError("--find-rate needs limits. Give --ttft-ms or --tpot-ms, or set the model's `slo`.")
    loads = [*(Load(rate=each) for each in rate or ()), *(Load(concurrency=each) for each in concurrency or ())]
    loads = loads or ([] if find_rate else [Load()] if trace else [Load(concurrency=1), Load(concurrency=8)])
    sampling = {"temperature": temperature, "max_tokens": max_tokens}
    digest = hashlib.sha256(repr(work).encode()).hexdigest()[:16]
    result = Result(model=model, note=note, at=began.isoformat(), simulated=False, setup={}, first_request_s=0, runs=[])

    async def measure() -> None:
        async with session(base_url(url), key_header()) as client:
            await _measure(Runner(client, model, served, limits, sampling), work, loads, cold_only, find_rate, result)

    try:
        asyncio.run(measure())
    except KeyboardInterrupt:
        if not result.runs:
            raise
    result.simulated = any(placement.engine == "simulated" for placement in served.placements)
    result.setup = {"sampling": sampling, "limits": {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms}}
    result.setup["workload"] = f"{len(work)} {'prompts' if prompts else 'made-up prompts'}, {digest}"
    try:
        result.setup |= live_setup(fleet_status(url), model)
    finally:
        result.write(out)
    print_result(result, out, as_json)
    raise typer.Exit(int(any(answer.sample.error for run in result.runs for answer in run.answers)))


async def _measure(
    runner: Runner, work: list[Prompt], loads: list[Load], cold_only: bool, find_rate: bool, result: Result
) -> None:
    columns = (TextColumn("{task.description}"), MofNCompleteColumn(), TimeElapsedColumn())

    async def run(prompts: list[Prompt], load: Load, cache: Literal["cold", "warm"], salt: str) -> Run:
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(f"{load}, {cache}", total=len(prompts))
            return await runner.run(prompts, load, cache, salt, lambda _: progress.advance(task))

    (first,) = (await run(work[:1], Load(concurrency=1), "cold", secrets.token_hex(8))).answers
    if first.sample.error:
        raise MixfleetError(f"The first request failed: {first.sample.error}")
    result.first_request_s = first.sample.seconds
    for load in loads:
        salt = secrets.token_hex(8)
        result.runs.append(await run(work, load, "cold", salt))
        if not cold_only:
            result.runs.append(await run(work, load, "warm", salt))
    if find_rate:

        async def holds(rate: float) -> bool:
            # A run that is over in a moment would pass at any rate, so it lasts at least a few requests' time.
            count = min(max(len(work), int(rate * min(_SEARCH_S, 10 * result.first_request_s))), _MOST_REQUESTS)
            result.runs.append(await run(_repeated(work, count), Load(rate=rate), "cold", secrets.token_hex(8)))
            return sum(answer.in_limits for answer in result.runs[-1].answers) >= _IN_LIMITS * count

        result.highest_rate = await _highest_rate(holds, 1 / max(result.first_request_s, 0.01))


def _repeated(work: list[Prompt], count: int) -> list[Prompt]:
    """Later rounds have no times of their own, and a salt that keeps them off the first round's cache."""
    if count == len(work):
        return work
    return [replace(work[n % len(work)], at=None, round=n // len(work)) for n in range(count)]


async def _highest_rate(holds: Callable[[float], Awaitable[bool]], rate: float) -> float:
    low, high = 0.0, math.inf
    for tried in range(_SEARCH_RUNS):
        rate = float(f"{rate:.3g}")
        low, high = (rate, high) if await holds(rate) else (low, rate)
        if high < 1.15 * low or (not low and tried > 1):
            break
        rate = 3 * low if high == math.inf else math.sqrt(low * high) if low else high / 2
    return low
