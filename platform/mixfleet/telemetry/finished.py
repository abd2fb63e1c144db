"""A finished trace, small and flat enough to send to the planner for every request."""

from typing import Any, Literal, NamedTuple

import orjson

from mixfleet.telemetry.trace import Trace

Result = Literal["good", "late", "failed", "refused", "cancelled", "started"]
Stint = tuple[str, float, float]
"""A replica, and when a request began and ceased to run on it."""


class Finished(NamedTuple):
    id: str
    at: float
    """Unix time of its start."""
    seconds: float
    result: Result
    key: str
    model: str
    format: str
    pool: str
    first_token_s: float | None
    token_s: float | None
    input_tokens: int
    output_tokens: int
    stages: list[tuple[str, float]]
    detail: bytes
    """The rest, as JSON. Few traces are ever looked at, so it stays unparsed."""
    stints: list[Stint]

    @property
    def day(self) -> int:
        return int(self.at // 86_400)

    def document(self, slow: bool, joules: float | None) -> dict[str, Any]:
        name, start, attributes, stages = orjson.loads(self.detail)
        summary = {field: getattr(self, field) for field in self._fields[:-3]}
        timeline = [{"name": n, "start_s": a - start, "seconds": b - a, "attributes": more} for n, a, b, more in stages]
        return summary | {"name": name, "slow": slow, "joules": joules, "attributes": attributes, "stages": timeline}


def finish(trace: Trace, result: Result) -> Finished:
    read = trace.attributes.get
    return Finished(
        trace.hex_id,
        trace.epoch + trace.start,
        trace.end - trace.start,
        result,
        str(read("mixfleet.key", "")),
        str(read("gen_ai.request.model", "")),
        str(read("mixfleet.format", "")),
        str(read("mixfleet.pool", "")),
        trace.first_token_s,
        trace.token_s,
        int(read("gen_ai.usage.input_tokens", 0)),
        int(read("gen_ai.usage.output_tokens", 0)),
        [(name, end - start) for name, start, end, _ in trace.stages],
        orjson.dumps((trace.name, trace.start, trace.attributes, trace.stages)),
        trace.stints,
    )
