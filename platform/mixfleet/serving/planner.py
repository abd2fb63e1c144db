"""The planner: one named actor for the whole fleet. It is never on a request's path."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError

from mixfleet.cluster.labels import HEAD, head_host, head_id, live_nodes
from mixfleet.planning.accounts import Accounts
from mixfleet.planning.commits import Commits
from mixfleet.planning.gauges import gauges
from mixfleet.planning.hosts import Hosts
from mixfleet.planning.key_files import KeyNews, Stamp, next_keys
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.records import Records
from mixfleet.planning.reports import (
    AppView,
    Briefing,
    Deployment,
    GatewayReport,
    ModelReport,
    Orders,
    ReplicaReport,
    Target,
)
from mixfleet.serving.agent import Agents
from mixfleet.serving.gates import Gates
from mixfleet.serving.operations import Operations
from mixfleet.state import fleet_dir, state_dir
from mixfleet.telemetry.otlp_metrics import to_otlp
from mixfleet.telemetry.otlp_settings import exporter_for

NAME, NAMESPACE = "planner", "mixfleet"
_THINK_S = 0.5
_LOOK_S = 1
_IDLE_GATEWAY_S = 1

logger = logging.getLogger("ray.serve")


class Planner(Operations):
    def __init__(self) -> None:
        # The head's processes have a private HOME, and the Hub's token is under the real one.
        os.environ["HOME"] = os.environ.get("MIXFLEET_USER_HOME") or str(Path.home())
        ledger = Ledger(Records(state_dir() / "speeds.json"), Hosts(fleet_dir() / "hosts.json"), time.monotonic())
        super().__init__(ledger, Accounts(state_dir() / "usage.db"), Commits(fleet_dir() / "commits.json"))
        self._born_ns = time.time_ns()
        self._gates = Gates()
        self._news = asyncio.Event()
        self._new_routes = asyncio.Event()
        self._task = asyncio.get_event_loop().create_task(self._run())

    async def replica(self, report: ReplicaReport) -> Orders:
        known = self._ledger.roster.replicas.get(report.id)
        if known is None or known.report.state != report.state:
            self._news.set()
        if report.trace:
            self._accounts.traces.add(report.trace)
        return self._ledger.orders_for(report, time.monotonic())

    async def model(self, report: ModelReport) -> None:
        self._ledger.roster.hear_model(report, time.monotonic())

    async def gateway(self, report: GatewayReport) -> Briefing:
        """An idle gateway's call is held until the routes change, so that it hears of that at once."""
        self._ledger.hear_gateway(report, time.monotonic())
        stored = self._accounts.hear(report, time.monotonic())
        if not report.busy and self._routes.briefing(report).routes is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._new_routes.wait(), _IDLE_GATEWAY_S)
        stops = bool(report.listens and self._ledger.hosts.is_closing(report.listens[0]))
        return replace(self._routes.briefing(report), stored=stored, host_stops=stops)

    async def keys(self, path: Path, seen: Stamp | None) -> KeyNews:
        return await next_keys(path, seen)

    async def targets(self, running: Mapping[Deployment, frozenset[str]]) -> dict[Deployment, Target]:
        return self._ledger.targets(running, time.monotonic())

    async def _run(self) -> None:
        seen = asyncio.Event()
        looking = asyncio.create_task(self._look(seen))
        await seen.wait()
        visiting, self._exporting = map(asyncio.create_task, (self._visit_nodes(), self._export_metrics()))
        while not (looking.done() or visiting.done()):
            self._news.clear()
            try:
                await self._think()
            except Exception:
                logger.exception("The planner failed to decide, and keeps the counts as they are.")
            await asyncio.sleep(_THINK_S / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _THINK_S)
        for task in (looking, visiting):
            if task.done() and task.exception():
                logger.error("The planner has failed, and starts again.", exc_info=task.exception())
        # Otherwise its handle to Serve is dead for good. The next report starts another planner.
        ray.kill(ray.get_runtime_context().current_actor)

    async def _think(self) -> None:
        ledger = self._ledger
        ledger.think(time.monotonic())
        if not ledger.settled:
            return
        self._informed.set()
        if self._routes.update(time.monotonic()):
            self._new_routes.set()
            self._new_routes.clear()
        closing = ledger.closing()
        closed = await asyncio.to_thread(self._gates.keep, closing) if closing or self._gates.any else frozenset()
        if closed != ledger.closed:
            ledger.closed = closed
            self._news.set()

    async def _look(self, seen: asyncio.Event) -> None:
        ledger = self._ledger
        ledger.hosts.head = await asyncio.to_thread(lambda: (head_host(), head_id()))
        while True:
            try:
                ledger.roster.apps = await asyncio.to_thread(_applications)
                ledger.see_nodes(await asyncio.to_thread(live_nodes), time.monotonic())
            except ActorDiedError:
                seen.set()
                return
            except RayError as error:
                logger.warning("The planner cannot see the cluster: %s", error)
            else:
                seen.set()
            for known in ledger.roster.models.values():
                for placement in known.report.model.placements:
                    replicas = ledger.replicas_of(known, placement)
                    ledger.records.judge(placement, known.report.version, replicas, ledger.hosts.nodes)
            self._commits.see(set(ledger.roster.served()))
            for memory in (ledger.records.memory, ledger.hosts.memory, self._commits.memory):
                memory.save()
            await asyncio.sleep(_LOOK_S)

    async def _visit_nodes(self) -> None:
        ledger, accounts, agents = self._ledger, self._accounts, Agents()
        while True:
            nodes = list(ledger.hosts.nodes.values())
            errands = ledger.downloads.errands(ledger.hosts.nodes, time.monotonic())
            visits = await agents.visit(nodes, errands)
            accounts.cards = {card: state for visit in visits.values() for card, state in visit.states.items()}
            for node, visit in visits.items():
                accounts.hear_counters(node, visit.energy, visit.now, time.monotonic())
                for files, progress in zip(errands.get(node, ()), visit.downloads, strict=True):
                    ledger.downloads.hear(node, files, progress, time.monotonic())
                    self._news.set()
            cards_of = {id: replica.report.cards for id, replica in ledger.roster.replicas.items()}
            pool_of = {card: node.pool.name for node in nodes for card in node.cards}
            accounts.share_energy(cards_of, pool_of, set(ledger.roster.gateways), time.monotonic())
            await asyncio.sleep(_LOOK_S)

    async def _export_metrics(self) -> None:
        exporter = await asyncio.to_thread(exporter_for, "METRICS")
        while exporter:
            await asyncio.sleep(float(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or 60_000) / 1000)
            data = to_otlp(self._accounts.metrics.all + gauges(await self.status()), self._born_ns)
            await asyncio.to_thread(exporter.export, data)


def _applications() -> dict[str, AppView]:
    return {
        name: AppView(
            app.status.value,
            app.message,
            {key: d.replica_states.get("RUNNING", 0) for key, d in app.deployments.items()},  # type: ignore[call-overload]
        )
        for name, app in serve.status().applications.items()
    }


def find_planner() -> Any:
    """Whoever finds none starts one."""
    options: dict[str, Any] = {
        "name": NAME,
        "namespace": NAMESPACE,
        "lifetime": "detached",
        "get_if_exists": True,
    }
    options |= {"num_cpus": 0, "resources": HEAD, "max_concurrency": 100_000, "enable_task_events": False}
    return ray.remote(Planner).options(**options).remote()
