"""Run a function on a chosen node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixfleet.cluster.labels import live_nodes
from mixfleet.errors import ConfigError, MixfleetError

T = TypeVar("T")
_HOSTS_AT_ONCE = 8


@dataclass(frozen=True)
class Refusal:
    reason: str


def pinned_to(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def run_on(node: str, function: Callable[..., Any], *args: Any) -> Any:
    """A reference to what it returns, or to a `Refusal` if it raises a MixfleetError."""
    return ray.remote(_caught).options(max_retries=0, **pinned_to(node)).remote(function, *args)


def answer_to(reference: Any) -> Any:
    """None if its host has just been lost."""
    try:
        return ray.get(reference)
    except RayError:
        return None


def _caught(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except MixfleetError as error:
        return Refusal(str(error))


def read_anywhere(read: Callable[..., T], *args: Any) -> T:
    """Here, or else on the first host that can: a folder, a token or a cache may be only where the cards are."""
    try:
        return read(*args)
    except ConfigError as error:
        others = list({node.host: node.key for node in live_nodes() if not node.described}.values())
        for first in range(0, len(others), _HOSTS_AT_ONCE):
            asked = [run_on(node, read, *args) for node in others[first : first + _HOSTS_AT_ONCE]]
            for answer in map(answer_to, asked):
                if answer and not isinstance(answer, Refusal):
                    found: T = answer
                    return found
        raise ConfigError(f"{error} No other host can read it either." if len(others) > 1 else str(error)) from None
