"""Join the cluster that this host's nodes are part of, as a command does."""

import logging
import os
import socket

from mixfleet.cluster.record import cluster_folder, running_in
from mixfleet.errors import MixfleetError


def has_nodes() -> bool:
    return running_in(cluster_folder("node")) is not None


def head_answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except (OSError, UnicodeError):
        return False
    return True


def join() -> None:
    record = running_in(cluster_folder("node"))
    if record is None:
        raise MixfleetError("No node of mixfleet's is running here.")
    if not head_answers(record.address):  # Ray itself would wait for it for days.
        raise MixfleetError(f"The head at {record.address} does not answer.")
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(record.environment)
    import ray

    if not ray.is_initialized():
        ray.init(record.address, logging_level=logging.ERROR, log_to_driver=False)
