"""A model's ingress. It answers handles, and tells the planner what the model needs."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any

from ray import serve

from mixfleet.api.dialects import Json
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.handles import HandleMethods, keep_refusals_out_of_logs
from mixfleet.config.settings import Settings
from mixfleet.errors import ConfigError
from mixfleet.planning.reports import ModelReport
from mixfleet.scheduling.fit import check_pool_name
from mixfleet.scheduling.placement import Model
from mixfleet.scheduling.recipe import Recipe
from mixfleet.serving.link import PlannerAway, PlannerLink, RouteFollower

_REPORT_S = 1


class Ingress(HandleMethods):
    async def __init__(self, recipe: Recipe, model: Model, placements: list[Any]) -> None:  # type: ignore[misc]
        """`placements` are handles, bound only to make those deployments part of the application."""
        context = serve.get_replica_context()
        keep_refusals_out_of_logs()
        self.dispatcher = Dispatcher()
        self._report = ModelReport(context.app_name, context.code_version or "", time.time(), recipe, model, Settings())
        self._link = PlannerLink()
        self._follower = RouteFollower(self._link, self.dispatcher, only=model.name)
        self._reporting: asyncio.Task[None] | None = None

    async def reconfigure(self, user_config: Any) -> None:
        """Raising would take the ingress down, so bad settings are reported and the last good ones stay."""
        model = self._report.model
        try:
            settings = Settings.parse(user_config, f"{model.name}: user_config")
            pools = {p.pool.name for p in model.placements} | {rejection.pool for rejection in model.rejected}
            for name in settings.replicas.pools:
                check_pool_name(model.name, name, pools)
            self._report = replace(self._report, settings=settings, problem=None)
        except ConfigError as error:
            logging.getLogger("ray.serve").error("%s", error)
            self._report = replace(self._report, problem=f"{error} The earlier settings stay in force.")
        # Serve calls this right after the constructor. A report before then would carry the defaults.
        self._reporting = self._reporting or asyncio.create_task(self._keep_reporting())

    async def __del__(self) -> None:
        if self._reporting:
            self._reporting.cancel()
        await self._follower.close()

    async def _keep_reporting(self) -> None:
        while True:
            with contextlib.suppress(PlannerAway):
                await self._link.call("model", self._report)
            await asyncio.sleep(_REPORT_S)

    async def body_of(self, request: Any) -> Json:
        return {"model": self._report.model.name} | await super().body_of(request)
