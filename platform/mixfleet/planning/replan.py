"""Let deployed models use the pools that joined after they were built."""

from collections.abc import Collection, Iterator
from functools import lru_cache

from mixfleet.cluster.serve_api import ServeApi
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.roster import KnownModel
from mixfleet.scheduling.fleet import Fleet, Site
from mixfleet.scheduling.placement import Model
from mixfleet.scheduling.recipe import Recipe


def unused_pools(known: KnownModel, fleet: Fleet) -> list[str]:
    return _unused_pools(known.report.recipe, known.report.model, tuple(fleet.values()))


@lru_cache(maxsize=256)
def _unused_pools(recipe: Recipe, model: Model, sites: tuple[Site, ...]) -> list[str]:
    extended = recipe.extend(model, {site.pool.name: site for site in sites})
    return sorted({placement.pool.name for placement in extended.placements if placement not in model.placements})


def hints(known: KnownModel, fleet: Fleet) -> Iterator[str]:
    model = known.report.model
    for pool in unused_pools(known, fleet):
        if fault := next((fault for fault in model.engine_faults if fault.pool == pool), None):
            yield f"{model.name} cannot use {pool}: {fault.reason}. Fix that, and run `mixfleet replan`."
        else:
            yield f"{model.name} could use {pool}, which joined later. Run `mixfleet replan` to let it."


def worth_rebuilding(ledger: Ledger) -> list[str]:
    """Those that could use another pool, and those whose build failed, perhaps for want of a host."""
    roster = ledger.roster
    failed = {app for app, view in roster.apps.items() if view.status == "DEPLOY_FAILED" and not view.running}
    return sorted(failed | {app for app, known in roster.models.items() if unused_pools(known, ledger.hosts.fleet)})


def rebuild(apps: Collection[str]) -> None:
    """Serve runs a builder again only for other `args`, so it first gets some that cannot build."""
    api = ServeApi.of_this_cluster()
    config = api.config()
    decoys = [app | {"args": {"replanning": True}} if app["name"] in apps else app for app in config["applications"]]
    try:
        api.deploy(config | {"applications": decoys})
    finally:
        api.deploy(config)
