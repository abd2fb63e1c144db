"""From the ledger to the routes that gateways follow."""

import uuid
import zlib
from collections import defaultdict

from mixfleet.engines.kinds import ENGINES
from mixfleet.planning.ledger import Ledger
from mixfleet.planning.reports import Briefing, GatewayReport
from mixfleet.planning.roster import KnownModel, KnownReplica
from mixfleet.scheduling.fleet import Site
from mixfleet.scheduling.minimums import Claim
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.routes import Endpoint, Load, Route

_STARVED_S = 3


class Routes:
    def __init__(self, ledger: Ledger) -> None:
        self.by_model: dict[str, Route] = {}
        self.version = ""
        self._ledger = ledger
        self._unheard: frozenset[str] = frozenset()
        self._starved_since: dict[tuple[str, str], float] = {}

    def update(self, now: float) -> bool:
        """True if they changed."""
        roster = self._ledger.roster
        routes = {name: self._route(model, now) for name, model in roster.served().items()}
        unheard = frozenset(
            app for app, view in roster.apps.items() if app not in roster.models and view.may_be_a_model
        )
        if changed := (routes, unheard) != (self.by_model, self._unheard) or not self.version:
            self.by_model, self._unheard, self.version = routes, unheard, uuid.uuid4().hex
        return changed

    def briefing(self, report: GatewayReport) -> Briefing:
        routes = {name: route for name, route in self.by_model.items() if report.only in (None, name)}
        others = {}
        for name in routes:
            routers = self._ledger.roster.routers(name, but=report.id)
            busy = [router for router in routers if router.loads or router.demand]
            loads: dict[str, Load] = defaultdict(Load)
            for router in busy:
                for id, load in router.loads.items():
                    loads[id] = Load(*map(sum, zip(loads[id], load, strict=True)))
            if busy:
                others[name] = dict(loads), len(busy)
        if self.version in ("", report.routes_version) or (report.only and not routes):
            return Briefing(report.routes_version, None, others)
        return Briefing(self.version, routes, others, self._unheard)

    def _route(self, known: KnownModel, now: float) -> Route:
        ledger, model, settings = self._ledger, known.report.model, known.report.settings
        serving = {p: [r for r in ledger.replicas_of(known, p) if r.serving] for p in model.placements}
        formats = tuple(dict.fromkeys(placement.format for placement in model.placements))
        ready = tuple((p, len(replicas)) for p, replicas in serving.items() if replicas)
        claim = Claim(ledger.usable[model.name], settings.replicas)
        endpoints = [self._endpoint(known, p, r) for p, replicas in serving.items() for r in replicas]
        endpoints += [r.endpoint for r in ledger.retired.get(model.name, ()) if r.serving and r.endpoint]
        return Route(
            model=model.name,
            task=model.placements[0].task,
            context=model.placements[0].context,
            formats=formats,
            endpoints=tuple(endpoints),
            settings=settings,
            ready=claim.meets_min(ready),
            hopeless={
                format: why
                for format in formats
                if not ledger.retired.get(model.name) and (why := self._hopeless(known, format, now))
            },
            adapters=tuple(adapter.name for adapter in model.placements[0].adapters),
            media_domains=tuple(sorted(set.intersection(*map(_media_domains, model.placements)))),
            local_media=all(p.engine_args.args.get("allowed-local-media-path") for p in model.placements),
            app=known.report.app,
            created=int(known.report.began),
        )

    def _endpoint(self, model: KnownModel, placement: Placement, replica: KnownReplica) -> Endpoint:
        if replica.endpoint is None:
            report, does = replica.report, self._ledger.performance(model, placement)
            site = self._ledger.hosts.fleet.get(placement.pool.name, Site(placement.pool))
            replica.endpoint = Endpoint(
                id=report.id,
                format=placement.format,
                pool=placement.pool.name,
                speed=replica.measured.speed if replica.measured else does.speed,
                most_running=does.most_running,
                cache_tokens=report.cache_tokens or does.cache_tokens,
                entry=zlib.crc32(repr((placement.checkpoint.location, placement.checkpoint.weight_files)).encode()),
                address=report.address,
                secret=report.secret,
                metered=bool(report.cards) and not site.described,
                engine=placement.engine,
                ignores=ENGINES[placement.engine].ignores,
            )
        return replica.endpoint

    def _hopeless(self, known: KnownModel, format: str, now: float) -> str | None:
        """Why a request for this format should be refused, and not kept waiting."""
        ledger, name = self._ledger, known.report.model.name
        placements = [p for p in known.report.model.placements if p.format == format]
        if any(r.serving for p in placements for r in ledger.replicas_of(known, p)):
            return None
        failures = {p: failure for p in placements if (failure := known.resting(p.name, now))}
        failures = {p: f for p, f in failures.items() if f.persistent}
        wanted = [p for p in placements if ledger.wanted_of(known, p)]
        if failures and all(p in failures for p in wanted):
            return next(iter(failures.values())).reason
        waiting = ledger.waiting(name)
        others = any(ledger.wanted_of(known, p) for p in known.report.model.placements)
        if wanted or not (waiting[format] or (waiting[None] and not others)):
            self._starved_since.pop((name, format), None)
            return None
        if now - self._starved_since.setdefault((name, format), now) < _STARVED_S:
            return None
        return ledger.unmet.get(name) or f"no card is free for its {format} checkpoint, or `replicas.max` forbids one"


def _media_domains(placement: Placement) -> set[str]:
    domains = placement.engine_args.args.get("allowed-media-domains") or []
    return set(map(str, domains if isinstance(domains, list) else [domains]))
