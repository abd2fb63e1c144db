"""Build the Serve applications. A builder that fails leaves what is running as it is."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from mixfleet.checkpoints.adapter import read_adapter
from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.cluster.labels import HEAD, head_host, live_nodes, on_host, pool_resource
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.model import parse_model_args
from mixfleet.config.serve_file import INGRESS, digest_of
from mixfleet.config.settings import MAX_REPLICAS
from mixfleet.errors import ConfigError
from mixfleet.planning.reports import Groundwork
from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.recipe import Recipe
from mixfleet.serving.gateway import Gateway
from mixfleet.serving.ingress import Ingress
from mixfleet.serving.link import ask_planner
from mixfleet.serving.preflight import await_weights, check_engines, check_gateway
from mixfleet.serving.remote import read_anywhere
from mixfleet.serving.replica import LONGEST_DRAIN_S, LONGEST_END_S, Replica

_QUIET = {"enable_access_log": False}
_ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": HEAD}
_FRONT: dict[str, Any] = {
    "max_ongoing_requests": 100_000,
    "max_surge_percent": 100,
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 0.2,
    "graceful_shutdown_timeout_s": LONGEST_DRAIN_S,
    "logging_config": _QUIET,
}


@contextmanager
def _building() -> Iterator[None]:
    # The head's processes have a private HOME, and a build runs in a process of its own.
    if home := os.environ.get("MIXFLEET_USER_HOME"):
        os.environ["HOME"] = home
    try:
        yield
    except ConfigError as error:
        # Serve shows this kind's message alone, and does not run the builder again.
        raise RayServeException(str(error)) from None


def build_model(given: dict[str, Any]) -> serve.Application:
    with _building():
        args, digest = parse_model_args(given), digest_of(given)
        groundwork: Groundwork = ask_planner("groundwork", args.name, digest)
        known, up = fleet_of(groundwork.nodes), fleet_of(live_nodes())
        if groundwork.running:
            recipe, before = groundwork.running
            model = check_engines(recipe.extend(before, known), up, spare=before.placements)
        else:
            pins = groundwork.commits
            try:
                checkpoints = [
                    read_anywhere(read_checkpoint, entry.source, pins.get(str(index), entry.revision))
                    for index, entry in enumerate(args.checkpoints)
                ]
                adapters = [
                    read_anywhere(read_adapter, name, source, pins.get(f"adapter {name}"))
                    for name, source in args.adapters.items()
                ]
            except ConfigError as error:
                raise ConfigError(f"{args.name}: {error}") from None
            recipe = Recipe(digest, args, tuple(checkpoints), tuple(adapters))
            model = check_engines(recipe.fit(known), up)
            await_weights(model, groundwork.pools_in_use, up)
        ask_planner("built", recipe, model)
    # With the same `args`, Serve replaces an ingress only if its options differ. An empty user_config
    # makes it call `reconfigure` even when the config gives none.
    variables = {"MIXFLEET_PLACEMENTS": digest_of(sorted(placement.name for placement in model.placements))}
    options = _ON_HEAD | {"runtime_env": {"env_vars": variables}}
    ingress = serve.deployment(Ingress, name=INGRESS, user_config={}, ray_actor_options=options, **_FRONT)
    return ingress.bind(recipe, model, [_bind(placement) for placement in model.placements])


def build_gateway(given: dict[str, Any]) -> serve.Application:
    """The deployment on the head answers handles, whether or not it listens."""
    with _building():
        args = GatewayArgs.parse(given, "gateway").with_full_paths()
        check_gateway(args)
    others = [host for host in args.hosts if host != head_host()]
    bound = [
        serve.deployment(
            Gateway,
            name=f"gateway-{host}",
            ray_actor_options={"num_cpus": 0, "label_selector": on_host(host)},
            **_FRONT,
        ).bind(args, True, [])
        for host in others
    ]
    head = serve.deployment(Gateway, name="gateway", ray_actor_options=_ON_HEAD, **_FRONT)
    return head.bind(args, len(others) < len(args.hosts) or not others, bound)


def _bind(placement: Placement) -> serve.Application:
    deployment = serve.deployment(
        Replica,
        name=placement.name,
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": placement.gpus,
            "resources": pool_resource(placement.pool),
        },
        autoscaling_config={
            "min_replicas": 0,
            "max_replicas": MAX_REPLICAS,
            "upscale_delay_s": 0,
            "downscale_delay_s": 0,
            "policy": {
                "policy_function": "mixfleet.serving.policy:FollowPlanner",
                "policy_kwargs": {"build": uuid.uuid4().hex},
            },
        },
        # This rounds up to one replica, which must be serving before an old one stops.
        max_surge_percent=1,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=LONGEST_END_S,
        logging_config=_QUIET,
    )
    return deployment.bind(placement)
