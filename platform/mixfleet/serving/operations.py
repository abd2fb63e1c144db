"""What commands and builders ask of the planner, as opposed to what reports to it."""

import asyncio
import time
from collections.abc import Sequence
from datetime import date
from typing import Any

from mixfleet.checkpoints.adapter import Adapter, read_adapter
from mixfleet.checkpoints.checkpoint import Checkpoint, read_checkpoint
from mixfleet.checkpoints.download import Files
from mixfleet.cluster.serve_api import ServeApi
from mixfleet.config.changes import Fingerprint, fingerprint
from mixfleet.engines.engine import Build
from mixfleet.errors import MixfleetError
from mixfleet.hardware.pools import Node
from mixfleet.planning import renewal, replan
from mixfleet.planning.accounts import Accounts
from mixfleet.planning.commits import Commits
from mixfleet.planning.draining import draining
from mixfleet.planning.gauges import gauges
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.overview import overview
from mixfleet.planning.reports import Groundwork
from mixfleet.planning.routes import Routes
from mixfleet.scheduling.placement import Model, Placement
from mixfleet.scheduling.recipe import Recipe
from mixfleet.serving.remote import read_anywhere
from mixfleet.status import DownloadStatus, FleetStatus, HostWork
from mixfleet.telemetry.prometheus import render
from mixfleet.telemetry.store import Query
from mixfleet.telemetry.usage import Column


class Operations:
    def __init__(self, ledger: Ledger, accounts: Accounts, commits: Commits) -> None:
        self._ledger, self._accounts, self._commits = ledger, accounts, commits
        self._routes = Routes(ledger)
        self._informed = asyncio.Event()
        """Set once the planner has seen the cluster, and heard from what runs."""
        self._replanning = asyncio.Lock()

    async def status(self) -> FleetStatus:
        await self._informed.wait()
        problems = [problem for problem in (self._commits.memory.problem,) if problem]
        return overview(self._ledger, self._routes, self._accounts, problems, time.monotonic())

    async def metrics(self) -> bytes:
        return render(self._accounts.metrics.all + gauges(await self.status()))

    async def traces(self, query: Query) -> list[dict[str, Any]]:
        return self._accounts.traces.find(query)

    async def usage(self, by: list[Column], since: date, until: date) -> dict[str, Any]:
        if self._accounts.usage is None:
            return {"usage": [], "idle": [], "problem": self._accounts.problem}
        return self._accounts.usage.report(by, since, until)

    async def drain(self, host: str, check: bool = False, force: bool = False) -> HostWork:
        """To `check` changes nothing."""
        await self._informed.wait()
        if not check:
            self._ledger.hosts.set_drained(host, True)
            self._save_hosts()
        return draining(self._ledger, host, force and not check, time.monotonic())

    async def undrain(self, host: str) -> None:
        await self._informed.wait()
        self._ledger.hosts.set_drained(host, False)
        self._save_hosts()

    async def leave(self, host: str) -> HostWork:
        """For a host that is about to stop. Its gateway closes last."""
        await self._informed.wait()
        ledger, now = self._ledger, time.monotonic()
        ledger.hosts.stop(host, now)
        work = draining(ledger, host, True, now)
        if work.left:
            return work
        nodes = ledger.hosts.close_gateways(host)
        gateways = (report for report, _ in ledger.roster.gateways.values())
        open = any(report.listens and report.listens[0] in nodes and not report.closed for report in gateways)
        return HostWork(["its gateway is finishing its requests"] if open else [], [])

    async def before_renewal(self, host: str, engine: str) -> tuple[list[tuple[Placement, Node]], list[str]]:
        """What a new engine build must be able to run on a host, and the models that would pause for it."""
        await self._informed.wait()
        ledger = self._ledger
        renewal.check_turn(ledger, host)
        placements = [p for known in ledger.roster.served().values() for p in known.report.model.placements]
        affected = [
            (placement, node)
            for node in ledger.hosts.nodes_of(host)
            for placement in placements
            if placement.pool.name == node.pool.name and renewal.uses_host_build(placement, engine)
        ]
        return affected, renewal.interrupted(ledger, host, engine)

    async def renew(self, host: str, engine: str, build: Build, afresh: bool) -> HostWork:
        """`afresh` gives a new try to what failed on the host's last build."""
        await self._informed.wait()
        return renewal.renew(self._ledger, host, engine, build, afresh, time.monotonic())

    async def replan(self) -> list[str]:
        """The applications that are being built again."""
        await self._informed.wait()
        async with self._replanning:
            if apps := replan.worth_rebuilding(self._ledger):
                await asyncio.to_thread(replan.rebuild, apps)
        return apps

    async def applications(self) -> dict[str, Fingerprint]:
        config = await asyncio.to_thread(ServeApi.of_this_cluster().config)
        found = {app["name"]: fingerprint(app) for app in config["applications"]}
        # After a failed build, what runs is older than Serve's config.
        for app, known in self._ledger.roster.models.items():
            if app in found:
                found[app] = found[app]._replace(args=known.report.recipe.digest)
        return found

    async def pull(self, errands: Sequence[tuple[Files, str]]) -> list[DownloadStatus]:
        """Each errand names a pool, whose hosts all fetch the files."""
        await self._informed.wait()
        ledger, now = self._ledger, time.monotonic()
        sites = [(files, ledger.hosts.fleet[pool]) for files, pool in errands if pool in ledger.hosts.fleet]
        return [each.status for files, site in sites for each in ledger.downloads.want([files], site.nodes, now)]

    async def checkpoint(self, source: str, revision: str | None) -> Checkpoint:
        return await asyncio.to_thread(read_anywhere, read_checkpoint, source, revision)

    async def adapter(self, name: str, source: str) -> Adapter:
        return await asyncio.to_thread(read_anywhere, read_adapter, name, source)

    async def known_nodes(self) -> list[Node]:
        await self._informed.wait()
        return self._ledger.hosts.known

    async def listeners(self) -> set[tuple[str, int]]:
        return {report.listens for report, _ in self._ledger.roster.gateways.values() if report.listens}

    async def groundwork(self, model: str, digest: str) -> Groundwork:
        nodes, ledger = await self.known_nodes(), self._ledger
        known = ledger.roster.served().get(model)
        placements = known.report.model.placements if known else ()
        return Groundwork(
            nodes,
            (known.report.recipe, known.report.model) if known and known.report.recipe.digest == digest else None,
            self._commits.of(model, digest),
            frozenset(p.pool.name for p in placements if known and ledger.replicas_of(known, p)),
        )

    async def built(self, recipe: Recipe, model: Model) -> None:
        self._ledger.upcoming[model.name] = model
        self._commits.note(recipe)

    def _save_hosts(self) -> None:
        self._ledger.hosts.memory.save()
        if problem := self._ledger.hosts.memory.problem:
            raise MixfleetError(f"This holds only until the head restarts: {problem}")
