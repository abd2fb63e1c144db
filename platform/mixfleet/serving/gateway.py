"""The gateway deployment, with its own listener. Serve's proxy is not used."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
from pathlib import Path
from typing import Any

import ray

from mixfleet.api.access import Access
from mixfleet.api.app import create_app
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.handles import HandleMethods, keep_refusals_out_of_logs
from mixfleet.api.listener import create_server
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.keys import Key, digest, operator_secret, read_keys
from mixfleet.errors import ConfigError, RequestError
from mixfleet.serving.link import PlannerAway, PlannerLink, RouteFollower

_ROUTES_WAIT_S = 30
_KEYS_S = 0.25


class Gateway(HandleMethods):
    async def __init__(self, args: GatewayArgs) -> None:  # type: ignore[misc]
        # Each stream holds two sockets.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        keep_refusals_out_of_logs()
        self.dispatcher = Dispatcher()
        self._link = PlannerLink()
        listens = (ray.get_runtime_context().get_node_id(), args.port)
        self._follower = RouteFollower(self._link, self.dispatcher, listens=listens)
        # Listening sooner would turn away requests that the gateway being replaced could have served.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.dispatcher.admission.informed.wait(), _ROUTES_WAIT_S)
        access = Access(_keys_in(args.keys) if args.keys else None)
        self._rereading = asyncio.create_task(_follow_keys(args.keys, access)) if args.keys else None
        self._server = create_server(create_app(self.dispatcher, access, self._ask_planner), args)
        self._serving = asyncio.create_task(self._server.serve([args.listen(shared=True)]))
        # A full collection would otherwise walk all of Ray's objects, and stall every stream.
        gc.freeze()

    async def check_health(self) -> None:
        for task in (self._serving, self._follower.task):
            if task.done():
                raise RuntimeError("The gateway has stopped working.") from task.exception()

    async def __del__(self) -> None:
        self._server.should_exit = True
        await self._serving
        await self._follower.close()

    async def _ask_planner(self, method: str, *args: Any) -> Any:
        try:
            return await self._link.call(method, *args)
        except PlannerAway as error:
            raise RequestError(503, str(error), "planner_away") from None


def _keys_in(path: Path) -> list[Key]:
    """A file that has been removed holds no keys."""
    keys = list(read_keys(path)) if path.exists() else []
    if token := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        keys.append(Key(name="operator", sha256=digest(operator_secret(Path(token)).encode()), admin=True))
    return keys


async def _follow_keys(path: Path, access: Access) -> None:
    seen: object = None
    while True:
        await asyncio.sleep(_KEYS_S)
        try:
            stamp = (status := path.stat()).st_ino, status.st_mtime_ns, status.st_size
        except OSError:
            stamp = 0, 0, 0
        if stamp != seen:
            seen = stamp
            try:
                access.replace(await asyncio.to_thread(_keys_in, path))
            except (ConfigError, OSError) as error:
                logging.getLogger("ray.serve").error("%s The earlier keys stay in force.", error)
