"""Serve models on a fleet of mixed GPU generations.

A Serve config names the two builders as `mixfleet:model` and `mixfleet:gateway`. They import Ray
only when called, so that the commands that read files start without it.
"""

from typing import TYPE_CHECKING, Any

from mixfleet.errors import ConfigError, MixfleetError, RequestError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["ConfigError", "MixfleetError", "RequestError", "gateway", "model"]


def model(args: dict[str, Any]) -> "Application":
    """Build the Serve application of one model."""
    from mixfleet.serving.builders import build_model

    return build_model(args)


def gateway(args: dict[str, Any]) -> "Application":
    """Build the Serve application that answers HTTP for every model."""
    from mixfleet.serving.builders import build_gateway

    return build_gateway(args)
