"""`mixfleet node` and `mixfleet env`."""

import os
import shlex
import socket
import time
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.cli.host import Engines, usable_host, use_engines
from mixfleet.cli.output import AsJson, print_json, say
from mixfleet.cluster.launch import new_token, started
from mixfleet.cluster.record import cluster_folder, newest_running, running_in
from mixfleet.cluster.spec import ClusterSpec
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.pools import nodes_of
from mixfleet.state import state_dir


def node(
    head: Annotated[bool, typer.Option("--head", help="Make this host the head.")] = False,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join the head at this address.")] = None,
    engine: Engines = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The head's port.")] = 6379,
    ip: Annotated[str | None, typer.Option(help="This host's address, where it has several.")] = None,
    stop: Annotated[bool, typer.Option("--stop", help="Stop this host's nodes.")] = False,
) -> None:
    """Check this host's cards, and start one Ray node for each kind."""
    if head + bool(address) + stop != 1:
        raise ConfigError("Give one of --head, --address and --stop.")
    folder = cluster_folder("node")
    if stop:
        _stop(folder)
        return
    if running_in(folder):
        raise ConfigError("This host's nodes are running already. Stop them with `mixfleet node --stop`.")
    use_engines(engine)
    token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or state_dir() / "token").absolute()
    if address:
        address = _reachable(address if ":" in address else f"{address}:{port}")
        if not token.is_file():
            raise ConfigError(f"This host lacks the cluster's token. Copy the head's to {token}.")
    else:
        _check_free(port, "--port")
        _check_free(ClusterSpec.dashboard_port, "")
        if not token.exists():
            new_token(token)
    nodes = nodes_of(usable_host())
    with started(ClusterSpec(folder, token, nodes, join=address, port=port, ip=ip)) as (record, _):
        for each in nodes:
            say(f"Started {each.pool.name}" + (f" with {len(each.cards)} card(s)" if each.cards else ""))
    if head:
        say(f"\nTo add a host, copy the token {token} to the same place there, and run:")
        say(f"  mixfleet node --address {record.address}")
        say('To deploy from this host:\n  eval "$(mixfleet env)" && serve deploy CONFIG')


def _reachable(address: str) -> str:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"No head answers at {address}: {error}. Check the address and the firewall.") from None
    return address


def _check_free(port: int, option: str) -> None:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        other = f", or choose another with {option}" if option else ""
        raise ConfigError(f"Port {port} is in use, perhaps by another Ray head. Stop what holds it{other}.") from None


def _stop(folder: Path) -> None:
    record = running_in(folder)
    if record is None or (keeper := record.keeper) is None:
        say("No node of mixfleet's is running here.")
        return
    keeper.terminate()
    while record.keeper:
        time.sleep(0.1)
    say("Stopped.")


def env(as_json: AsJson = False) -> None:
    """Print the shell exports that lead `serve` and `ray.init()` to the cluster started here."""
    record = newest_running()
    if record is None:
        raise MixfleetError("No cluster is running here. Start one with `mixfleet up` or `mixfleet node`.")
    found = {
        "RAY_ADDRESS": record.address,
        "RAY_DASHBOARD_ADDRESS": record.dashboard,
        "MIXFLEET_URL": record.url,
    }
    variables = record.environment | {name: value for name, value in found.items() if value}
    if as_json:
        print_json(variables)
        return
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    if "RAY_AUTH_TOKEN" in os.environ:
        print("unset RAY_AUTH_TOKEN")
