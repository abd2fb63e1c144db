"""What to start on this host, and the environment of each Ray node."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from mixfleet.engines.environment import QUIET
from mixfleet.hardware.pools import Node
from mixfleet.state import cache_dir, state_dir

LAUNCHER_FILE = "ray_bootstrap_config.yaml"
_PATIENCE = {
    # Without its head, a node and all that runs on it would end after a minute.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 86_400),
    # A silent host is given up after five of these checks, which Ray's defaults make over a minute.
    "RAY_health_check_timeout_ms": "3000",
}
# Unless these are set, Ray never rotates a worker's output, which holds its engine's.
_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(32 << 20), "RAY_ROTATION_BACKUP_COUNT": "2"}


@dataclass(frozen=True)
class ClusterSpec:
    folder: Path
    """Holds the record, the log and the head's private HOME."""
    token: Path
    nodes: list[Node]
    private: bool = False
    """All on this machine's loopback, and gone with the command that started it."""
    attached: bool = False
    """Gone with the command that started it, though it is part of a fleet."""
    join: str | None = None
    """The head's address. With none, this host is the head."""
    port: int = 6379
    dashboard_port: int = 8265
    ip: str | None = None
    launcher: bool = False
    """The head's autoscaler starts the other hosts, with the file, key and token that `ray up` left in HOME."""
    url: str | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def client_environment(self) -> dict[str, str]:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token)}
        dashboard = {} if self.join else {"RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}"}
        return (
            token
            | dashboard
            | {
                # Ray stays on loopback only in its single-machine mode, which clients must be in too.
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if self.private else "1",
                # Under `uv run`, Ray would otherwise copy the current folder to every worker.
                "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            }
        )

    def environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}
        caches = str(cache_dir().parent)
        # The head gets another HOME, so what is found through HOME is named outright.
        places = {
            "MIXFLEET_HOME": str(state_dir()),
            "MIXFLEET_USER_HOME": str(Path.home()),
            "XDG_CACHE_HOME": caches,
        }
        ray = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # Ray would run gateways and engines at nice 15, behind anything else on the host.
            "RAY_worker_niceness": "0",
        }
        defaults = _ROTATION if self.private else _ROTATION | _PATIENCE
        return defaults | inherited | QUIET | places | ray | self.client_environment | self.env

    def head_environment(self) -> dict[str, str]:
        """A head asks the cloud metadata addresses who it is, unless its HOME holds this file."""
        if self.launcher:
            return {"CUDA_VISIBLE_DEVICES": ""}
        home = self.folder / "home"
        home.mkdir(exist_ok=True)
        (home / LAUNCHER_FILE).write_text("{}\n")
        return {"HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}

    def node_environment(self, node: Node) -> dict[str, str]:
        return {
            "HOME": str(Path.home()),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(node.cards),
        }
