"""Talking to the planner, which may be away at any time."""

import asyncio
import contextlib
import itertools
import time
import uuid
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from mixfleet.api.dispatcher import Dispatcher
from mixfleet.errors import MixfleetError
from mixfleet.planning.reports import Briefing, GatewayReport, RouterReport
from mixfleet.scheduling.routing import Router
from mixfleet.serving.planner import find_planner

_TIMEOUT_S = 10
_PATIENCE_S = 120
_TRIES = 3
_BUSY_S = 0.25


class PlannerAway(MixfleetError):
    pass


class PlannerLink:
    def __init__(self) -> None:
        self._planner: Any = None
        self._finding: asyncio.Future[Any] | None = None

    async def call(self, method: str, *args: Any, timeout_s: float = _TIMEOUT_S) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                if self._planner is None:
                    # While the head is away the look-up blocks its thread, so only one is ever under way.
                    if self._finding is None or self._finding.done():
                        self._finding = asyncio.ensure_future(asyncio.to_thread(find_planner))
                    self._planner = await asyncio.shield(self._finding)
                return await getattr(self._planner, method).remote(*args)
        except (RayError, TimeoutError, ValueError) as error:
            failure = _explained(error)
            if isinstance(failure, PlannerAway):
                self._planner = None
            raise failure from error


def ask_planner(method: str, *args: Any) -> Any:
    """For a builder or a command, which can wait for a planner that is starting or being replaced."""
    tries = itertools.count(1)
    while True:
        try:
            return ray.get(getattr(find_planner(), method).remote(*args), timeout=_PATIENCE_S)
        except (RayError, ValueError) as error:
            if next(tries) == _TRIES or not isinstance(_explained(error), PlannerAway):
                raise _explained(error) from error
            time.sleep(1)


def _explained(error: Exception) -> MixfleetError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, MixfleetError):
        return error.cause
    return PlannerAway(f"The planner does not answer ({type(error).__name__}). Check that the head is up.")


class RouteFollower:
    """Reports a dispatcher's traffic and keeps its routes current. With the planner away, the last routes stay."""

    def __init__(self, link: PlannerLink, dispatcher: Dispatcher, only: str | None = None) -> None:
        self.listens: tuple[str, int] | None = None
        self.closed = self.host_stops = False
        self._link, self._dispatcher, self._only = link, dispatcher, only
        self._id, self._version = uuid.uuid4().hex, ""
        self._told: dict[str, int] = {}
        self.task = asyncio.create_task(self._follow())

    async def hand_in(self) -> None:
        """Wait until the planner has the last requests' usage."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                while self._dispatcher.outbox:
                    await asyncio.sleep(_BUSY_S / 5)

    async def close(self) -> None:
        await self.hand_in()
        self.task.cancel()
        await asyncio.to_thread(self._dispatcher.close)

    async def _follow(self) -> None:
        dispatcher = self._dispatcher
        while True:
            dispatcher.stirred.clear()
            routers = {name: _describe(router, self._told) for name, router in dispatcher.admission.routers.items()}
            batch, running = dispatcher.outbox.batch(), list(dispatcher.running)
            report = GatewayReport(
                self._id,
                routers,
                self._version,
                self._only,
                self.listens,
                batch,
                running,
                time.monotonic(),
                self.closed,
            )
            exchange = asyncio.create_task(self._exchange(report))
            if report.busy:
                await exchange
                await asyncio.sleep(_BUSY_S)
                continue
            # The planner holds an idle gateway's call, which must not delay the news of a request.
            stirred = asyncio.create_task(dispatcher.stirred.wait())
            await asyncio.wait((exchange, stirred), return_when=asyncio.FIRST_COMPLETED)
            stirred.cancel()
            exchange.cancel()

    async def _exchange(self, report: GatewayReport) -> None:
        admission = self._dispatcher.admission
        try:
            briefing: Briefing = await self._link.call("gateway", report)
        except PlannerAway:
            briefing = Briefing(self._version, None, {})
            self._told.clear()
            await asyncio.sleep(_BUSY_S)
        if briefing.host_stops is not None:
            self.host_stops = briefing.host_stops
        if briefing.stored and report.batch:
            self._dispatcher.outbox.acknowledge()
        if briefing.routes is not None:
            self._version = briefing.routes_version
            kept = {name: r.route for name, r in admission.routers.items() if r.route.app in briefing.unheard}
            self._dispatcher.update(kept | dict(briefing.routes))
            self._told.clear()
        for name, router in admission.routers.items():
            router.observe_others(*briefing.others.get(name, ({}, 0)), time.monotonic())


def _describe(router: Router, told: dict[str, int]) -> RouterReport:
    """`told` holds how many samples each replica's speed had when it was last reported."""
    measured = {id: lane.measured for id, lane in router.lanes.items() if lane.samples > told.get(id, 0)}
    told |= {id: speed.samples for id, speed in measured.items()}
    loads = {id: lane.load for id, lane in router.lanes.items() if lane.requests}
    return RouterReport(router.take_demand(), router.waiting_by_format(), loads, measured, router.out_of_reach)
