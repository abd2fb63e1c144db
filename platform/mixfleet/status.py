"""The documents in which a live fleet describes itself."""

from dataclasses import dataclass
from typing import Literal

from mixfleet.config.model import Task
from mixfleet.hardware.pools import Node


@dataclass(frozen=True)
class CardStatus:
    uuid: str
    host: str
    replicas: list[str]
    used_mib: int | None
    power_w: float | None
    temperature_c: int | None


@dataclass(frozen=True)
class PoolStatus:
    name: str
    hosts: list[str]
    memory_mib: int
    described: bool
    cards: list[CardStatus]


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    host: str
    cards: list[str]
    state: str
    for_s: float
    """How long it has been in that state."""
    requests: int
    engine_version: str | None
    kernels: list[str]
    unverified: list[str]
    degraded: str | None
    token_ms: float | None
    cache_use: float | None
    setup: dict[str, str | None]
    """What a measurement depends on: the engine's command, and hashes of the tokenizer and template."""


@dataclass(frozen=True)
class PlacementStatus:
    checkpoint: str
    commit: str | None
    format: str
    pool: str
    gpus: float
    engine: str
    support: str
    wanted: int
    ready: int
    pending: str | None
    failing: bool
    """Its starts keep failing, or failed for a reason that will not pass."""
    replicas: list[ReplicaStatus]


@dataclass(frozen=True)
class TrafficStatus:
    """The percentiles are of the last minute."""

    ttft_limit_ms: float | None
    tpot_limit_ms: float | None
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None
    step_s: int
    history: list[list[int]]
    """For each step of time, the latest last: requests within limits, and others."""


@dataclass(frozen=True)
class ModelStatus:
    name: str
    task: Task
    context: int
    ready: bool
    waiting: int
    requests_per_s: float
    placements: list[PlacementStatus]
    traffic: TrafficStatus
    adapters: list[str]
    pools: list[str]
    """Those that it may use."""


@dataclass(frozen=True)
class DecisionStatus:
    ago_s: float
    model: str
    placement: str
    before: int
    after: int
    reason: str


@dataclass(frozen=True)
class HostStatus:
    name: str
    state: Literal["up", "draining", "drained", "away"]
    driver: str | None
    replicas: int
    gateway: bool


@dataclass(frozen=True)
class DownloadStatus:
    source: str
    host: str
    bytes_done: int
    bytes: int
    done: bool
    failure: str | None

    def __str__(self) -> str:
        progress = f"{self.bytes_done / 1e9:.2f} of {self.bytes / 1e9:.2f} GB" if self.bytes else "under way"
        return f"{self.host}: " + (self.failure or f"{self.source}: {'done' if self.done else progress}")


@dataclass(frozen=True)
class HostWork:
    """How far a host is with a drain, or with a change of its engine."""

    left: list[str]
    findings: list[str]


@dataclass(frozen=True)
class FleetStatus:
    nodes: list[Node]
    hosts: list[HostStatus]
    downloads: list[DownloadStatus]
    """Those under way, and those that have failed."""
    pools: list[PoolStatus]
    models: list[ModelStatus]
    deploying: list[str]
    """Applications that Serve is still building."""
    updating: list[str]
    """Those that serve, and that it is changing."""
    decisions: list[DecisionStatus]
    problems: list[str]
    warnings: list[str]

    @property
    def well(self) -> bool:
        return not self.problems and not self.deploying and all(model.ready for model in self.models)
