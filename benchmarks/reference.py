"""The reference fleet, model and traffic, read from a data folder (docs/performance.md says what it holds)."""

import random
from dataclasses import replace
from functools import cache
from pathlib import Path

from mixfleet.bench.workload import read_trace
from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.cli.claims import described_fleet
from mixfleet.config.model import ModelArgs
from mixfleet.config.settings import Settings
from mixfleet.scheduling.fit import fit_model


def sources(data: Path) -> list[str]:
    return [str(data.absolute() / "rehearsal" / name) for name in ("14b-fp8", "14b-nvfp4")]


@cache
def fleet(data: Path):
    return described_fleet(data / "rehearsal/fleet.yaml", rehearsed=True)


@cache
def model(data: Path, name: str):
    args = ModelArgs(name=name, checkpoints=sources(data))
    return fit_model(args, [read_checkpoint(source) for source in sources(data)], fleet(data))


def settings(first_token_s: float = 2) -> Settings:
    return Settings(slo={"ttft_ms": 1000 * first_token_s, "tpot_ms": 50}, replicas={"min": 1})


@cache
def traffic(data: Path, name: str, part: str):
    """The router's constants were chosen on each trace's first half, so results are taken on the second."""
    arrivals = read_trace(next((data / "traces").glob(f"{name}.*")))
    return {"first 8,000": arrivals[:8000], "held out": arrivals[len(arrivals) // 2 :]}[part]


def shifting(arrivals, period_s: float):
    """Models `a` and `b` share the load 85 to 15 and swap every period, starting in the middle of one."""
    source = random.Random(0)
    return [replace(x, model="ab"[(int(x.at / period_s + 0.5) + (source.random() >= 0.85)) % 2]) for x in arrivals]
