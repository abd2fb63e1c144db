"""A seeded run of faults under steady traffic. MIXFLEET_TEST_FAULT_ROUNDS makes it longer."""

import contextlib
import os
import random
import signal
from pathlib import Path

import psutil
import pytest

from support.cluster import Cluster
from support.commands import until
from support.models import ADA, model_app
from support.traffic import Traffic

ROUNDS = int(os.environ.get("MIXFLEET_TEST_FAULT_ROUNDS", 1))
LEAST_REQUESTS = 1000 if ROUNDS == 1 else 10_000
FLEET = "hosts: [{name: ada, gpus: [{name: L40S, count: 3}]}, {name: new, gpus: [{name: RTX PRO 6000, count: 3}]}]"
REPLICAS = 3


@pytest.fixture
def run(tmp_path, checkpoint):
    # Nothing listens at the collector's address.
    cluster = Cluster(tmp_path, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9"})
    (tmp_path / "fleet.yaml").write_text(FLEET)
    sources = checkpoint("fp8"), checkpoint("nvfp4")

    def app(context):
        return model_app(
            "chat", *sources, context=context, engine={"stall_timeout_s": 5}, settings={"replicas": REPLICAS}
        )

    with cluster.up(cluster.write_config(app(4096)), "--fleet", tmp_path / "fleet.yaml"):
        yield cluster, app


def test_no_request_is_lost_to_a_fault_and_nothing_leaks(run):
    (cluster, app), source = run, random.Random(0)
    traffic, folders = Traffic(cluster.url), set()
    traffic.start()

    def engines():
        found = cluster.processes("simulated.server")
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):  # It may have died since it was listed.
                command = process.cmdline()
                folders.add(Path(command[command.index("--uds") + 1]).parent)
        return found

    def recover(keeping):
        def whole(status):
            now = cluster.replicas("chat", status)
            return len(now) == REPLICAS and len(now.keys() & before.keys()) in keeping and len(engines()) == REPLICAS

        cluster.until_status(whole, timeout=180)
        served = traffic.verdicts["whole"]
        until(lambda: traffic.verdicts["whole"] > served + 30)

    for round in range(ROUNDS):
        faults = {
            "engine": lambda: source.choice(engines()).kill(),
            "replica": lambda: source.choice(engines()).parent().kill(),
            "frozen": lambda: source.choice(engines()).send_signal(signal.SIGSTOP),
            "planner": lambda: until(lambda: cluster.processes("ray::Planner"))[0].kill(),
            "controller": lambda: until(lambda: cluster.processes("ray::ServeController"))[0].kill(),
            "redeploy": lambda round=round: cluster.deploy(app(8192 + round), wait=False),
        }
        for name in source.sample(list(faults), len(faults)):
            before = cluster.replicas("chat")
            print("fault:", name, dict(traffic.verdicts))
            faults[name]()
            recover({"planner": [REPLICAS], "controller": [REPLICAS], "redeploy": [0]}.get(name, [REPLICAS - 1]))
    before = cluster.replicas("chat")
    next(raylet for raylet in cluster.processes("raylet/raylet") if f"pool:{ADA}" in " ".join(raylet.cmdline())).kill()
    recover([sum(pool != ADA for pool in before.values())])
    assert cluster.chat("chat:fp8").ok, "what can move does"
    until(lambda: traffic.verdicts.total() >= LEAST_REQUESTS, timeout=600)
    traffic.stopping = True
    traffic.join()

    print("verdicts:", dict(traffic.verdicts))
    assert not traffic.verdicts.keys() & {"hung", "wrong or cut short"}
    assert traffic.verdicts["whole"] >= 0.999 * traffic.verdicts.total()
    status = cluster.until_status(
        lambda s: not any(r["requests"] for p in s["models"][0]["placements"] for r in p["replicas"])
    )
    assert status["models"][0]["waiting"] == 0
    assert len(engines()) == sum(folder.exists() for folder in folders) == REPLICAS
    (gateway,) = cluster.processes("ServeReplica:gateway")
    until(lambda: not [c for c in gateway.net_connections() if c.raddr and 19_000 <= c.raddr.port < 20_000])
    until(
        lambda: sum(row["requests"] for row in cluster.get("/usage").json()["usage"]) == traffic.verdicts.total() + 1,
        10,
    )
