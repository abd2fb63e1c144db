"""`mixfleet env`."""

import contextlib
import json
import os
import shlex
import sys
from typing import Annotated

import typer

from mixfleet.cli.host import usable_host
from mixfleet.cli.output import AsJson, print_json
from mixfleet.cluster.labels import labels_of, resources_of
from mixfleet.cluster.record import newest_running
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.pools import Node, nodes_of


def env(
    node: Annotated[
        bool, typer.Option("--node", help="Instead, check the cards and print what a plain `ray start` needs.")
    ] = False,
    name: Annotated[str | None, typer.Option(metavar="HOST", help="With --node: this host's name.")] = None,
    pool: Annotated[str | None, typer.Option(help="With --node: take this pool's cards, or fail.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the shell exports that lead `serve` and `ray.init()` to the cluster started here."""
    if not node and (name, pool) != (None, None):
        raise ConfigError("--name and --pool describe a node. Add --node.")
    variables = _for_ray_start(_this_node(name, pool)) if node else _for_clients()
    if as_json:
        print_json(variables)
        return
    for variable, value in variables.items():
        print(f"export {variable}={shlex.quote(value)}")
    # It would win over the token's file. A node keeps it, since that is how KubeRay hands out the token.
    if not node and "RAY_AUTH_TOKEN" in os.environ:
        print("unset RAY_AUTH_TOKEN")


def _for_clients() -> dict[str, str]:
    record = newest_running()
    if record is None:
        raise MixfleetError("No cluster is running here. Start one with `mixfleet up` or `mixfleet node`.")
    found = {"RAY_ADDRESS": record.address, "MIXFLEET_URL": record.url}
    return record.environment | {variable: value for variable, value in found.items() if value}


def _this_node(name: str | None, pool: str | None) -> Node:
    # A shell is about to run whatever is on stdout.
    with contextlib.redirect_stdout(sys.stderr):
        host = usable_host(name)
    nodes = nodes_of(host)
    found = ", ".join(node.pool.name for node in nodes)
    wanted = [node for node in nodes if pool in (None, node.pool.name)]
    if not wanted:
        has = f"its cards are {found}" if host.cards else "it sees no card"
        raise ConfigError(f"This host cannot join {pool}: {has}. Check which cards it was given, or change --pool.")
    if len(wanted) > 1:
        raise ConfigError(
            f"This host's cards form several pools ({found}), and one Ray node can hold only one. "
            "Choose with --pool, or use `mixfleet node`, which starts a node for each."
        )
    return wanted[0]


def _for_ray_start(node: Node) -> dict[str, str]:
    """The overrides win over `ray start`'s flags, whose --num-gpus would count a card that failed its checks."""
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(node.cards),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": len(node.cards)} | resources_of(node)),
        "RAY_OVERRIDE_LABELS": json.dumps(labels_of(node)),
        # Ray would keep an idle Python process for each core.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
