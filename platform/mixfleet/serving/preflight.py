"""Checks that a builder runs on other hosts, so that a bad config fails before anything is changed."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixfleet.cluster.labels import head_id
from mixfleet.config.gateway import GatewayArgs
from mixfleet.engines.builds import checked_build
from mixfleet.errors import ConfigError, MixfleetError
from mixfleet.hardware.pools import Node
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.placement import Model, Placement, Rejection
from mixfleet.serving.planner import find_planner

_HOSTS_ASKED = 4
# A planner that has just started has yet to hear from the gateways.
_PLANNER_WAIT_S = 4


def _run_on(node: str, function: Callable[..., Any], *args: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


def check_engines(model: Model, fleet: Fleet) -> Model:
    """Drops the placements whose engine is missing, or lacks a flag, on their pool's hosts."""
    asked = {
        placement: [
            _run_on(node.key, _engine_fault, placement, node)
            for node in fleet[placement.pool.name].nodes[:_HOSTS_ASKED]
        ]
        for placement in model.placements
        if placement.pool.name in fleet and placement.engine != "simulated"
    }
    faults = {}
    for placement, answers in asked.items():
        try:
            found = ray.get(answers)
        except RayError:
            continue  # The host has just been lost. Each replica checks again when it starts.
        if all(found):
            faults[placement] = Rejection(model.name, placement.checkpoint.source, placement.pool.name, found[0])
    usable = tuple(placement for placement in model.placements if placement not in faults)
    model = replace(model, placements=usable, rejected=(*faults.values(), *model.rejected))
    lost = [fault for placement, fault in faults.items() if all(p.entry != placement.entry for p in usable)]
    if lost:
        raise ConfigError(
            f"{model.name}: on {lost[0].pool}, {lost[0].reason}{'' if lost[0].reason.endswith('?') else '.'}"
        )
    if not usable:
        raise ConfigError(model.explain())
    return model


def _engine_fault(placement: Placement, node: Node) -> str | None:
    try:
        checked_build(placement, node)
    except MixfleetError as error:
        return str(error)
    return None


def check_port(args: GatewayArgs) -> None:
    node = head_id()
    fault = ray.get(_run_on(node, GatewayArgs.port_fault, args))
    if fault is None:
        return
    if serve.status().proxies and args.port == 8000:
        raise ConfigError(
            "gateway: Serve's own proxy holds port 8000. Put `proxy_location: Disabled` at the top of the "
            "config, run `serve shutdown`, and deploy again."
        )
    deadline = time.monotonic() + _PLANNER_WAIT_S
    while time.monotonic() < deadline:
        if (node, args.port) in ray.get(find_planner().listeners.remote()):
            return
        time.sleep(0.5)
    raise ConfigError(f"gateway: {fault}")
