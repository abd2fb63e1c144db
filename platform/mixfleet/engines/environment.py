"""The environment that every engine, and every probe of one, runs in."""

import os
from collections.abc import Mapping

from mixfleet.errors import StartError
from mixfleet.hardware.libcuda import shadowing, with_host_library

# No engine may report to its makers or look for updates.
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


def engine_environment(cards: tuple[str, ...], extra: Mapping[str, str], driver: str | None = None) -> dict[str, str]:
    """With the host's `driver` version, it also keeps an older libcuda from being loaded."""
    # Ray's variables lead to the cluster's token, and Ray holds each of its workers to one thread.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") and k != "OMP_NUM_THREADS"}
    pinned = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(cards)}
    env = inherited | QUIET | {"PYTHONUNBUFFERED": "1"} | dict(extra) | pinned
    if driver and cards and (found := shadowing(driver, env)):
        if found.host is None:
            raise StartError(
                f"{found}. The driver's own was not found; install it and remove that copy", "on this host"
            )
        return with_host_library(found, env)
    return env
