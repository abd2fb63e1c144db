"""The planner's replica counts, as Serve's controller sees them. Nothing here may block or raise."""

import time
from concurrent.futures import Future
from typing import Any

import ray

from mixfleet.planning.reports import Deployment, Target
from mixfleet.serving.planner import NAME, NAMESPACE

_POLL_S = 0.2
_STALE_S = 3


class _Targets:
    """One call to the planner serves the policies of all deployments."""

    def __init__(self) -> None:
        self._running: dict[Deployment, frozenset[str]] = {}
        self._targets: dict[Deployment, Target] = {}
        self._planner: Any = None
        self._answer: Future[dict[Deployment, Target]] | None = None
        self._asked = self._heard = 0.0

    def get(self, deployment: Deployment, running: frozenset[str]) -> Target | None:
        self._running[deployment] = running
        now = time.monotonic()
        try:
            if self._answer and self._answer.done():
                answer, self._answer = self._answer, None
                self._targets, self._heard = answer.result(), self._asked
            elif self._answer is None and now - self._asked > _POLL_S:
                self._asked = now
                self._planner = self._planner or ray.get_actor(NAME, NAMESPACE)
                self._answer = self._planner.targets.remote(self._running).future()
                self._running = {}
        except Exception:
            self._planner = None
        return self._targets.get(deployment) if now - self._heard < _STALE_S else None


TARGETS = _Targets()
