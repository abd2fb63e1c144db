"""Who has reported to the planner, and what they last said."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace

from mixfleet.config.serve_file import INGRESS
from mixfleet.errors import Lasting
from mixfleet.planning.reports import (
    AppView,
    Deployment,
    GatewayReport,
    ModelReport,
    ReplicaReport,
    RouterReport,
)
from mixfleet.scheduling.health import Estimates, Measured
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.routes import Endpoint

# Reports come every second. A busy host may be late with several.
_REPLICA_SILENCE_S = 12
_GATEWAY_SILENCE_S = 4
_ENDED_KEPT_S = 60
_LONGEST_REST_S = 300
_FAILURES_TO_PERSIST = 3
_FAILURES_FORGOTTEN_S = 600
_EARLY_FAILURES_KEPT = 8
_SAMPLES_TO_PREFER = 50


@dataclass(eq=False)
class KnownReplica:
    report: ReplicaReport
    heard: float
    told_to_stop: bool = False
    listed: bool = False
    """Serve has counted it as running."""
    measured: Measured | None = None
    estimates: Estimates = field(default_factory=Estimates)
    endpoint: Endpoint | None = None
    degraded: str | None = None
    stale: bool = False
    """Its host has another engine build by now."""

    @property
    def fault(self) -> str | None:
        """Why it is degraded: what its start showed, and what its speed shows."""
        return "; ".join(filter(None, (*self.report.degraded, self.degraded))) or None

    @property
    def leaving(self) -> bool:
        return self.told_to_stop or self.report.state == "draining"

    @property
    def serving(self) -> bool:
        return self.report.state == "ready" and not self.told_to_stop


@dataclass
class Failure:
    reason: str
    at: float
    count: int
    lasting: Lasting
    node: str

    @property
    def persistent(self) -> bool:
        return bool(self.lasting) or self.count >= _FAILURES_TO_PERSIST

    @property
    def retry_at(self) -> float:
        return float("inf") if self.lasting else self.at + min(2**self.count - 2, _LONGEST_REST_S)


@dataclass
class KnownModel:
    report: ModelReport
    heard: float
    failures: dict[str, Failure] = field(default_factory=dict)
    """By placement name."""
    faults: dict[tuple[str, str], str] = field(default_factory=dict)
    """By placement name and node, why it cannot start there."""

    def placement(self, name: str) -> Placement | None:
        return next((placement for placement in self.report.model.placements if placement.name == name), None)

    def resting(self, placement: str, now: float) -> Failure | None:
        failure = self.failures.get(placement)
        return failure if failure and now < failure.retry_at else None

    def note_faults(self, placement: str, faults: Mapping[str, str], everywhere: bool, now: float) -> None:
        """One host's fault rests a placement only if every other host of its pool has one too."""
        failure = self.failures.get(placement)
        if failure and failure.lasting == "anywhere":
            return
        if everywhere:
            node, reason = next(iter(faults.items()))
            self.failures[placement] = Failure(reason, now, 1, "on this host", node)
        elif failure and failure.lasting:
            del self.failures[placement]

    def forgive(self, nodes: Container[str]) -> None:
        self.faults = {key: why for key, why in self.faults.items() if key[1] not in nodes}
        self.failures = {name: failure for name, failure in self.failures.items() if failure.node not in nodes}


class Roster:
    def __init__(self) -> None:
        self.apps: Mapping[str, AppView] = {}
        self.models: dict[str, KnownModel] = {}
        """By application."""
        self.replicas: dict[str, KnownReplica] = {}
        self.gateways: dict[str, tuple[GatewayReport, float]] = {}
        self.ended: dict[str, tuple[Deployment, float]] = {}
        self._early_failures: dict[str, list[ReplicaReport]] = {}
        """By application. A new version's replica may fail before its ingress has reported."""

    def hear_model(self, report: ModelReport, now: float) -> None:
        known = self.models.get(report.app)
        if known is None or (known.report.version != report.version and known.report.began < report.began):
            self.models[report.app] = KnownModel(report, now)
            for failed in self._early_failures.pop(report.app, ()):
                if failed.version == report.version:
                    self._note_failure(failed, now)
        elif known.report.version == report.version and known.report.began <= report.began:
            # Placements are compared by identity, so the first copy of each stays.
            model = known.report.model
            if known.report.began < report.began:
                model = replace(
                    report.model, placements=tuple(known.placement(p.name) or p for p in report.model.placements)
                )
            known.report, known.heard = replace(report, recipe=known.report.recipe, model=model), now

    def hear_replica(self, report: ReplicaReport, now: float) -> None:
        if report.id in self.ended:
            return
        if report.state not in ("failed", "stopped"):
            known = self.replicas.setdefault(report.id, KnownReplica(report, now))
            known.report, known.heard = report, now
            return
        self._end(report.id, report.deployment, now)
        if report.failure:
            self._note_failure(report, now)

    def _note_failure(self, report: ReplicaReport, now: float) -> None:
        app, name = report.deployment
        model = self.models.get(app)
        if model is None or model.report.version != report.version:
            self._early_failures[app] = [*self._early_failures.get(app, [])[-_EARLY_FAILURES_KEPT:], report]
        else:
            last = model.failures.get(name)
            count = last.count if last and now - last.at < _FAILURES_FORGOTTEN_S else 0
            # Several replicas that start together and fail together have had one try. A first
            # crash after a good start is retried at once.
            count += not (last and now < last.retry_at)
            count = max(count, 1 if report.start_s is not None else 2)
            lasting = report.lasting
            if lasting == "on this host":
                model.faults[name, report.node], lasting, count = report.failure, None, 2
            model.failures[name] = Failure(report.failure, now, count, lasting, report.node)

    def hear_gateway(self, report: GatewayReport, now: float) -> None:
        self.gateways[report.id] = report, now
        for router in report.routers.values():
            for id, measured in router.measured.items():
                replica = self.replicas.get(id)
                if replica and measured.samples >= min(
                    replica.measured.samples if replica.measured else 0, _SAMPLES_TO_PREFER
                ):
                    replica.measured = measured

    def hear_serve(self, deployment: Deployment, running: frozenset[str], now: float) -> None:
        """Serve notices a killed replica sooner than its silence would tell."""
        for id, replica in list(self.replicas.items()):
            if replica.report.deployment != deployment:
                continue
            if id in running:
                replica.listed = True
            elif replica.listed and now - replica.heard > 2:
                del self.replicas[id]

    def lose(self, nodes: Container[str]) -> None:
        self.replicas = {id: replica for id, replica in self.replicas.items() if replica.report.node not in nodes}

    def expire(self, now: float) -> None:
        for id in [id for id, replica in self.replicas.items() if now - replica.heard > _REPLICA_SILENCE_S]:
            del self.replicas[id]
        self.gateways = {id: entry for id, entry in self.gateways.items() if now - entry[1] < _GATEWAY_SILENCE_S}
        self.ended = {id: entry for id, entry in self.ended.items() if now - entry[1] < _ENDED_KEPT_S}
        self._early_failures = {app: reports for app, reports in self._early_failures.items() if app in self.apps}
        self.models = {app: m for app, m in self.models.items() if app in self.apps and self.apps[app].may_be_a_model}

    def everyone_has_reported(self) -> bool:
        heard = Counter(replica.report.deployment for replica in self.replicas.values())
        return all(
            app in self.models if name == INGRESS else heard[app, name] >= count
            for app, view in self.apps.items()
            if INGRESS in view.running
            for name, count in view.running.items()
            if count
        ) and not any(view.status == "DEPLOY_FAILED" for view in self.apps.values())

    def served(self) -> dict[str, KnownModel]:
        """By model name. Of two applications that claim one name, the earlier has it."""
        latest_first = sorted(self.models.values(), key=lambda model: -model.report.began)
        return dict(reversed({model.report.model.name: model for model in latest_first}.items()))

    def routers(self, model: str, but: str = "") -> Iterator[RouterReport]:
        return (
            report.routers[model] for id, (report, _) in self.gateways.items() if id != but and model in report.routers
        )

    def _end(self, id: str, deployment: Deployment, now: float) -> None:
        self.replicas.pop(id, None)
        self.ended[id] = deployment, now
