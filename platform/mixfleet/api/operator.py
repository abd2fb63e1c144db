"""The routes that show the fleet. Only admin keys reach them."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter

from mixfleet.api.dispatcher import Dispatcher
from mixfleet.status import FleetStatus

AskPlanner = Callable[..., Awaitable[Any]]


def operator_routes(dispatcher: Dispatcher, ask_planner: AskPlanner) -> APIRouter:
    routes = APIRouter()

    @routes.get("/status")
    async def status() -> FleetStatus:
        """Pools, replicas, queues and problems. Needs an admin key."""
        fleet: FleetStatus = await ask_planner("status")
        return fleet

    return routes
