"""The routes that show the fleet and act on it. Only admin keys reach them."""

import time
from collections.abc import Awaitable, Callable
from datetime import date
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter
from pydantic import TypeAdapter, ValidationError

from mixfleet.api.bodies import Bodies
from mixfleet.checkpoints.download import Files
from mixfleet.errors import invalid
from mixfleet.status import FleetStatus, HostWork
from mixfleet.telemetry.store import RECENT, Query
from mixfleet.telemetry.usage import COLUMNS, Column

AskPlanner = Callable[..., Awaitable[Any]]
# For what waits on the Hub, on Serve or on other hosts.
_SLOW_S = 55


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

    @routes.post("/drain", response_model=HostWork)
    async def drain(host: str, check: bool = False, force: bool = False) -> Response:
        """Drain a host, and say what is left on it. `check` changes nothing; `force` takes last replicas too."""
        return _json(await ask_planner("drain", host, check, force))

    @routes.post("/undrain")
    async def undrain(host: str) -> Response:
        """Let replicas back onto a host."""
        return _json(await ask_planner("undrain", host))

    @routes.post("/replan")
    async def replan() -> Response:
        """Build again the models that could use another pool, and list them."""
        return _json(await ask_planner("replan", timeout_s=_SLOW_S))

    # `plan` and `pull` use the rest, whose documents may change with any release.

    @routes.get("/applications", include_in_schema=False)
    async def applications() -> Response:
        found = await ask_planner("applications", timeout_s=_SLOW_S)
        return _json({name: list(fingerprint) for name, fingerprint in found.items()})

    @routes.post("/checkpoint", include_in_schema=False)
    async def checkpoint(source: str, revision: str | None = None) -> Response:
        return _json(await ask_planner("checkpoint", source, revision, timeout_s=_SLOW_S))

    @routes.post("/adapter", include_in_schema=False)
    async def adapter(name: str, source: str) -> Response:
        return _json(await ask_planner("adapter", name, source, timeout_s=_SLOW_S))

    @routes.post("/pull", include_in_schema=False)
    async def pull(request: Request) -> Response:
        # FastAPI would read a declared body, of any size, before the key is checked.
        body = await Bodies().read(request.receive, 0, "")
        try:
            errands = TypeAdapter(list[tuple[Files, str]]).validate_json(body)
        except ValidationError:
            raise invalid("This is not what `mixfleet pull` sends. Use the fleet's own release of it.") from None
        return _json(await ask_planner("pull", errands))

    return routes


def _json(document: object) -> Response:
    return Response(orjson.dumps(document), media_type="application/json")
