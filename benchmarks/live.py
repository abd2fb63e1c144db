"""Confirm the simulator on real Ray, on half the reference fleet, beside vllm-router and smg if they are on PATH.

    python benchmarks/live.py DATA [routing] [peers] [shift]

The engines are simulated, in real time.
"""

import secrets
import sys
from dataclasses import astuple
from functools import partial
from pathlib import Path

import reference
import requests
import running

from mixfleet.bench.load import Shot
from mixfleet.bench.prompts import made_up
from mixfleet.bench.simulator import Simulation
from mixfleet.bench.workload import at_rate
from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.config.model import ModelArgs
from mixfleet.config.settings import Settings
from mixfleet.engines.simulated.roofline import roofline
from mixfleet.hardware.fleet_file import parse_fleet
from mixfleet.hardware.pools import nodes_of
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.fit import fit_model
from mixfleet.scheduling.fleet import fleet_of

HOSTS = [
    {"name": "ada", "gpus": [{"name": "L40S", "count": 4}]},
    {"name": "new", "gpus": [{"name": "RTX PRO 6000", "count": 2}]},
]
FLEET = fleet_of(node for host in parse_fleet({"hosts": HOSTS}, "") for node in nodes_of(host, described=True))
SLO, LIMITS = {"ttft_ms": 2000, "tpot_ms": 50}, Limits(2, 0.05)
RATES, SECONDS = (25, 37.5), 54
POLICIES = {"vllm-router": ("cache_aware", "power_of_two"), "smg": ("cache_aware", "least_load")}
SHIFT_RATE, SHIFT_PERIOD_S, SHIFT_START_S = 20, 60, 5


def live_share(url, arrivals):
    """No router is told how long an answer will be, and no run finds another's prompts cached."""
    salt = secrets.token_hex(8)
    shots = [
        Shot(
            "/v1/completions",
            {
                "model": a.model or "chat",
                "prompt": p.body["prompt"],
                "simulated_tokens": a.output,
                "cache_salt": salt,
                "stream": True,
                "stream_options": {"include_usage": True},
            },
            a.at,
        )
        for a, p in zip(arrivals, made_up(arrivals), strict=True)
    ]

    samples = running.send(url, shots)
    return sum(not s.error and LIMITS.met_by(s.first_token_s, s.token_s or 0) for s in samples) / len(shots)


def fitted(data, name):
    sources = reference.sources(data)
    return fit_model(ModelArgs(name=name, checkpoints=sources), list(map(read_checkpoint, sources)), FLEET)


def simulated_share(data, names, settings, arrivals, start_s=60):
    run = Simulation({fitted(data, name): Settings(**settings) for name in names}, FLEET, start_s).run(arrivals)
    return sum(request.within(LIMITS) for request in run.requests) / len(arrivals)


def row(name, traffic, measure):
    shares = (measure(at_rate(traffic[: int(rate * SECONDS)], rate)) for rate in RATES)
    print(
        f"{name:<32}"
        + ", ".join(f"{share:.3f} in limits at {rate}/s" for share, rate in zip(shares, RATES, strict=True)),
        flush=True,
    )


def routing(data, traffic):
    settings = {"replicas": 6, "slo": SLO}
    row("mixfleet, in the simulator", traffic, partial(simulated_share, data, ["chat"], settings))
    with running.mixfleet([running.model("chat", reference.sources(data), settings)], HOSTS) as (url, _, _):
        row("mixfleet, live", traffic, partial(live_share, url))


def peers(data, traffic):
    ada, blackwell = (astuple(roofline(entry[0])) for entry in fitted(data, "chat").entries)

    def measure(name, policy, arrivals):
        with (
            running.engines([ada] * 4 + [blackwell] * 2) as workers,
            running.rust_router(name, policy, workers) as (url, _),
        ):
            return live_share(url, arrivals)

    for name in running.rust_routers():
        for policy in POLICIES[name]:
            row(f"{name}, {policy}", traffic, partial(measure, name, policy))


def shift(data, traffic):
    arrivals = reference.shifting(at_rate(traffic[: 3 * SHIFT_PERIOD_S * SHIFT_RATE], SHIFT_RATE), SHIFT_PERIOD_S)
    settings = {"replicas": {"min": 1}, "slo": SLO}
    apps = [running.model(name, reference.sources(data), settings) for name in "ab"]
    with running.mixfleet(apps, HOSTS) as (url, _, _):
        # The simulator starts sized for the opening traffic, so the live fleet is given it first.
        live_share(url, reference.shifting(at_rate(traffic[-30 * SHIFT_RATE :], SHIFT_RATE), 1e9))
        live = live_share(url, arrivals)
        for decision in reversed(requests.get(f"{url}/status", timeout=30).json()["decisions"]):
            print("{ago_s:4.0f} s ago {model} {placement} {before} -> {after}: {reason}".format(**decision))
    simulated = simulated_share(data, "ab", settings, arrivals, SHIFT_START_S)
    print(
        f"Shift every {SHIFT_PERIOD_S} s at {SHIFT_RATE}/s: {live:.3f} in limits live, {simulated:.3f} in the simulator"
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for scenario in sys.argv[2:] or ("routing", "peers", "shift"):
        {"routing": routing, "peers": peers, "shift": shift}[scenario](
            folder, reference.traffic(folder, "azure-conversation", "held out")
        )
