"""A replica: one engine on its cards, behind a relay."""

import asyncio
import contextlib
import copy
import logging
import os
import threading
import time
from typing import cast

import ray
from ray import serve

from mixfleet.cluster.labels import node_of_this_process
from mixfleet.engines.progress import Watchdog
from mixfleet.engines.supervisor import Supervisor
from mixfleet.errors import Lasting, StartError
from mixfleet.planning.reports import Orders, ReplicaReport, State
from mixfleet.scheduling.placement import Placement
from mixfleet.serving.link import PlannerAway, PlannerLink
from mixfleet.serving.relay import Relay
from mixfleet.telemetry.finished import finish
from mixfleet.telemetry.otlp_spans import export_one
from mixfleet.telemetry.trace import Trace

LONGEST_DRAIN_S = 900
_LONGEST_LINGER_S = 3600
LONGEST_END_S = _LONGEST_LINGER_S + LONGEST_DRAIN_S + 30
_REPORT_S = 1
_WATCH_S = 0.1
# Long enough for every gateway to hear that this replica is leaving.
_NOTICE_S = 0.6
# After a failed start the planner lowers the target, and Serve ends this process. Raising sooner
# would have Serve try again at once.
_FAILED_S = 5
_STAGES = {"starting": "check", "downloading": "download", "loading": "load", "verifying": "verify"}

logger = logging.getLogger("ray.serve")


class Replica:
    async def __init__(self, placement: Placement) -> None:  # type: ignore[misc]
        self._began = self._entered = time.monotonic()
        self._trace = Trace.begin(f"start {placement.model}")
        self._watchdog: Watchdog | None = None
        self._link = PlannerLink()
        self._relay: Relay | None = None
        self._leaving: asyncio.Task[None] | None = None
        context, node = serve.get_replica_context(), node_of_this_process()
        cards = tuple(sorted(map(str, ray.get_gpu_ids())))
        self._supervisor = Supervisor(placement, cards, node)
        self._report = ReplicaReport(
            context.replica_tag,
            (context.app_name, context.deployment),
            context.code_version or "",
            node.key,
            cards,
            placement.gpus,
        )
        orders = await self._tell()
        while orders.wait:
            await asyncio.sleep(_REPORT_S)
            orders = await self._tell()
        self._tasks = [asyncio.create_task(self._keep_reporting())]
        try:
            if orders.refusal:
                raise StartError(orders.refusal)
            relay = await self._start()
        except Exception as error:
            reason, lasting = (str(error), error.lasting) if isinstance(error, StartError) else (repr(error), None)
            await self._fail("" if orders.refusal or self._leaving else reason, lasting)
            await asyncio.sleep(_FAILED_S)
            raise StartError(f"{placement.model}: {reason}.") from None
        self._tasks.append(asyncio.create_task(self._watch(relay)))

    async def __del__(self) -> None:
        # Serve deletes at once a deployment that a changed model lacks, as when its format changes.
        deadline = time.monotonic() + _LONGEST_LINGER_S
        while self._relay and self._leaving is None and time.monotonic() < deadline and (await self._tell()).linger:
            await asyncio.sleep(_REPORT_S)
        await self._leave()

    async def _start(self) -> Relay:
        supervisor, report = self._supervisor, self._report
        await supervisor.start(lambda stage: self._enter(cast(State, stage)))
        self._relay = Relay(supervisor.address)
        host = ray.util.get_node_ip_address()
        report.address, report.secret = (host, await self._relay.open(host)), self._relay.secret
        report.engine_version, report.cache_tokens = supervisor.build.version, supervisor.log.cache_tokens
        report.setup, report.engine_command = supervisor.setup, supervisor.build.command
        report.kernels = tuple(map(str, supervisor.log.kernels))
        report.unverified, report.degraded = (
            tuple(supervisor.verdict.unverified),
            tuple(supervisor.verdict.slow),
        )
        report.start_s = time.monotonic() - self._began
        self._enter("ready")
        await self._tell()
        return self._relay

    def _enter(self, state: State) -> None:
        if self._leaving is None or state in ("draining", "stopped"):
            now = time.monotonic()
            if stage := _STAGES.get(self._report.state):
                self._trace.add(stage, self._entered, now)
                if state not in _STAGES:
                    self._close_trace(state, now)
            self._report.state, self._entered = state, now

    def _close_trace(self, state: State, now: float) -> None:
        trace, placement = self._trace, self._supervisor.placement
        trace.end = now
        trace.attributes = {"gen_ai.request.model": placement.model, "mixfleet.replica": self._report.id}
        trace.attributes |= {"mixfleet.format": placement.format, "mixfleet.pool": placement.pool.name}
        if state != "ready":
            trace.fail("start_failed" if self._report.failure else "cancelled")
        self._report.trace = finish(
            trace, "started" if state == "ready" else "failed" if self._report.failure else "cancelled"
        )
        threading.Thread(target=export_one, args=(trace,), daemon=True).start()

    async def _tell(self) -> Orders:
        self._report.state_s = time.monotonic() - self._entered
        self._report.cache_use = self._watchdog.cache_use if self._watchdog else None
        report, self._report.trace = copy.copy(self._report), None
        with contextlib.suppress(PlannerAway):
            return cast(Orders, await self._link.call("replica", report, timeout_s=3))
        return Orders()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_S)
            if (await self._tell()).stop and self._leaving is None:
                self._leave().add_done_callback(lambda _: _exit())

    async def _watch(self, relay: Relay) -> None:
        self._watchdog = Watchdog(self._supervisor, lambda: relay.bytes_out, lambda: bool(relay.callers))
        watches = [
            asyncio.create_task(watch) for watch in (self._supervisor.until_dead(), self._watchdog.until_frozen())
        ]
        reason = await next(asyncio.as_completed(watches))
        relay.cut()
        if self._leaving is None:
            await self._fail(reason, lasting=None)
            _exit()

    async def _fail(self, reason: str, lasting: Lasting) -> None:
        if reason:
            logger.error("%s: %s.", self._supervisor.placement.model, reason)
        await self._supervisor.stop(gently=False)
        self._report.failure, self._report.lasting = reason, lasting
        self._enter("failed")
        await self._tell()

    def _leave(self) -> asyncio.Task[None]:
        if self._leaving is None:
            self._leaving = asyncio.create_task(self._drain())
        return self._leaving

    async def _drain(self) -> None:
        """Gateways close their connections to a replica that is leaving as their requests end."""
        if relay := self._relay:
            self._enter("draining")
            await self._tell()
            await asyncio.sleep(_NOTICE_S)
            relay.refuse_new()
            deadline = time.monotonic() + LONGEST_DRAIN_S
            while relay.callers and time.monotonic() < deadline:
                await asyncio.sleep(_WATCH_S)
            relay.cut()
        await self._supervisor.stop(gently=relay is not None)
        self._enter("stopped")
        await self._tell()


def _exit() -> None:
    """Serve replaces a dead replica sooner than one whose health check fails."""
    os._exit(0)
