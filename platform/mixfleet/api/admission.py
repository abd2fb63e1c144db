"""Run the routers in real time: hold requests until they have a replica, and refuse those that cannot wait."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from mixfleet.errors import RequestError
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.routes import Route
from mixfleet.scheduling.routing import TICK_S, Router


@dataclass(slots=True, eq=False)
class Ticket:
    router: Router
    job: Job
    loaded: float | None = None
    """When the replica that it had to wait for became ready."""
    granted: asyncio.Future[None] | None = None


class Admission:
    def __init__(self) -> None:
        self.routers: dict[str, Router] = {}
        self.by_name: dict[str, Router] = {}
        """Also under the names of each model's adapters."""
        self.informed = asyncio.Event()
        self._waiting: set[Ticket] = set()
        self._loading: set[Ticket] = set()
        self._ticking: set[Router] = set()

    def update(self, routes: Mapping[str, Route]) -> None:
        self.routers = {name: self.routers.get(name) or Router(route) for name, route in routes.items()}
        for name, router in self.routers.items():
            router.update(routes[name])
        self.by_name = {name: r for r in self.routers.values() for name in r.route.adapters} | self.routers
        for ticket in list(self._waiting):
            if error := self._hopeless(ticket):
                _settle(ticket, error)
            elif not ticket.router.serves(ticket.job.format):
                self._loading.add(ticket)
            elif ticket in self._loading:
                self._loading.remove(ticket)
                ticket.loaded = time.monotonic()
        for router in self.routers.values():
            self._assign(router)
        self.informed.set()

    async def admit(self, ticket: Ticket) -> None:
        """Returns once the job has a lane. `release` must follow, whatever happens."""
        router, job = ticket.router, ticket.job
        limits, model = router.route.settings.queue, router.route.model
        if router.waiting.get(job.tenant, 0) >= limits.max_requests:
            raise RequestError(429, f"{limits.max_requests} requests already wait for `{model}`.", "queue_full")
        job.owner = ticket
        router.submit(job)
        self._assign(router)
        if job.lane:
            return
        if error := self._hopeless(ticket):
            raise error
        ticket.granted = asyncio.get_running_loop().create_future()
        self._waiting.add(ticket)
        if not router.serves(job.format):
            self._loading.add(ticket)
        longest = limits.longest_wait_s(job.flex, ticket in self._loading)
        late = RequestError(503, f"No replica of `{model}` had room within {longest:g} s.", "queue_timeout")
        timer = asyncio.get_running_loop().call_later(longest, _settle, ticket, late)
        try:
            await ticket.granted
        finally:
            timer.cancel()
            self._waiting.discard(ticket)
            if ticket in self._loading:
                self._loading.remove(ticket)
                ticket.loaded = time.monotonic()

    def release(self, ticket: Ticket, now: float, outcome: Outcome | None) -> None:
        ticket.router.end(ticket.job, now, outcome)
        ticket.job.owner = None
        self._assign(ticket.router)

    def _assign(self, router: Router) -> None:
        if not router.waiting:
            return
        for job in router.assign(time.monotonic()):
            _settle(job.owner, None)
        if router.waiting and router not in self._ticking:
            self._ticking.add(router)
            asyncio.get_running_loop().call_later(TICK_S, self._tick, router)

    def _tick(self, router: Router) -> None:
        self._ticking.remove(router)
        self._assign(router)

    def _hopeless(self, ticket: Ticket) -> RequestError | None:
        route, format = ticket.router.route, ticket.job.format
        if self.routers.get(route.model) is not ticket.router:
            return RequestError(404, f"The model `{route.model}` has been deleted.", "model_not_found")
        formats = [format] if format else route.formats
        if all(format in route.hopeless for format in formats):
            reasons = "; ".join(dict.fromkeys(route.hopeless[format] for format in formats))
            return RequestError(503, f"`{route.model}` has no replica: {reasons}.", "no_replica")
        return None


def _settle(ticket: Ticket, error: RequestError | None) -> None:
    if ticket.granted is None or ticket.granted.done():
        return
    if error:
        ticket.granted.set_exception(error)
    else:
        ticket.granted.set_result(None)
