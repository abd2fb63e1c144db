"""Keep Ray from starting replicas on a node, by holding what is left of its `pool:` resource."""

import time
from collections.abc import Mapping
from typing import Any

from ray.util import placement_group, placement_group_table, remove_placement_group

from mixfleet.cluster.labels import pool_resource, resources_of
from mixfleet.hardware.pools import Node

# Something that is no replica may hold some of the resource for good. Starts must not wait on that.
_PATIENCE_S = 15


class Gates:
    """Each is a placement group, which starts no process and ends with the planner."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], tuple[Any, float]] = {}
        self._shut: set[tuple[str, int]] = set()

    @property
    def any(self) -> bool:
        return bool(self._groups)

    def keep(self, closing: Mapping[Node, int]) -> frozenset[str]:
        """`closing` says how many replicas each node has. Returns the nodes that are closed by now."""
        wanted = {(node.key, replicas): node for node, replicas in closing.items()}
        for key in self._groups.keys() - wanted.keys():
            remove_placement_group(self._groups.pop(key)[0])
            self._shut.discard(key)
        for key in wanted.keys() - self._groups.keys():
            node = wanted[key]
            rest = {
                name: round(resources_of(node)[name] - key[1] * each, 4)
                for name, each in pool_resource(node.pool).items()
            }
            group = placement_group([rest], bundle_label_selector=[{"ray.io/node-id": node.key}])
            self._groups[key] = group, time.monotonic() + _PATIENCE_S
        for key in wanted.keys() - self._shut:
            group, deadline = self._groups[key]
            if placement_group_table(group).get("state") == "CREATED" or time.monotonic() > deadline:
                self._shut.add(key)
        return frozenset(node for node, _ in self._shut)
