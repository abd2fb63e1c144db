"""What a gateway has recorded and the planner has yet to acknowledge."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from mixfleet.telemetry.finished import Finished

UsageKey = tuple[int, str, str, str]
"""The day since 1970 in UTC, the key, the model and the pool."""

# While the planner is away, older traces are dropped. Usage never is.
_MOST_TRACES = 10_000


@dataclass(frozen=True)
class Batch:
    number: int
    usage: dict[UsageKey, list[int]]
    """Requests, failures, input tokens and output tokens."""
    finished: list[tuple[Any, ...]]
    """Plain tuples pickle several times as fast."""


class Outbox:
    def __init__(self) -> None:
        self._usage: dict[UsageKey, list[int]] = {}
        self._finished: deque[tuple[Any, ...]] = deque(maxlen=_MOST_TRACES)
        self._sealed: Batch | None = None
        self._number = 0

    def __bool__(self) -> bool:
        return bool(self._sealed or self._finished)

    def add(self, finished: Finished) -> None:
        self._finished.append(tuple(finished))
        if finished.model:
            counts = self._usage.setdefault((finished.day, finished.key, finished.model, finished.pool), [0, 0, 0, 0])
            counts[0] += 1
            counts[1] += finished.result in ("failed", "refused")
            counts[2] += finished.input_tokens
            counts[3] += finished.output_tokens

    def batch(self) -> Batch | None:
        """The same batch until it is acknowledged. Its number lets the planner count it once."""
        if self._sealed is None and self._finished:
            self._number += 1
            self._sealed, self._usage = Batch(self._number, self._usage, list(self._finished)), {}
            self._finished.clear()
        return self._sealed

    def acknowledge(self) -> None:
        self._sealed = None
