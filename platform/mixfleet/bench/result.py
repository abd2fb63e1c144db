"""A benchmark's result file: every answer, and the setup that it was taken on."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from mixfleet.bench.load import Sample
from mixfleet.errors import ConfigError, suggest
from mixfleet.state import write_whole
from mixfleet.status import FleetStatus, ModelStatus


class Answered(BaseModel):
    prompt: int
    """Its position in the workload."""
    sample: Sample
    fault: str | None
    """Why it failed the quality gate."""
    in_limits: bool
    stages: dict[str, float] = {}
    joules: float | None = None


class Cards(BaseModel):
    peak_memory_mib: int | None = None
    """On the fullest card."""
    power_w: float | None = None
    """The mean, of all the model's cards in the pool together."""


class Run(BaseModel):
    load: str
    cache: Literal["cold", "warm"]
    seconds: float
    answers: list[Answered]
    cards: dict[str, Cards] = {}

    @property
    def name(self) -> str:
        return f"{self.load}, {self.cache}"


class Result(BaseModel):
    version: Literal[1] = 1
    model: str
    note: str = ""
    at: str
    simulated: bool
    setup: dict[str, Any]
    first_request_s: float
    """Alone and before the runs, so it includes any start from zero replicas."""
    highest_rate: float | None = None
    runs: list[Run]

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1).encode())

    @classmethod
    def read(cls, path: Path) -> "Result":
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except (ValidationError, UnicodeDecodeError):
            raise ConfigError(f"{path} is not a result of `mixfleet bench` in format version 1.") from None


def model_in(fleet: FleetStatus, asked: str) -> ModelStatus:
    name = asked.partition(":")[0]
    for model in fleet.models:
        if name in (model.name, *model.adapters):
            return model
    raise ConfigError(f"No model is called `{name}`.{suggest(name, (model.name for model in fleet.models))}")


def live_setup(fleet: FleetStatus, asked: str) -> dict[str, Any]:
    """Each value is the sorted list of what the replicas have, of which there is usually one."""
    format = asked.partition(":")[2].lower()
    placements = [p for p in model_in(fleet, asked).placements if format in ("", p.format)]
    placements = [p for p in placements if p.replicas] or placements
    replicas = [replica for p in placements for replica in p.replicas if replica.state == "ready"]
    drivers = {node.host: node.driver for node in fleet.nodes}
    found: dict[str, set[str | None]] = {
        "checkpoint": {f"{p.checkpoint}@{p.commit}" if p.commit else p.checkpoint for p in placements},
        "cards": {f"{p.gpus:g} x {p.pool}" if p.gpus else p.pool for p in placements},
        "replicas": {str(len(replicas))} if replicas else set(),
        "driver": {drivers.get(replica.host) for replica in replicas},
        "engine version": {replica.engine_version for replica in replicas},
        "engine command": {replica.setup.get("command") for replica in replicas},
        **{name: {replica.setup.get(name) for replica in replicas} for name in ("tokenizer", "template")},
    }
    return {name: sorted(filter(None, values)) for name, values in found.items()}
