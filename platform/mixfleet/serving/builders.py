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
from mixfleet.cluster.labels import HEAD, live_nodes, pool_resource
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.model import parse_model_args
from mixfleet.config.serve_file import INGRESS
from mixfleet.config.settings import MAX_REPLICAS
from mixfleet.errors import ConfigError
from mixfleet.scheduling.fit import fit_model
from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.placement import Placement
from mixfleet.serving.gateway import Gateway
from mixfleet.serving.ingress import Ingress
from mixfleet.serving.preflight import check_engines, check_port
from mixfleet.serving.replica import LONGEST_DRAIN_S, Replica

_QUIET = {"enable_access_log": False}
_FRONT: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0, "resources": HEAD},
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
        args = parse_model_args(given)
        try:
            checkpoints = [read_checkpoint(entry.source, entry.revision) for entry in args.checkpoints]
            adapters = [read_adapter(name, source) for name, source in args.adapters.items()]
        except ConfigError as error:
            raise ConfigError(f"{args.name}: {error}") from None
        fleet = fleet_of(live_nodes())
        model = check_engines(fit_model(args, checkpoints, fleet, adapters), fleet)
    # An empty user_config makes Serve call `reconfigure` even when the config gives none.
    ingress = serve.deployment(Ingress, name=INGRESS, user_config={}, **_FRONT)
    return ingress.bind(model, [_bind(placement) for placement in model.placements])


def build_gateway(given: dict[str, Any]) -> serve.Application:
    with _building():
        args = GatewayArgs.parse(given, "gateway").with_full_paths()
        args.check_files()
        check_port(args)
    return serve.deployment(Gateway, name="gateway", **_FRONT).bind(args)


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
        graceful_shutdown_timeout_s=LONGEST_DRAIN_S + 30,
        logging_config=_QUIET,
    )
    return deployment.bind(placement)
