"""What the commands have in common: options, and how they print."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from rich.console import Console
from rich.table import Table

from mixfleet.errors import MixfleetError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FleetFile = Annotated[Path | None, typer.Option("--fleet", metavar="FILE", help="A fleet file.")]
Url = Annotated[str, typer.Option(envvar="MIXFLEET_URL", help="The gateway.")]
Yes = Annotated[bool, typer.Option("--yes", help="Go on after a warning, without asking.")]
DEFAULT_URL = "http://127.0.0.1:8000"

# Names and messages come from users and engines, so nothing in them is read as markup.
console = Console(
    markup=False, highlight=False, emoji=False, soft_wrap=True, width=None if sys.stdout.isatty() else 240
)
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "?")


def say(text: str = "", style: str | None = None) -> None:
    console.print(text.translate(_CONTROLS), style=style)


def print_json(document: Any) -> None:
    print(orjson.dumps(document, option=orjson.OPT_INDENT_2).decode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell).translate(_CONTROLS) for cell in row))
    console.print(table)


def print_findings(problems: Iterable[str], warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow")
    for problem in problems:
        say(f"problem: {problem}", "red")


def confirm(risks: Sequence[str], yes: bool, otherwise: str) -> None:
    print_findings((), (f"{risk}." for risk in risks))
    if risks and not yes and not (sys.stdin.isatty() and typer.confirm("Go on?")):
        raise MixfleetError(f"{otherwise} To go on all the same, give --yes.")


class News:
    """Prints each line when it first holds."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, lines: Sequence[str]) -> None:
        for line in dict.fromkeys(lines):
            if line not in self._told:
                say(line)
        self._told = set(lines)


def p50_p95(spread: Mapping[str, float | None]) -> str:
    return " / ".join(f"{value:,.{0 if value >= 10 else 1}f}" for value in spread.values() if value is not None) or "-"
