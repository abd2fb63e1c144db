"""Start a head and its nodes on loopback. `ray start` cannot join a node to such a head."""

import os
from typing import Any

from mixfleet.cluster.labels import labels_of, on_host, resources_of
from mixfleet.cluster.spec import ClusterSpec


class PrivateCluster:
    def __init__(self, spec: ClusterSpec) -> None:
        from ray.cluster_utils import Cluster

        self._cluster = cluster = Cluster()
        environments = [spec.node_environment(node) for node in spec.nodes]
        shared: dict[str, Any] = {
            "num_cpus": os.cpu_count(),
            "dashboard_agent_listen_port": 0,
            "include_log_monitor": False,
        }
        os.environ.update(spec.head_environment())
        labels = next((on_host(node.host) for node in spec.nodes if not node.described), {})
        cluster.add_node(
            include_dashboard=True, dashboard_port=spec.dashboard_port, no_monitor=True, labels=labels, **shared
        )
        for node, environment in zip(spec.nodes, environments, strict=True):
            os.environ.update(environment)
            cluster.add_node(num_gpus=len(node.cards), resources=resources_of(node), labels=labels_of(node), **shared)
        self.address = str(cluster.address)

    def tend(self) -> None:
        """A node that has died stays dead, as a lost host would."""
