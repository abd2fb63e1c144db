"""How long decisions and commands take on large inputs.

python benchmarks/scale.py DATA
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reference
import running
import yaml

from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.routes import Endpoint, Route
from mixfleet.scheduling.routing import Router
from mixfleet.scheduling.speed import Speed


def decision_us(replicas, waiting):
    """To take in one request, choose a replica for one, and learn from one that has ended."""
    speed, source = Speed(0.02, 2e-7, 8e-5, 8e-5), random.Random(0)
    endpoints = tuple(Endpoint(str(n), "fp8", "ada", speed, 4, 200_000) for n in range(replicas))
    router = Router(Route("chat", "generate", 32_768, ("fp8",), endpoints, reference.settings()), seed=0)

    def submit(now):
        size = source.randint(200, 8000)
        router.submit(Job(now, size, blocks=[source.random() for _ in range(size // 2048)]))

    open, now = [], 0.0
    while len(open) < (4 if waiting else 2) * replicas * 0.99 or router.waiting.total() < waiting:
        submit(now := now + 0.05 / replicas)
        open += router.assign(now)
    began = time.perf_counter()
    for _ in range(20_000):
        job = open.pop(0)
        router.end(job, now := now + 1 / replicas, Outcome(job.sent + 0.1, job.size // 4, 100))
        submit(now)
        open += router.assign(now)
    return 1e6 * (time.perf_counter() - began) / 20_000


def command_s(*words):
    began = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "mixfleet", *map(str, words)], capture_output=True, text=True)
    assert result.returncode < 2 and not result.stderr, result.stderr
    return time.perf_counter() - began


def main(data):
    for replicas, waiting in ((12, 0), (1000, 0), (1000, 100), (1000, 10_000)):
        print(f"routing, {replicas} replicas and {waiting} waiting: {decision_us(replicas, waiting):.0f} µs")
    source, sources = (
        random.Random(0),
        [str(path.parent) for path in sorted(data.absolute().glob("checkpoints/*/config.json"))],
    )
    sources = [each for each in sources if not any(word in each for word in ("bge", "e5", "DeepSeek", "Kimi", "405B"))]
    kinds = {"L40S": 4, "RTX PRO 6000": 4, "H100": 8, "A100-SXM4-80GB": 8, "L4": 2}
    hosts = [
        {"name": f"h{n}", "count": 200 // size, "gpus": [{"name": name, "count": size}]}
        for n, (name, size) in enumerate(kinds.items())
    ]
    with tempfile.TemporaryDirectory() as name:
        fleet, config = Path(name, "fleet.yaml"), Path(name, "config.yaml")
        fleet.write_text(yaml.safe_dump({"hosts": hosts}))
        for label, most in (("with room", 4), ("asking for too much", 16)):
            apps = [
                running.model(
                    f"m{n}", source.sample(sources, 1 + n % 2), {"replicas": {"min": source.randint(1, most)}}
                )
                for n in range(100)
            ]
            config.write_text(yaml.safe_dump({"applications": apps}))
            print(f"plan, 100 models on 1,000 cards, {label}: {command_s('plan', config, '--fleet', fleet):.2f} s")
        print(f"inspect: {command_s('inspect', sources[0]):.2f} s")
        config.write_text(
            yaml.safe_dump(
                {
                    "applications": [
                        running.model("chat", reference.sources(data), {"slo": {"ttft_ms": 2000, "tpot_ms": 50}})
                    ]
                }
            )
        )
        simulate = (
            "simulate",
            config,
            "--fleet",
            data / "rehearsal/fleet.yaml",
            "--trace",
            data / "traces/azure-conversation.csv",
        )
        seconds = command_s(*simulate, "--requests", 100_000, "--rate", 50)
        print(f"simulate, 100,000 requests at 50/s: {seconds:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
