"""Talking to the planner, which may be away at any time."""

import asyncio
import time
import uuid
from typing import Any

from ray.exceptions import RayError

from mixfleet.api.dispatcher import Dispatcher
from mixfleet.errors import MixfleetError
from mixfleet.scheduling.routing import Router
from mixfleet.serving.planner import find_planner
from mixfleet.serving.reports import Briefing, GatewayReport, RouterReport

_TIMEOUT_S = 10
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
            self._planner = None
            raise PlannerAway(f"The planner does not answer ({type(error).__name__}). Try again shortly.") from error


async def follow_routes(
    link: PlannerLink, dispatcher: Dispatcher, only: str | None = None, listens: tuple[str, int] | None = None
) -> None:
    """Report traffic and keep the routes current. With the planner away, the last routes stay."""
    id, version = uuid.uuid4().hex, ""
    admission = dispatcher.admission
    told: dict[str, int] = {}
    while True:
        routers = {name: _describe(router, told) for name, router in admission.routers.items()}
        report = GatewayReport(id, routers, version, only, listens)
        try:
            briefing: Briefing = await link.call("gateway", report)
        except PlannerAway:
            briefing = Briefing(version, None, {})
            told.clear()
            await asyncio.sleep(_BUSY_S)
        if briefing.routes is not None:
            version = briefing.routes_version
            kept = {name: r.route for name, r in admission.routers.items() if r.route.app in briefing.unheard}
            dispatcher.update(kept | dict(briefing.routes))
            told.clear()
        for name, router in admission.routers.items():
            router.observe_others(*briefing.others.get(name, ({}, 0)), time.monotonic())
        if report.busy:
            await asyncio.sleep(_BUSY_S)


def _describe(router: Router, told: dict[str, int]) -> RouterReport:
    """`told` holds how many samples each replica's speed had when it was last reported."""
    measured = {id: lane.measured for id, lane in router.lanes.items() if lane.samples > told.get(id, 0)}
    told |= {id: speed.samples for id, speed in measured.items()}
    loads = {id: lane.load for id, lane in router.lanes.items() if lane.requests}
    return RouterReport(router.take_demand(), router.waiting_by_format(), loads, measured, router.out_of_reach)
