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
    first_token = answer.first_token if generates else end
    if first_token is None and (decode := _seconds(answer.timings.get("generation_time_ms"))) is not None:
        first_token = end - decode
    return Outcome(first_token, answer.prompt_tokens, answer.output_tokens, answer.cached_tokens)


def add_engine_stages(trace: Trace, answer: Answer, sent: float, end: float, generates: bool) -> None:
    queued, prefill, decode = (
        _seconds(answer.timings.get(key)) for key in ("queue_time_ms", "time_to_first_token_ms", "generation_time_ms")
    )
    if prefill is not None and decode is not None:
        # The engine gives durations. They are laid back from the end, since what it leaves out is
        # mostly the reading and tokenizing of the request.
        at = max(sent, end - (queued or 0) - prefill - decode)
        for name, seconds in (("engine.queue", queued), ("prefill", prefill), ("decode", decode)):
            if seconds is not None:
                trace.add(name, at, at := min(end, at + seconds), _BY_ENGINE)
    elif answer.first_token is not None:
        trace.add("prefill", sent, answer.first_token, _BY_GATEWAY)
        trace.add("decode", answer.first_token, end, _BY_GATEWAY)
    else:
        trace.add("engine" if generates else "prefill", sent, end, _BY_GATEWAY)


def add_totals(trace: Trace, answer: Answer, continuation: Continuation | None) -> None:
    prompt, output, cached = answer.prompt_tokens, answer.output_tokens, answer.cached_tokens
    if continuation:
        prompt, output, cached = continuation.prompt_tokens, continuation.earlier_tokens + (output or 0), None
    for name, count in (("input_tokens", prompt), ("output_tokens", output), ("cache_read.input_tokens", cached)):
        if count is not None:
            trace.attributes[f"gen_ai.usage.{name}"] = count
    if answer.error:
        trace.fail("engine_error")


def _seconds(milliseconds: Any) -> float | None:
    return max(0, milliseconds / 1000) if isinstance(milliseconds, int | float) else None
