"""The planner: one named actor for the whole fleet. It is never on a request's path."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError

from mixfleet.cluster.labels import HEAD, live_nodes
from mixfleet.serving.accounts import Accounts
from mixfleet.serving.cards import CardReaders
from mixfleet.serving.gauges import gauges
from mixfleet.serving.ledger import Ledger
from mixfleet.serving.overview import overview
from mixfleet.serving.records import Records
from mixfleet.serving.reports import (
    AppView,
    Briefing,
    Deployment,
    GatewayReport,
    ModelReport,
    Orders,
    ReplicaReport,
    Target,
)
from mixfleet.state import state_dir
from mixfleet.status import FleetStatus
from mixfleet.telemetry.otlp_metrics import to_otlp
from mixfleet.telemetry.otlp_settings import exporter_for
from mixfleet.telemetry.prometheus import render
from mixfleet.telemetry.store import Query
from mixfleet.telemetry.usage import Column

NAME, NAMESPACE = "planner", "mixfleet"
_THINK_S = 0.5
_LOOK_S = 1
_IDLE_GATEWAY_S = 1

logger = logging.getLogger("ray.serve")


class Planner:
    def __init__(self) -> None:
        self._ledger = Ledger(Records(state_dir() / "speeds.json"), time.monotonic())
        self._accounts = Accounts(state_dir() / "usage.db")
        self._born_ns = time.time_ns()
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
        ledger = self._ledger
        ledger.hear_gateway(report, time.monotonic())
        stored = self._accounts.hear(report, time.monotonic())
        if not report.busy and ledger.briefing(report).routes is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._new_routes.wait(), _IDLE_GATEWAY_S)
        return replace(ledger.briefing(report), stored=stored)

    async def targets(self, running: Mapping[Deployment, frozenset[str]]) -> dict[Deployment, Target]:
        return self._ledger.targets(running, time.monotonic())

    async def status(self) -> FleetStatus:
        return overview(self._ledger, self._accounts, time.monotonic())

    async def metrics(self) -> bytes:
        return render(self._accounts.metrics.all + gauges(await self.status()))

    async def traces(self, query: Query) -> list[dict[str, Any]]:
        return self._accounts.traces.find(query)

    async def usage(self, by: list[Column], since: date, until: date) -> dict[str, Any]:
        if self._accounts.usage is None:
            return {"usage": [], "idle": [], "problem": self._accounts.problem}
        return self._accounts.usage.report(by, since, until)

    async def listeners(self) -> set[tuple[str, int]]:
        return {report.listens for report, _ in self._ledger.roster.gateways.values() if report.listens}

    async def _run(self) -> None:
        seen = asyncio.Event()
        looking = asyncio.create_task(self._look(seen))
        await seen.wait()
        self._chores = [asyncio.create_task(chore) for chore in (self._read_cards(), self._export_metrics())]
        while not looking.done():
            version = self._ledger.routes_version
            try:
                self._ledger.think(time.monotonic())
            except Exception:
                logger.exception("The planner failed to decide, and keeps the counts as they are.")
            if version != self._ledger.routes_version:
                self._new_routes.set()
                self._new_routes.clear()
            self._news.clear()
            await asyncio.sleep(_THINK_S / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _THINK_S)
        # Its handle to Serve is dead for good. The next report starts a planner with a new one.
        ray.kill(ray.get_runtime_context().current_actor)

    async def _look(self, seen: asyncio.Event) -> None:
        ledger = self._ledger
        while True:
            try:
                ledger.roster.apps = await asyncio.to_thread(_applications)
                ledger.see_nodes(await asyncio.to_thread(live_nodes))
            except ActorDiedError:
                seen.set()
                return
            except RayError as error:
                logger.warning("The planner cannot see the cluster: %s", error)
            else:
                seen.set()
            ledger.judge_speeds()
            await asyncio.to_thread(ledger.records.save)
            await asyncio.sleep(_LOOK_S)

    async def _read_cards(self) -> None:
        ledger, accounts, readers = self._ledger, self._accounts, CardReaders()
        while True:
            nodes = list(ledger.nodes.values())
            answers = await readers.read(nodes)
            accounts.cards = {card: state for readings in answers.values() for card, state in readings.states.items()}
            for node, readings in answers.items():
                accounts.hear_counters(node, readings.energy, readings.now, time.monotonic())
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
