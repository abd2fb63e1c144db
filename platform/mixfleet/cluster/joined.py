"""Start this host's Ray nodes as part of a fleet, each under its own `ray start --block`."""

import json
import os
import re
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from mixfleet.cluster.labels import labels_of, on_host, resources_of
from mixfleet.cluster.serve_api import ServeApi
from mixfleet.cluster.spec import LAUNCHER_FILE, ClusterSpec
from mixfleet.cluster.store import HeadStore
from mixfleet.engines.process import Process
from mixfleet.errors import ConfigError

PORTS = range(20_000, 30_000)
_PORTS_PER_NODE = 1000
_FIXED_PORTS = (
    *("node-manager-port", "object-manager-port", "runtime-env-agent-port"),
    *("dashboard-agent-listen-port", "dashboard-agent-grpc-port", "metrics-export-port"),
)
_START_S = 120
_RESTART_S = 5
_STARTED = "Ray runtime started"


@dataclass
class _RayNode:
    flags: list[str]
    env: dict[str, str]
    process: Process | None = None
    ended: float | None = None


class JoinedNodes:
    def __init__(self, spec: ClusterSpec) -> None:
        self._nodes: list[_RayNode] = []
        shared = [f"--node-ip-address={spec.ip}"] if spec.ip else []
        self.address = spec.join or ""
        if not spec.join:
            ports = [
                f"--port={spec.port}",
                f"--dashboard-port={spec.dashboard_port}",
                "--dashboard-host=127.0.0.1",
                *([f"--autoscaling-config=~/{LAUNCHER_FILE}"] if spec.launcher else []),
            ]
            store = HeadStore(spec.folder)
            flags = ["--head", "--num-gpus=0", "--disable-usage-stats", _labels(on_host(spec.nodes[0].host))]
            head = self._add([*flags, *ports, *shared], spec.head_environment() | store.environment)
            store.follow(ServeApi(spec.client_environment))
            found = re.search(r"Local node IP\S*: (\S+)", "\n".join(head.lines))
            self.address = f"{found[1] if found else spec.ip}:{spec.port}"
        for node in spec.nodes:
            flags = [
                f"--address={self.address}",
                f"--num-gpus={len(node.cards)}",
                _labels(labels_of(node)),
                *shared,
            ]
            self._add([*flags, f"--resources={json.dumps(resources_of(node))}"], spec.node_environment(node))

    def tend(self) -> None:
        """Start again what has died, in order and one at a time: two starting at once both crash."""
        for node in self._nodes:
            if node.process and node.process.exit_code() is None:
                continue
            if node.ended is None:
                node.ended = time.monotonic()
                if node.process:
                    node.process.stop()
            if time.monotonic() - node.ended > _RESTART_S:
                try:
                    self._start(node)
                except ConfigError as error:
                    print(error, flush=True)
                    node.ended = time.monotonic()
            return

    def _add(self, flags: list[str], env: dict[str, str]) -> Process:
        self._nodes.append(node := _RayNode(flags, env))
        try:
            return self._start(node)
        except ConfigError as error:
            if "timed out" not in str(error):
                raise
            return self._start(node)  # Ray allows its agents 15 s, which a host that is booting may miss.

    def _start(self, node: _RayNode) -> Process:
        if "--head" in node.flags:
            # Ray would take its note of the last head for a running one.
            Path(os.environ.get("RAY_TMPDIR", "/tmp"), "ray/ray_current_cluster").unlink(missing_ok=True)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--log-color=false"]
        command.append("--include-log-monitor=false")  # It would only copy the logs to whoever has joined.
        process = Process(
            [*command, *node.flags, *_port_flags()],
            os.environ | node.env | {"PYTHONUNBUFFERED": "1"},
            echo=print,
        )
        deadline = time.monotonic() + _START_S
        while not any(_STARTED in line for line in process.lines):
            if process.wait(0.1) is not None or time.monotonic() > deadline:
                process.stop()
                said = [line for line in process.lines if line.strip()]
                errors = [line for line in said if re.match(r"[\w.]*(Error|Exception)\b", line)]
                raise ConfigError(f"Ray did not start: {''.join((errors or said)[-1:])[:400]}")
        node.process, node.ended = process, None
        return process


def _labels(labels: dict[str, str]) -> str:
    return "--labels=" + ",".join(f"{key}={value}" for key, value in labels.items())


def _port_flags() -> list[str]:
    """Each node takes the first free block of ports, so that a firewall needs one known range."""
    for first in PORTS[::_PORTS_PER_NODE]:
        try:
            socket.create_server(("", first)).close()
        except OSError:
            continue
        fixed = [f"--{name}={first + offset}" for offset, name in enumerate(_FIXED_PORTS)]
        return [*fixed, f"--min-worker-port={first + 10}", f"--max-worker-port={first + _PORTS_PER_NODE - 1}"]
    raise ConfigError(f"Ports {PORTS.start} to {PORTS.stop - 1} are taken. Stop other Ray nodes on this host.")
