"""What the planner and the gateways tell each other about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mixfleet.config.model import EngineKind, Task
from mixfleet.config.settings import Settings
from mixfleet.scheduling.speed import Speed


@dataclass(frozen=True)
class Endpoint:
    """A replica that takes requests."""

    id: str
    format: str
    pool: str
    speed: Speed
    """Where learning starts: what its twins have shown, or else the data sheet."""
    most_running: int
    cache_tokens: int | None = None
    entry: int = 0
    """Replicas of one entry hold the same weights."""
    address: tuple[str, int] = ("", 0)
    secret: bytes = field(default=b"", repr=False)
    metered: bool = False
    """It is on real cards, whose energy may be read."""
    engine: EngineKind = "simulated"
    ignores: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Route:
    model: str
    task: Task
    context: int
    formats: tuple[str, ...]
    endpoints: tuple[Endpoint, ...]
    settings: Settings
    ready: bool = False
    """It has its minimum replicas."""
    hopeless: Mapping[str, str] = field(default_factory=dict)
    """The formats that have no replica and none on the way, and why."""
    adapters: tuple[str, ...] = ()
    media_domains: tuple[str, ...] = ()
    local_media: bool = False
    app: str = ""
    created: int = 0


class Load(NamedTuple):
    """What requests put on a replica. The loads of several gateways add up."""

    requests: float = 0
    context: float = 0
    prefill: float = 0
    cache: float = 0


@dataclass(slots=True)
class Demand:
    """Requests that arrived, as sums, so that they add up over gateways and time."""

    requests: float = 0
    prompt: float = 0
    """Tokens that no replica had cached."""
    output: float = 0
    context: float = 0
    """Each request's mean context, once for each token of its output."""

    def add(self, other: "Demand", weight: float = 1) -> None:
        self.requests += weight * other.requests
        self.prompt += weight * other.prompt
        self.output += weight * other.output
        self.context += weight * other.context
