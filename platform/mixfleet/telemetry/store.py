"""Recent traces, and slow and failed ones for longer. It lives in the planner's memory."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mixfleet.telemetry.finished import Finished

RECENT = 5_000
_NOTABLE = {"slow": 5_000, "failed": 5_000, "started": 500}
# With or without limits, a request that takes this many times its model's usual is slow.
_UNUSUAL = 5
_LEAST_SLOW_S = 1


@dataclass(slots=True, eq=False)
class Kept:
    finished: Finished
    slow: bool
    joules: float | None = None


@dataclass(frozen=True)
class Query:
    id: str = ""
    """Or the start of one."""
    model: str | None = None
    key: str | None = None
    since: float = 0
    """Unix time, compared with the trace's end."""
    slow: bool = False
    failed: bool = False
    limit: int = 20


class TraceStore:
    def __init__(self) -> None:
        self._recent: deque[Kept] = deque(maxlen=RECENT)
        # Apart, so that a flood of one kind cannot push out the others.
        self._notable = {kind: deque[Kept](maxlen=size) for kind, size in _NOTABLE.items()}
        self._usual_s: dict[str, float] = {}

    def add(self, finished: Finished) -> Kept:
        slow = finished.result == "late"
        if finished.result in ("good", "late"):
            waited = finished.seconds if finished.first_token_s is None else finished.first_token_s
            usual = self._usual_s.get(finished.model, waited)
            self._usual_s[finished.model] = usual + (waited - usual) / 50
            slow |= waited > max(_LEAST_SLOW_S, _UNUSUAL * usual)
        kept = Kept(finished, slow)
        self._recent.append(kept)
        if (kind := "slow" if slow else finished.result) in self._notable:
            self._notable[kind].append(kept)
        return kept

    def recent(self, seconds: float, now: float) -> Iterator[Finished]:
        return (kept.finished for kept in self._recent if kept.finished.at + kept.finished.seconds > now - seconds)

    def find(self, query: Query) -> list[dict[str, Any]]:
        """The latest first."""
        found = [
            kept
            for kept in {*self._recent, *chain(*self._notable.values())}
            if (finished := kept.finished).id.startswith(query.id)
            and query.model in (None, finished.model)
            and query.key in (None, finished.key)
            and finished.at + finished.seconds >= query.since
            and (kept.slow or not query.slow)
            and (finished.result in ("failed", "refused") or not query.failed)
        ]
        found.sort(key=lambda kept: -kept.finished.at)
        return [kept.finished.document(kept.slow, kept.joules) for kept in found[: query.limit]]
