"""The gateway deployments, each with its own listener. Serve's proxy is not used."""

import asyncio
import contextlib
import gc
import logging
import resource
from pathlib import Path
from typing import Any

import ray

from mixfleet.api.access import Access
from mixfleet.api.app import create_app
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.handles import HandleMethods, keep_refusals_out_of_logs
from mixfleet.api.listener import Listener
from mixfleet.config.gateway import GatewayArgs
from mixfleet.errors import ConfigError, MixfleetError, RequestError, invalid
from mixfleet.planning.key_files import KeyNews, Stamp
from mixfleet.serving.link import PlannerAway, PlannerLink, RouteFollower

_ROUTES_WAIT_S = 30
_RETRY_S = 0.25


class Gateway(HandleMethods):
    async def __init__(self, args: GatewayArgs, listens: bool, others: list[Any]) -> None:  # type: ignore[misc]
        """`others` are handles, bound only to make the other hosts' gateways part of the application."""
        # Each stream holds two sockets.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        keep_refusals_out_of_logs()
        self.dispatcher = Dispatcher()
        self._link = PlannerLink()
        self._follower = RouteFollower(self._link, self.dispatcher)
        self._tasks = [self._follower.task]
        self._listener: Listener | None = None
        # Listening sooner would turn away requests that the gateway being replaced could have served.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.dispatcher.admission.informed.wait(), _ROUTES_WAIT_S)
        if listens:
            access = Access([] if args.keys else None)
            if args.keys:
                stamp = await self._hear_keys(args.keys, access, None)
                self._tasks.append(asyncio.create_task(self._follow_keys(args.keys, access, stamp)))
            self._listener = Listener(create_app(self.dispatcher, access, self._ask_planner), args)
            self._follower.listens = (ray.get_runtime_context().get_node_id(), args.port)
            self._tasks.append(asyncio.create_task(self._close_with_the_host(self._listener)))
        # A full collection would otherwise walk all of Ray's objects, and stall every stream.
        gc.freeze()

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                raise RuntimeError("The gateway has stopped working.") from task.exception()

    async def __del__(self) -> None:
        if self._listener:
            await self._listener.close()
        await self._follower.close()

    async def _close_with_the_host(self, listener: Listener) -> None:
        """If the host stays after all, this ends, and Serve starts another gateway."""
        while not (self._follower.host_stops or listener.serving.done()):
            await asyncio.sleep(_RETRY_S)
        await listener.close()
        await self._follower.hand_in()
        self._follower.closed = True
        while self._follower.host_stops:
            await asyncio.sleep(_RETRY_S)

    async def _follow_keys(self, path: Path, access: Access, stamp: Stamp) -> None:
        while True:
            stamp = await self._hear_keys(path, access, stamp)

    async def _hear_keys(self, path: Path, access: Access, stamp: Stamp | None) -> Stamp:
        """While the head is away, the last keys stay."""
        while True:
            with contextlib.suppress(PlannerAway):
                news: KeyNews = await self._link.call("keys", path, stamp)
                break
            await asyncio.sleep(_RETRY_S)
        if news.keys is not None:
            access.replace(news.keys)
        elif news.problem:
            logging.getLogger("ray.serve").error("%s The earlier keys stay in force.", news.problem)
        return news.stamp

    async def _ask_planner(self, method: str, *args: Any, **options: Any) -> Any:
        try:
            return await self._link.call(method, *args, **options)
        except ConfigError as error:
            raise invalid(str(error)) from None
        except MixfleetError as error:
            raise RequestError(503, str(error), "planner_away") from None
