"""The entry point. Only the command that was asked for is imported, which keeps each quick to start."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from mixfleet.errors import ConfigError, MixfleetError

# Each command is the function of its name in this module of the package.
_COMMANDS = {
    "up": "up",
    "node": "node",
    "env": "env",
    "status": "status",
    "inventory": "host",
    "doctor": "host",
    "inspect": "inspect",
    "plan": "plan",
    "replan": "replan",
    "pull": "pull",
    "drain": "drain",
    "undrain": "drain",
    "trace": "trace",
    "usage": "usage",
    "bench": "bench",
    "compare": "compare",
    "keys": "keys",
    "simulate": "simulate",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from mixfleet.state import release

        print(f"mixfleet {version('mixfleet')} on Ray {version('ray')}, release {release()}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the release, which hosts must share.")
    ] = False,
) -> None:
    """Serve models on a fleet of mixed GPU generations."""


def application(asked: str = "") -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    for name in _COMMANDS.keys() & {asked} or _COMMANDS:
        command = getattr(import_module(f"mixfleet.cli.{_COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, short_help=command.__doc__.partition(". ")[0].removesuffix(".") + ".")(command)
    return app


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        application("".join(sys.argv[1:2]))(prog_name="mixfleet")
    except MixfleetError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
