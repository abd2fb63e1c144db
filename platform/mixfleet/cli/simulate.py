"""`mixfleet simulate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mixfleet.bench.simulator import Request, Run, Simulation
from mixfleet.bench.workload import MOST_REQUESTS, at_rate, read_trace, repeated
from mixfleet.cli.claims import Config, claims_of, described_fleet
from mixfleet.cli.output import AsJson, p50_p95, print_findings, print_json, print_table, say
from mixfleet.config.serve_file import read_serve_file
from mixfleet.errors import ConfigError, suggest
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.plan import make_plan
from mixfleet.telemetry.statistics import spread_ms


def simulate(
    config: Config,
    fleet: Annotated[Path, typer.Option(metavar="FILE", help="A fleet file.")],
    trace: Annotated[Path, typer.Option(metavar="FILE", help="Azure CSV or Mooncake JSONL.")],
    rate: Annotated[
        float | None, typer.Option(min=0.001, max=1e6, help="Rescale time to this many requests a second.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=MOST_REQUESTS, help="Cut or loop the trace to this many.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="For rows that name no model. Default: the first.")] = None,
    start_s: Annotated[float, typer.Option(min=0, help="How long an engine takes to start.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Try a config on a described fleet and a traffic trace, in virtual time."""
    entries = sorted(read_serve_file(config).models, key=lambda entry: entry.args.name != model)
    sites, arrivals = described_fleet(fleet, rehearsed=True), read_trace(trace)
    names = [entry.args.name for entry in entries]
    if not names:
        raise ConfigError(f"{config} has no model. Add a `mixfleet:model` application.")
    for name in {model, *(arrival.model for arrival in arrivals)} - {None, *names}:
        raise ConfigError(f"{config} has no model `{name}`.{suggest(str(name), names)} It has: {', '.join(names)}.")
    claims = claims_of(entries, sites)
    if unfit := [claim.model.explain() for claim in claims if not claim.model.placements]:
        raise ConfigError("\n".join(unfit))
    arrivals = repeated(arrivals, requests) if requests else arrivals
    models = {claim.model: entry.settings for claim, entry in zip(claims, entries, strict=True)}
    run = Simulation(models, sites, start_s).run(at_rate(arrivals, rate) if rate else arrivals)
    report: dict[str, Any] = {
        "simulated": True,
        "seconds": run.seconds,
        "gpu_hours": {pool: seconds / 3600 for pool, seconds in run.gpu_seconds.items()},
        "models": [_summary(run, entry.args.name, Limits.of(entry.settings.slo)) for entry in entries],
        "problems": make_plan(claims, sites).problems,
    }
    if as_json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(int(bool(report["problems"])))


def _summary(run: Run, model: str, limits: Limits) -> dict[str, Any]:
    requests: list[Request] = [request for request in run.requests if request.model == model]
    answered = [request for request in requests if request.first_token_s is not None]
    good = sum(request.within(limits) for request in requests)
    counts = [replicas[model] for _, replicas in run.replicas]
    return {
        "model": model,
        "requests": len(requests),
        "refused": len(requests) - len(answered),
        "within_limits": good / len(requests) if requests else None,
        "goodput": good / max(run.seconds, 1),
        "ttft_ms": spread_ms(request.first_token_s or 0 for request in answered),
        "tpot_ms": spread_ms(request.token_s for request in answered),
        "replicas": {"min": min(counts), "max": max(counts)},
    }


def _print(report: dict[str, Any]) -> None:
    say(f"Simulated, not measured: {report['seconds']:,.0f} s of traffic. Times are p50 / p95.\n", "bold")
    print_table(
        ("model", "requests", "refused", "in limits", "goodput/s", "first token ms", "token ms", "replicas"),
        (
            (
                *(row["model"], f"{row['requests']:,}", f"{row['refused']:,}"),
                "-" if row["within_limits"] is None else f"{row['within_limits']:.1%}",
                *(f"{row['goodput']:.1f}", p50_p95(row["ttft_ms"]), p50_p95(row["tpot_ms"])),
                "{min} to {max}".format(**row["replicas"]),
            )
            for row in report["models"]
        ),
    )
    say("\nGPU-hours: " + ", ".join(f"{hours:.2f} on {pool}" for pool, hours in report["gpu_hours"].items()))
    print_findings(report["problems"], ())
