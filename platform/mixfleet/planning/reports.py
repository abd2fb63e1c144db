"""What replicas, ingresses and gateways tell the planner, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mixfleet.config.serve_file import INGRESS
from mixfleet.config.settings import Settings
from mixfleet.errors import Lasting
from mixfleet.hardware.pools import Node
from mixfleet.scheduling.health import Measured
from mixfleet.scheduling.placement import Model
from mixfleet.scheduling.recipe import Recipe
from mixfleet.scheduling.routes import Demand, Load, Route
from mixfleet.telemetry.finished import Finished
from mixfleet.telemetry.outbox import Batch

State = Literal["starting", "downloading", "loading", "verifying", "ready", "draining", "failed", "stopped"]
Deployment = tuple[str, str]
"""The names of a Serve application and of a deployment in it."""


@dataclass
class ReplicaReport:
    id: str
    deployment: Deployment
    version: str
    """Serve's hash of the application's `args`."""
    node: str
    cards: tuple[str, ...]
    gpus: float
    state: State = "starting"
    state_s: float = 0
    start_s: float | None = None
    address: tuple[str, int] = ("", 0)
    secret: bytes = field(default=b"", repr=False)
    engine_command: tuple[str, ...] = ()
    engine_version: str | None = None
    cache_tokens: int | None = None
    kernels: tuple[str, ...] = ()
    unverified: tuple[str, ...] = ()
    degraded: tuple[str, ...] = ()
    setup: Mapping[str, str | None] = field(default_factory=dict)
    cache_use: float | None = None
    trace: Finished | None = None
    """Of its start. It is sent once."""
    failure: str = ""
    lasting: Lasting = None


@dataclass(frozen=True)
class Orders:
    stop: bool = False
    wait: bool = False
    """Its placement is backing off."""
    refusal: str | None = None
    """Why it may not start an engine at all."""
    linger: bool = False
    """If Serve ends it, it should serve until it is told to stop, since its model has no successor to it yet."""


@dataclass(frozen=True)
class ModelReport:
    app: str
    version: str
    began: float
    """Unix time. While one ingress replaces another, the later is believed."""
    recipe: Recipe
    model: Model
    settings: Settings
    problem: str | None = None


@dataclass(frozen=True)
class Groundwork:
    """What a model's builder needs to know."""

    nodes: list[Node]
    """With those that are away."""
    running: tuple[Recipe, Model] | None
    """The model as it is deployed, if from the same `args`."""
    commits: Mapping[str, str]
    """What these `args` were resolved to before."""
    pools_in_use: frozenset[str]


@dataclass(frozen=True)
class RouterReport:
    demand: Mapping[str | None, Demand]
    waiting: Mapping[str | None, int]
    loads: Mapping[str, Load]
    measured: Mapping[str, Measured]
    out_of_reach: bool


@dataclass(frozen=True)
class GatewayReport:
    """From anything that routes: a gateway, or a model's ingress."""

    id: str
    routers: Mapping[str, RouterReport]
    routes_version: str = ""
    only: str | None = None
    """The one model whose route it wants."""
    listens: tuple[str, int] | None = None
    """Its node and port."""
    batch: Batch | None = None
    running: Sequence[tuple[str, float]] = ()
    now: float = 0
    """On the clock of the times in `batch` and `running`."""
    closed: bool = False
    """It has finished its requests, and takes no more."""

    @property
    def busy(self) -> bool:
        return bool(self.batch) or any(
            router.loads or router.waiting or router.demand for router in self.routers.values()
        )


@dataclass(frozen=True)
class Briefing:
    routes_version: str
    routes: Mapping[str, Route] | None
    """None if the gateway has them already."""
    others: Mapping[str, tuple[Mapping[str, Load], int]]
    """By model: what other gateways put on each replica, and how many of them have traffic."""
    unheard: frozenset[str] = frozenset()
    """Applications that exist but have not reported to this planner. A gateway keeps their routes."""
    stored: bool = False
    """The report's batch need not be sent again."""
    host_stops: bool | None = None


@dataclass(frozen=True)
class Target:
    replicas: int
    leaving: frozenset[str]


@dataclass(frozen=True)
class AppView:
    """One application, as Serve sees it."""

    status: str
    message: str
    running: Mapping[str, int]
    """Replicas, by deployment. Serve lists none while a build is under way or has failed."""

    @property
    def may_be_a_model(self) -> bool:
        return self.status != "DELETING" and (not self.running or INGRESS in self.running)
