"""What `mixfleet bench` prints."""

from pathlib import Path
from typing import Any

from mixfleet.bench.result import Result
from mixfleet.bench.summary import summarize
from mixfleet.cli.output import p50_p95, print_json, print_table, say


def print_result(result: Result, out: Path, as_json: bool) -> None:
    rows = [row for run in result.runs for row in summarize(run)]
    if as_json:
        print_json(result.model_dump(exclude={"runs"}) | {"file": str(out), "summary": rows})
        return

    def figure(row: dict[str, Any], name: str) -> str:
        return "-" if row[name] is None else f"{row[name]:,.{1 if row[name] < 100 else 0}f}"

    say(f"{result.model}{' (simulated)' if result.simulated else ''}. Times are p50 / p95 in ms.", "bold")
    say(f"The first request took {result.first_request_s:.2f} s.\n")
    names = (
        "tokens_per_s_per_user",
        "tokens_per_s",
        "goodput",
        "valid_per_hour",
        "peak_memory_mib",
        "power_w",
        "joules_per_request",
    )
    stages = list(dict.fromkeys(name for row in rows for name in row["stages_ms"]))
    print_table(
        ("run", "served by", "first token", "token", *stages),
        (
            (
                *_named(row),
                p50_p95(row["ttft_ms"]),
                p50_p95(row["tpot_ms"]),
                *(p50_p95(row["stages_ms"].get(s, {})) for s in stages),
            )
            for row in rows
        ),
    )
    say()
    print_table(
        (
            "run",
            "served by",
            "tokens/s/user",
            "tokens/s",
            "goodput/s",
            "valid/hour",
            "peak MiB",
            "W",
            "J/request",
            "not valid",
        ),
        (
            (
                *_named(row),
                *(figure(row, name) for name in names),
                ", ".join(f"{n} {why}" for why, n in row["faults"].items()),
            )
            for row in rows
        ),
    )
    if result.highest_rate is not None:
        say(f"\nThe highest rate tried with 95% of requests within limits is {result.highest_rate:g} a second.")
    say(f"\nThe answers and the setup are in {out}.")


def _named(row: dict[str, Any]) -> tuple[str, str]:
    return f"{row['load']}, {row['cache']}", f"{row['format']} on {row['pool']}" if row["pool"] not in (
        "",
        "all",
    ) else row["pool"] or "none"
