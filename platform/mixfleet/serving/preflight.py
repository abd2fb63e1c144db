"""Checks that a builder runs on other hosts, so that a bad config fails before anything is changed."""

import time
from collections.abc import Collection
from dataclasses import replace

from ray import serve

from mixfleet.cluster.labels import head_id, live_nodes, nodes_beside
from mixfleet.config.gateway import GatewayArgs
from mixfleet.engines.builds import checked_build
from mixfleet.errors import ConfigError, suggest
from mixfleet.scheduling.fleet import Fleet
from mixfleet.scheduling.placement import Model, Placement, Rejection
from mixfleet.serving.link import ask_planner
from mixfleet.serving.remote import Refusal, answer_to, run_on
from mixfleet.status import DownloadStatus

_HOSTS_ASKED = 4
# A planner that has just started has yet to hear from the gateways.
_PLANNER_WAIT_S = 4
_POLL_S = 0.5


def check_engines(model: Model, fleet: Fleet, spare: Collection[Placement] = ()) -> Model:
    """Drops the placements whose engine is missing, or lacks a flag, on their pool's hosts.

    With placements to `spare`, the model is running, and no fault of the others fails it.
    """
    asked = {
        placement: [
            run_on(node.key, checked_build, placement, node) for node in fleet[placement.pool.name].nodes[:_HOSTS_ASKED]
        ]
        for placement in model.placements
        if placement.pool.name in fleet and placement.engine != "simulated" and placement not in spare
    }
    faults = {}
    for placement, references in asked.items():
        found = list(map(answer_to, references))
        if all(isinstance(answer, Refusal) for answer in found):
            faults[placement] = Rejection(model.name, placement.checkpoint.source, placement.pool.name, found[0].reason)
    usable = tuple(placement for placement in model.placements if placement not in faults)
    model = replace(
        model, placements=usable, rejected=(*faults.values(), *model.rejected), engine_faults=(*faults.values(),)
    )
    lost = [fault for placement, fault in faults.items() if all(p.entry != placement.entry for p in usable)]
    if lost and not spare:
        raise ConfigError(
            f"{model.name}: on {lost[0].pool}, {lost[0].reason}{'' if lost[0].reason.endswith('?') else '.'}"
        )
    if not usable:
        raise ConfigError(model.explain())
    return model


def await_weights(model: Model, pools_in_use: Collection[str], fleet: Fleet) -> None:
    """Serve starts to replace a running model as soon as its builder returns, so the new weights come first."""
    if not pools_in_use:
        return
    for entry in model.on(fleet).entries:
        failures = []
        for placement in sorted(entry, key=lambda p: p.pool.name not in pools_in_use):
            if not (failure := _weights_fault(placement)):
                break
            failures.append(failure)
        else:
            raise ConfigError(f"{model.name}: {failures[0]}.")


def _weights_fault(placement: Placement) -> str | None:
    """Why no host of its pool can have its weights."""
    errands = [(files, placement.pool.name) for files in placement.files]
    downloads: list[DownloadStatus] = ask_planner("pull", errands)
    while not all(each.done or each.failure for each in downloads):
        time.sleep(_POLL_S)
        downloads = ask_planner("pull", errands)
    failed = {each.host: each.failure for each in downloads if each.failure}
    if failed and all(each.host in failed for each in downloads):
        return "on {}, {}".format(*next(iter(failed.items())))
    return None


def check_gateway(args: GatewayArgs) -> None:
    _raise_any("the head", answer_to(run_on(head_id(), GatewayArgs.check_keys, args)))
    known = sorted({node.host for node in ask_planner("known_nodes")}) if args.hosts else []
    for host in set(args.hosts) - set(known):
        raise ConfigError(
            f"gateway: no host is called `{host}`.{suggest(host, known)} This fleet has: {', '.join(known)}. "
            "Start a host with `mixfleet node` before naming it."
        )
    nodes = (
        {node.host: node.key for node in live_nodes() if node.host in args.hosts}
        if args.hosts
        else {"the head": head_id()}
    )
    asked = {
        host: [run_on(key, check, args) for check in (GatewayArgs.check_tls, GatewayArgs.port_fault)]
        for host, key in nodes.items()
    }
    for host, (tls, port) in asked.items():
        _raise_any(host, answer_to(tls))
        if fault := answer_to(port):
            _unless_ours(host, nodes[host], args.port, fault)


def _raise_any(host: str, answer: object) -> None:
    if isinstance(answer, Refusal):
        raise ConfigError(f"gateway: on {host}, {answer.reason}")


def _unless_ours(host: str, node: str, port: int, fault: str) -> None:
    if serve.status().proxies and port == 8000:
        raise ConfigError(
            "gateway: Serve's own proxy holds port 8000. Put `proxy_location: Disabled` at the top of the "
            "config, run `serve shutdown`, and deploy again."
        )
    machine = nodes_beside(node)
    deadline = time.monotonic() + _PLANNER_WAIT_S
    while time.monotonic() < deadline:
        if any(holder in machine and held == port for holder, held in ask_planner("listeners")):
            return
        time.sleep(_POLL_S)
    raise ConfigError(f"gateway: {host} {fault}")
