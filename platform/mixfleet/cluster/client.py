"""Join the cluster that this host's nodes are part of, as a command does."""

import logging
import os
import socket
import sys

from mixfleet.cluster.record import cluster_folder, running_in
from mixfleet.errors import MixfleetError


def has_nodes() -> bool:
    return running_in(cluster_folder("node")) is not None


def join() -> None:
    record = running_in(cluster_folder("node"))
    if record is None:
        raise MixfleetError("No node of mixfleet's is running here.")
    host, _, port = record.address.rpartition(":")
    try:
        # Ray itself would wait for the head for days.
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError:
        raise MixfleetError(f"The head at {record.address} does not answer.") from None
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(record.environment)
    import ray

    if not ray.is_initialized():
        ray.init(record.address, logging_level=logging.ERROR, log_to_driver=False)


def leave() -> None:
    """A process that has joined is ended with the host's nodes."""
    if ray := sys.modules.get("ray"):
        ray.shutdown()
