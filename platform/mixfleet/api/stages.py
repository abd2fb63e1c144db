"""Turn what was timed into the stages of a trace, and into what the router learns from."""

from typing import Any

from mixfleet.api.admission import Ticket
from mixfleet.api.answers import Answer
from mixfleet.api.continuation import Continuation
from mixfleet.scheduling.job import Outcome
from mixfleet.telemetry.trace import Attributes, Trace

_BY_ENGINE: Attributes = {"mixfleet.timed_by": "engine"}
_BY_GATEWAY: Attributes = {"mixfleet.timed_by": "gateway"}


def add_gateway_stages(trace: Trace, ticket: Ticket, began: float, end: float) -> None:
    job = ticket.job
    if ticket.loaded:
        trace.add("load", began, began := ticket.loaded)
    trace.add("queue", began, job.sent or end)
    if job.lane is None:
        return
    endpoint = job.lane.endpoint
    chosen: Attributes = {
        "mixfleet.pool": endpoint.pool,
        "mixfleet.format": endpoint.format,
        "mixfleet.replica": endpoint.id,
    }
    if endpoint.engine == "simulated":
        chosen["mixfleet.simulated"] = True
    trace.attributes |= chosen
    cached = job.uncached < job.prompt / 2
    why: Attributes = {
        "mixfleet.route.reason": "it has the prefix cached" if cached else "it is left with the most room",
        "mixfleet.route.turn": job.turn,
        "mixfleet.route.candidates": len(ticket.router.lanes),
        "mixfleet.route.predicted_ttft_ms": 1000 * job.first_token_s,
        "mixfleet.route.predicted_tpot_ms": 1000 * job.token_s,
    }
    trace.add("route", max(began, job.sent), end, chosen | why)


def outcome_of(answer: Answer, end: float, generates: bool) -> Outcome:
    first_token = _first_token(answer, end) if generates else end
    return Outcome(first_token, answer.prompt_tokens, answer.output_tokens, answer.cached_tokens)


def add_engine_stages(trace: Trace, answer: Answer, sent: float, end: float, generates: bool) -> None:
    """They fill the time from `sent` to `end`, so that a request's stages add up to its duration."""
    first_token = _first_token(answer, end)
    if first_token is None:
        trace.add("engine" if generates else "prefill", sent, end, _BY_GATEWAY)
        return
    first_token = max(sent, first_token)
    queued, prefill = (_seconds(answer.timings.get(key)) for key in ("queue_time_ms", "time_to_first_token_ms"))
    if queued is not None and prefill is not None:
        # All that comes before prefill counts as queueing, the reading and tokenizing of the request too.
        began = max(sent, first_token - prefill)
        trace.add("engine.queue", sent, began, _BY_ENGINE | {"mixfleet.scheduler_wait_ms": 1000 * queued})
        trace.add("prefill", began, first_token, _BY_ENGINE)
    else:
        trace.add("prefill", sent, first_token, _BY_GATEWAY)
    trace.add("decode", first_token, end, _BY_GATEWAY if answer.first_token else _BY_ENGINE)
    if trace.first_token_s is None:
        trace.first_token_s = trace.attributes["gen_ai.response.time_to_first_chunk"] = first_token - trace.start


def add_totals(trace: Trace, answer: Answer, continuation: Continuation | None, many: bool) -> None:
    """A stream that was cut off has no usage, so its chunks are counted, each of which has a token or more."""
    prompt, output, cached = answer.prompt_tokens, answer.output_tokens, answer.cached_tokens
    if output is None and answer.chunks:
        output, trace.attributes["mixfleet.usage.partial"] = answer.chunks, True
    if continuation:
        prompt, output, cached = continuation.prompt_tokens, continuation.earlier_tokens + (output or 0), None
    if trace.first_token_s is not None and output and output > 1 and not many:
        trace.token_s = (trace.end - trace.start - trace.first_token_s) / (output - 1)
    trace.attributes |= answer.facts
    for name, count in (("input_tokens", prompt), ("output_tokens", output), ("cache_read.input_tokens", cached)):
        if count is not None:
            trace.attributes[f"gen_ai.usage.{name}"] = count
    if answer.error:
        trace.fail("engine_error")


def _first_token(answer: Answer, end: float) -> float | None:
    decode = _seconds(answer.timings.get("generation_time_ms"))
    return answer.first_token or (None if decode is None else end - decode)


def _seconds(milliseconds: Any) -> float | None:
    return max(0, milliseconds / 1000) if isinstance(milliseconds, int | float) else None
