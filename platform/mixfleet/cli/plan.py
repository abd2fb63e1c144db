"""`mixfleet plan`."""

import typer

from mixfleet.cli.claims import Config, Sources, claims_of, described_fleet, live_fleet
from mixfleet.cli.live import operate
from mixfleet.cli.output import (
    DEFAULT_URL,
    AsJson,
    FleetFile,
    Url,
    print_findings,
    print_json,
    print_table,
    say,
)
from mixfleet.config.changes import Fingerprint, changes
from mixfleet.config.serve_file import read_serve_file
from mixfleet.scheduling.plan import Plan, make_plan

_MEANING = {
    "add": "would be added",
    "restart": "would restart, one replica at a time",
    "retune": "would take new settings, with no restart",
    "keep": "would stay as it is",
    "delete": "would be DELETED, since the file leaves it out",
}


def plan(config: Config, fleet: FleetFile = None, url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show where each model would go, and why not elsewhere. With no --fleet, also what a deploy would change."""
    file = read_serve_file(config)
    sites = described_fleet(fleet, rehearsed=False) if fleet else live_fleet(url)
    result = make_plan(claims_of(file.models, sites, None if fleet else Sources(url)), sites)
    effects = {} if fleet else changes(file.document, operate(url, "GET", "applications", dict[str, Fingerprint]))
    result.warnings.extend(f"{app} {_MEANING[change]}." for app, change in effects.items() if change == "delete")
    if as_json:
        placements = [
            {
                "model": p.model,
                "checkpoint": p.checkpoint.source,
                "format": p.format,
                "pool": p.pool.name,
                "gpus": int(p.gpus) if p.gpus == int(p.gpus) else p.gpus,
                "replicas": replicas,
                "support": p.support.level,
                "context": p.context,
                "cache_tokens": p.layout.cache_tokens(p.context),
            }
            for p, replicas in result.placements.items()
        ]
        findings = {"warnings": [*result.problems, *result.warnings], "problems": result.problems}
        print_json(
            {"placements": placements, "rejected": result.rejected} | findings | ({} if fleet else {"changes": effects})
        )
    else:
        print_placements(result)
        if result.rejected:
            say("\nnot elsewhere", "bold")
        for rejection in result.rejected:
            say(f"  {rejection.model}, {rejection.checkpoint}, on {rejection.pool}: {rejection.reason}.")
        if effects:
            say("\nwith `serve deploy`", "bold")
        for app, change in effects.items():
            say(f"  {app} {_MEANING[change]}")
        print_findings(result.problems, result.warnings)
    raise typer.Exit(int(bool(result.problems)))


def print_placements(result: Plan) -> None:
    print_table(
        ("model", "checkpoint", "format", "pool", "runs", "cards", "replicas", "context"),
        (
            (
                p.model,
                p.checkpoint.source,
                p.format,
                p.pool.name,
                p.support.level,
                f"{p.gpus:g}" if p.gpus else "",
                count,
                f"{p.context:,}",
            )
            for p, count in result.placements.items()
        ),
    )
