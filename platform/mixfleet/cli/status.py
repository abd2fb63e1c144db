"""`mixfleet status`."""

import typer

from mixfleet.cli.live import fleet_status
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url, print_findings, print_json, print_table, say
from mixfleet.status import ModelStatus, ReplicaStatus

_DECISIONS_SHOWN = 8
_HOSTS_SHOWN = 12


def status(url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show pools, hosts, replicas and queues, and why anything is pending or degraded."""
    fleet = fleet_status(url)
    if as_json:
        print_json(fleet)
        raise typer.Exit(0 if fleet.well else 1)
    print_table(
        ("pool", "hosts", "cards in use", "GiB each"),
        (
            (
                pool.name + (" (described)" if pool.described else ""),
                ", ".join(pool.hosts[:6]) + (", ..." if len(pool.hosts) > 6 else ""),
                f"{sum(bool(card.replicas) for card in pool.cards)} of {len(pool.cards)}" if pool.cards else "",
                round(pool.memory_mib / 1024) or "",
            )
            for pool in fleet.pools
        ),
    )
    notable = [host for host in fleet.hosts if host.state != "up" or host.gateway or len(fleet.hosts) <= _HOSTS_SHOWN]
    say()
    print_table(
        ("host", "state", "replicas", "gateway", "driver"),
        ((host.name, host.state, host.replicas, "yes" * host.gateway, host.driver) for host in notable),
    )
    if fleet.downloads:
        say("\ndownloads", "bold")
    for download in fleet.downloads:
        say(f"  {download}")
    for model in fleet.models:
        _print_model(model)
    if fleet.decisions:
        say("\nrecent decisions", "bold")
    for decision in fleet.decisions[:_DECISIONS_SHOWN]:
        change = f"{decision.placement} {decision.before} -> {decision.after}"
        say(f"  {decision.ago_s:.0f} s ago  {decision.model}: {change}: {decision.reason}")
    say()
    for app in fleet.deploying:
        say(f"starting: {app}")
    print_findings(fleet.problems, fleet.warnings)
    raise typer.Exit(0 if fleet.well else 1)


def _print_model(model: ModelStatus) -> None:
    state = "ready" if model.ready else "not ready"
    say(
        f"\n{model.name}: {state}; {model.task}, context {model.context:,}; "
        f"{model.requests_per_s:.1f} requests/s, {model.waiting} waiting",
        "bold",
    )
    for placement in model.placements:
        cards = f", {placement.gpus:g} card(s) each" if placement.gpus else ""
        say(
            f"  {placement.format} on {placement.pool} ({placement.support}, {placement.engine}{cards}): "
            f"{placement.ready} of {placement.wanted} ready" + (f"; {placement.pending}" if placement.pending else "")
        )
        for replica in placement.replicas:
            say(f"    {_describe(replica)}")
            if replica.kernels:
                say(f"      kernels: {'; '.join(replica.kernels)}", "dim")
            if replica.unverified:
                say(f"      unverified: {'; '.join(replica.unverified)}", "dim")


def _describe(replica: ReplicaStatus) -> str:
    facts = [
        f"{'degraded' if replica.degraded else replica.state} for {replica.for_s:.0f} s",
        f"{replica.requests} running",
    ]
    if replica.token_ms:
        facts.append(f"{replica.token_ms:.0f} ms a token")
    return f"{replica.id} on {' '.join([replica.host, *(card[:12] for card in replica.cards)])}: {', '.join(facts)}"
