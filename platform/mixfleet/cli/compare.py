"""`mixfleet compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mixfleet.bench.comparison import Estimate, compare_runs, setup_changes
from mixfleet.bench.result import Result, live_setup
from mixfleet.cli.live import fleet_status
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url, print_findings, print_json, print_table, say
from mixfleet.errors import ConfigError


def compare(
    before: Annotated[Path, typer.Argument(help="A result of `mixfleet bench`.")],
    after: Annotated[Path | None, typer.Argument(help="Another. With none, the live setup is compared.")] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Put two results side by side, or say whether one still describes the live setup."""
    old = Result.read(before)
    finding = _two_results(old, Result.read(after), as_json) if after else _against_live(old, url, as_json)
    raise typer.Exit(int(finding))


def _against_live(old: Result, url: str, as_json: bool) -> bool:
    live = live_setup(fleet_status(url), old.model)
    changes = setup_changes(old.setup, live)
    unknown = [name for name, value in live.items() if old.setup.get(name) and not value]
    if as_json:
        print_json({"retest": bool(changes), "changes": changes, "unknown": unknown})
    else:
        say("Retest, since this has changed:" if changes else "The live setup is the one that was measured.", "bold")
        _print_changes(changes)
        print_findings((), [f"with no replica running, {', '.join(unknown)} could not be checked."] if unknown else ())
    return bool(changes)


def _two_results(old: Result, new: Result, as_json: bool) -> bool:
    later = {run.name: run for run in new.runs}
    runs = {run.name: compare_runs(run, later[run.name]) for run in old.runs if run.name in later}
    if not runs and (old.highest_rate is None or new.highest_rate is None):
        raise ConfigError("The two results have no load in common. Run bench with the same --rate or --concurrency.")
    changes = setup_changes(old.setup, new.setup)
    fell = [f"{name}: {row.measure}" for name, rows in runs.items() for row in rows if row.fell]
    if old.highest_rate and new.highest_rate is not None and new.highest_rate < old.highest_rate / 1.3:
        fell.append(f"the highest rate, from {old.highest_rate:g} to {new.highest_rate:g} a second")
    warnings = ["more than one thing differs, so the change cannot be put down to one of them."] * (len(changes) > 1)
    warnings += ["simulated engines say nothing about real cards."] * (old.simulated or new.simulated)
    if as_json:
        print_json({"runs": runs, "changes": changes, "fell": fell, "warnings": warnings})
        return bool(fell)
    for label, result in (("before", old), ("after", new)):
        say(f"{label}: {result.model}, {result.at[:16]}" + (f", {result.note}" if result.note else ""))
    for name, rows in runs.items():
        say()
        print_table(
            (name, "before (95% interval)", "after", "change", ""),
            ((row.measure, *map(_shown, (row.before, row.after, row.change)), "worse" * row.fell) for row in rows),
        )
    say("\nThe setup differs in:" if changes else "\nThe setup is the same.", "bold")
    _print_changes(changes)
    print_findings([f"worse at {what}" for what in fell], warnings)
    return bool(fell)


def _shown(estimate: Estimate) -> str:
    return f"{estimate.value:,.1f} ({estimate.low:,.1f} to {estimate.high:,.1f})"


def _print_changes(changes: dict[str, tuple[Any, Any]]) -> None:
    for name, values in changes.items():
        was, now = (", ".join(value) if isinstance(value, list) else value for value in values)
        say(f"  {name}: {was}\n  {' ' * (len(name) - 2)}->  {now}")
