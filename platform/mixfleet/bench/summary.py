"""A run's figures, for each pool and format that served it."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from mixfleet.bench.result import Answered, Cards, Run
from mixfleet.telemetry.statistics import percentile, spread_ms


def summarize(run: Run) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for answer in run.answers:
        groups[answer.sample.pool, answer.sample.format].append(answer)
    rows = [_row(run, pool, format, answers) for (pool, format), answers in sorted(groups.items())]
    return rows if len(rows) == 1 else [*rows, _row(run, "all", "all", run.answers)]


def _row(run: Run, pool: str, format: str, answers: list[Answered]) -> dict[str, Any]:
    samples = [answer.sample for answer in answers if not answer.sample.error]
    stages = dict.fromkeys(name for answer in answers for name in answer.stages)
    joules = [answer.joules for answer in answers if answer.joules is not None]
    return {
        "load": run.load,
        "cache": run.cache,
        "pool": pool,
        "format": format,
        "requests": len(answers),
        "ttft_ms": spread_ms(s.first_token_s for s in samples if s.first_token_s is not None),
        "tpot_ms": spread_ms(s.token_s for s in samples if s.token_s is not None),
        "duration_ms": spread_ms(s.seconds for s in samples),
        "stages_ms": {name: spread_ms(a.stages[name] for a in answers if name in a.stages) for name in stages},
        "tokens_per_s_per_user": percentile((1 / s.token_s for s in samples if s.token_s), 50),
        "tokens_per_s": sum(s.output_tokens for s in samples) / run.seconds,
        "goodput": sum(answer.in_limits for answer in answers) / run.seconds,
        "valid_per_hour": 3600 * sum(answer.fault is None for answer in answers) / run.seconds,
        "faults": dict(Counter(answer.fault for answer in answers if answer.fault)),
        "joules_per_request": fmean(joules) if joules else None,
        **run.cards.get(pool, Cards()).model_dump(),
    }
