"""Start mixfleet and its peers for a benchmark, on loopback, and read their CPU time."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import requests
import uvloop
import yaml

from mixfleet.bench.load import fire, session
from mixfleet.engines.process import Process, free_port
from mixfleet.engines.simulated.engine import COMMAND

# Takes what is exported and drops it. It is not part of the path.
_SINK = """
import http.server, sys
class Sink(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200); self.send_header("content-length", "0"); self.end_headers()
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Sink).serve_forever()
"""


@contextlib.contextmanager
def child(*command, env=None):
    process = Process(list(map(str, command)), os.environ | (env or {}))
    try:
        yield process
    except BaseException:
        print("\n".join(process.lines[-15:]), file=sys.stderr)
        raise
    finally:
        process.stop(grace_s=30)


def wait_for(url, body=None, timeout=300):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            if requests.request("POST" if body else "GET", url, json=body, timeout=30).ok:
                return
        time.sleep(0.3)
    raise TimeoutError(url)


def model(name, checkpoints, settings=None, **args):
    deployments = [{"name": "model", "user_config": settings or {}}]
    args = {"name": name, "checkpoints": checkpoints, **args}
    return {
        "name": name,
        "route_prefix": None,
        "import_path": "mixfleet:model",
        "args": args,
        "deployments": deployments,
    }


@contextlib.contextmanager
def mixfleet(apps, hosts=None):
    """`mixfleet up`, exporting every trace. Yields its URL, its process, and its environment."""
    port, sink = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder, child(sys.executable, "-c", _SINK, sink):
        Path(folder, "config.yaml").write_text(yaml.safe_dump({"applications": apps}))
        Path(folder, "fleet.yaml").write_text(yaml.safe_dump({"hosts": hosts}))
        env = {"MIXFLEET_HOME": folder, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink}"}
        fleet = ("--fleet", f"{folder}/fleet.yaml") if hosts else ()
        with child(
            sys.executable, "-m", "mixfleet", "up", f"{folder}/config.yaml", "--port", port, *fleet, env=env
        ) as up:
            for app in apps:
                wait_for(f"http://127.0.0.1:{port}/ready/{app['name']}")
            yield f"http://127.0.0.1:{port}", up.pid, env


def send(url, shots, concurrency=None):
    async def go():
        async with session(url) as client:
            return await fire(client, shots, concurrency)

    return uvloop.run(go())


def client_environment(env):
    command = [sys.executable, "-m", "mixfleet", "env", "--json"]
    return env | json.loads(subprocess.run(command, env=os.environ | env, capture_output=True, check=True).stdout)


@contextlib.contextmanager
def engines(rooflines):
    """Simulated engines on TCP ports. Yields their URLs."""
    ports = [free_port() for _ in rooflines]
    with contextlib.ExitStack() as stack:
        for port, line in zip(ports, rooflines, strict=True):
            stack.enter_context(
                child(
                    *COMMAND,
                    "--port",
                    port,
                    "--served-model-name",
                    "chat",
                    "--max-model-len",
                    131_072,
                    "--roofline",
                    *line,
                )
            )
        for port in ports:
            wait_for(f"http://127.0.0.1:{port}/health")
        yield [f"http://127.0.0.1:{port}" for port in ports]


def rust_routers():
    return [name for name in ("vllm-router", "smg") if shutil.which(name)]


@contextlib.contextmanager
def rust_router(name, policy, workers, *flags):
    """Yields its URL and its process."""
    port = free_port()
    command = [name, "launch"] if name == "smg" else [name]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    with child(*command, "--policy", policy, "--log-level", "error", *flags, "--worker-urls", *workers) as router:
        wait_for(f"http://127.0.0.1:{port}/v1/completions", {"model": "chat", "prompt": "a", "max_tokens": 1}, 60)
        yield f"http://127.0.0.1:{port}", router.pid


def cpu_seconds(pid):
    """Of a process and all below it, less any simulated engine."""
    total = 0
    for process in (root := psutil.Process(pid), *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if COMMAND[-1] not in process.cmdline():
                total += sum(process.cpu_times()[:2])
    return total
