"""`mixfleet plan`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.checkpoints.adapter import read_adapter
from mixfleet.checkpoints.checkpoint import Checkpoint, read_checkpoint
from mixfleet.cli.live import fleet_status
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
from mixfleet.config.serve_file import ModelEntry, read_serve_file
from mixfleet.errors import ConfigError
from mixfleet.hardware.fleet_file import read_fleet_file
from mixfleet.hardware.pools import nodes_of
from mixfleet.scheduling.fit import check_pool_name, fit_model
from mixfleet.scheduling.fleet import Fleet, fleet_of
from mixfleet.scheduling.minimums import Claim
from mixfleet.scheduling.plan import Plan, make_plan

Config = Annotated[Path, typer.Argument(help="A Serve config.")]


def plan(config: Config, fleet: FleetFile = None, url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show where each model would go, and why not elsewhere. With no --fleet, on the live fleet."""
    models = read_serve_file(config).models
    sites = described_fleet(fleet, rehearsed=False) if fleet else fleet_of(fleet_status(url).nodes)
    result = make_plan(claims_of(models, sites), sites)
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
        print_json({"placements": placements, "rejected": result.rejected} | findings)
    else:
        print_placements(result)
        say("\nnot elsewhere" if result.rejected else "", "bold")
        for rejection in result.rejected:
            say(f"  {rejection.model}, {rejection.checkpoint}, on {rejection.pool}: {rejection.reason}.")
        print_findings(result.problems, result.warnings)
    raise typer.Exit(int(bool(result.problems)))


def described_fleet(path: Path, rehearsed: bool) -> Fleet:
    return fleet_of(node for host in read_fleet_file(path) for node in nodes_of(host, rehearsed))


def claims_of(models: Sequence[ModelEntry], fleet: Fleet) -> list[Claim]:
    owners = {(entry.source, entry.revision): model.args.name for model in models for entry in model.args.checkpoints}

    def read(key: tuple[str, str | None]) -> Checkpoint:
        try:
            return read_checkpoint(*key)
        except ConfigError as error:
            raise ConfigError(f"{owners[key]}: {error}") from None

    with ThreadPoolExecutor(8) as threads:
        checkpoints = dict(zip(owners, threads.map(read, owners), strict=True))
    claims = []
    for model in models:
        for name in model.settings.replicas.pools:
            check_pool_name(model.args.name, name, fleet)
        own = [checkpoints[entry.source, entry.revision] for entry in model.args.checkpoints]
        adapters = [read_adapter(name, source) for name, source in model.args.adapters.items()]
        claims.append(Claim(fit_model(model.args, own, fleet, adapters), model.settings.replicas))
    return claims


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
