"""`mixfleet keys`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.cli.output import AsJson, print_json, print_table, say
from mixfleet.config.keys import Key, digest, editing, new_secret, read_keys
from mixfleet.errors import ConfigError, suggest
from mixfleet.state import state_dir

keys = typer.Typer(
    help="Add, list and revoke API keys. Gateways follow the file with no restart.", no_args_is_help=True
)
File = Annotated[Path | None, typer.Option(envvar="MIXFLEET_KEYS", help="The file that the gateway's `keys` names.")]


def _path(file: Path | None) -> Path:
    return file or state_dir() / "keys.yaml"


@keys.command()
def add(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="It may see the fleet, traces and usage.")] = False,
    model: Annotated[list[str] | None, typer.Option(help="Limit it to this model. Repeat for several.")] = None,
    rate: Annotated[float | None, typer.Option(help="Limit it to this many requests a second.")] = None,
    flex: Annotated[bool, typer.Option("--flex", help="Treat all its requests as batch work.")] = False,
    file: File = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    secret = new_secret()
    limits = {"admin": admin, "models": model, "rate": rate, "flex": flex}
    key = Key.parse({"name": name, "sha256": digest(secret.encode()), **limits}, "key")
    with editing(_path(file)) as known:
        if any(other.name == key.name for other in known):
            raise ConfigError(f"A key called `{key.name}` exists. Revoke it first, or choose another name.")
        known.append(key)
    if as_json:
        print_json({"name": key.name, "key": secret})
    else:
        print(secret)
        print(f"Its hash is in {_path(file)}. The key cannot be shown again.", file=sys.stderr)


@keys.command("list")
def list_keys(file: File = None, as_json: AsJson = False) -> None:
    """Show each key's name and limits."""
    known = read_keys(_path(file))
    if as_json:
        print_json({"keys": [key.model_dump(exclude={"sha256"}) for key in known]})
        return
    print_table(
        ("name", "admin", "models", "requests/s", "tier"),
        ((k.name, "yes" * k.admin, ", ".join(k.models) or "all", k.rate, "flex" * k.flex) for k in known),
    )


@keys.command()
def revoke(name: str, file: File = None) -> None:
    """Remove a key. Requests that are running finish."""
    names = [key.name for key in read_keys(_path(file))]
    if name not in names:
        raise ConfigError(f"No key is called `{name}`.{suggest(name, names)}")
    with editing(_path(file)) as known:
        known[:] = [key for key in known if key.name != name]
    say(f"Revoked {name}.")
