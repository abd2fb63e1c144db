"""The routes that show the fleet. Only admin keys reach them."""

import time
from collections.abc import Awaitable, Callable
from datetime import date
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Response
from fastapi import Query as Parameter

from mixfleet.status import FleetStatus
from mixfleet.telemetry.store import RECENT, Query
from mixfleet.telemetry.usage import COLUMNS, Column

AskPlanner = Callable[..., Awaitable[Any]]


def operator_routes(ask_planner: AskPlanner) -> APIRouter:
    routes = APIRouter()

    @routes.get("/status", response_model=FleetStatus)
    async def status() -> Response:
        """Pools, replicas, queues and problems. Needs an admin key."""
        return _json(await ask_planner("status"))

    @routes.get("/metrics")
    async def metrics() -> Response:
        """The whole fleet's metrics, for Prometheus. Needs an admin key."""
        return Response(await ask_planner("metrics"), media_type="text/plain; version=0.0.4")

    @routes.get("/traces")
    async def traces(
        id: str = "",
        model: str | None = None,
        key: str | None = None,
        within_s: Annotated[float, Parameter(ge=0, allow_inf_nan=False)] = 1e9,
        slow: bool = False,
        failed: bool = False,
        limit: Annotated[int, Parameter(ge=1, le=RECENT)] = 20,
    ) -> Response:
        """Recent, slow and failed traces of all gateways, the latest first. Needs an admin key."""
        query = Query(id.lower(), model, key, time.time() - within_s, slow, failed, limit)
        return _json({"traces": await ask_planner("traces", query)})

    @routes.get("/usage")
    async def usage(
        by: Annotated[list[Column] | None, Parameter()] = None, since: date = date.min, until: date = date.max
    ) -> Response:
        """Requests, tokens and energy by key, model, pool and day. Needs an admin key."""
        return _json(await ask_planner("usage", by or list(COLUMNS), since, until))

    return routes


def _json(document: object) -> Response:
    return Response(orjson.dumps(document), media_type="application/json")
