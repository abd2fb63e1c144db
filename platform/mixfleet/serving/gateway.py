"""The gateway deployment, with its own listener. Serve's proxy is not used."""

import asyncio
import contextlib
import gc
import resource
from typing import cast

import ray
import uvicorn

from mixfleet.api.app import create_app
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.handles import HandleMethods
from mixfleet.config.gateway import GatewayArgs
from mixfleet.errors import RequestError
from mixfleet.serving.link import PlannerAway, PlannerLink, follow_routes
from mixfleet.status import FleetStatus

_ROUTES_WAIT_S = 30
_KEEP_ALIVE_S = 75


class Gateway(HandleMethods):
    async def __init__(self, args: GatewayArgs) -> None:  # type: ignore[misc]
        # Each stream holds two sockets.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.dispatcher = Dispatcher()
        self._link = PlannerLink()
        listens = (ray.get_runtime_context().get_node_id(), args.port)
        self._following = asyncio.create_task(follow_routes(self._link, self.dispatcher, listens=listens))
        # Listening sooner would turn away requests that the gateway being replaced could have served.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.dispatcher.admission.informed.wait(), _ROUTES_WAIT_S)
        config = uvicorn.Config(
            create_app(self.dispatcher, self._status),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([args.listen(shared=True)]))
        # A full collection would otherwise walk all of Ray's objects, and stall every stream.
        gc.freeze()

    async def check_health(self) -> None:
        for task in (self._serving, self._following):
            if task.done():
                raise RuntimeError("The gateway has stopped working.") from task.exception()

    async def __del__(self) -> None:
        self._server.should_exit = True
        await self._serving
        await asyncio.to_thread(self.dispatcher.close)

    async def _status(self) -> FleetStatus:
        try:
            return cast(FleetStatus, await self._link.call("status"))
        except PlannerAway as error:
            raise RequestError(503, str(error), "planner_away") from None
