"""`mixfleet usage`."""

import csv
import sys
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

import typer

from mixfleet.cli.live import ask
from mixfleet.cli.output import DEFAULT_URL, AsJson, Url, print_json, print_table, say
from mixfleet.cli.trace import seconds_since
from mixfleet.errors import ConfigError, MixfleetError

_GROUPS = ("day", "key", "model", "pool")
_SUMS = ("requests", "failures", "input_tokens", "output_tokens", "joules")


def usage(
    by: Annotated[list[str] | None, typer.Option(help="Any of day, key, model and pool. Default: all four.")] = None,
    since: Annotated[str | None, typer.Option(help="The first day in UTC, as in 2027-01-31 or 7d.")] = None,
    until: Annotated[str | None, typer.Option(help="The last day.")] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Report requests, tokens and energy."""
    asked = {name.strip().lower() for words in by or _GROUPS for name in words.split(",")}
    for name in asked - set(_GROUPS):
        raise ConfigError(f"--by: `{name}` is not one of {', '.join(_GROUPS)}.")
    groups = [name for name in _GROUPS if name in asked]
    report = ask(url, "/usage", params={"by": groups, "since": _day(since), "until": _day(until)})
    if problem := report.get("problem"):
        raise MixfleetError(problem)
    columns = [*groups, *_SUMS]
    if as_json:
        print_json(report)
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([columns, *([_inert(row[name]) for name in columns] for row in report["usage"])])
    else:
        print_table(columns, ([_shown(row[name]) for name in columns] for row in report["usage"]))
        for row in report["idle"]:
            say(f"idle {' '.join(row[name] for name in ('day', 'pool') if name in row)}: {row['joules']:,.0f} J")


def _day(text: str | None) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        return (datetime.now(UTC) - timedelta(seconds=min(seconds_since(text or ""), 1e10))).date()


def _shown(value: object) -> object:
    return f"{value:,.0f}" if isinstance(value, int | float) else value


def _inert(value: object) -> object:
    """A spreadsheet would run a name that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
