"""The planner's account of finished requests: traces, metrics, usage and energy."""

import logging
import math
import sqlite3
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from mixfleet.errors import ConfigError
from mixfleet.hardware.nvml import CardState
from mixfleet.planning.reports import GatewayReport
from mixfleet.telemetry.energy import Use, share
from mixfleet.telemetry.finished import Finished
from mixfleet.telemetry.metrics import RequestMetrics
from mixfleet.telemetry.outbox import UsageKey
from mixfleet.telemetry.store import Kept, TraceStore
from mixfleet.telemetry.usage import Usage

HISTORY_STEP_S, HISTORY_STEPS = 5, 60
# By now every gateway has said what was running.
_SETTLED_S = 1
_WAIT_FOR_READINGS_S = 6
_DRIFT_S = 0.0005


class Accounts:
    def __init__(self, usage_file: Path) -> None:
        self.traces = TraceStore()
        self.metrics = RequestMetrics()
        self.cards: dict[str, CardState] = {}
        self.history: dict[str, dict[int, list[int]]] = defaultdict(dict)
        """By model and step of time: requests within limits, and others."""
        self.usage: Usage | None = None
        self.problem: str | None = None
        self._open: dict[str, list[tuple[str, Use]]] = {}
        self._closed: list[tuple[Kept, list[tuple[str, Use]]]] = []
        self._joules: dict[Hashable, float] = {}
        self._counters: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
        self._shifts: dict[str, float] = {}
        self._cards_of: dict[str, tuple[str, ...]] = {}
        try:
            self.usage = Usage(usage_file)
        except ConfigError as error:
            self.problem = f"Usage is not being kept: {error}"

    def hear(self, report: GatewayReport, now: float) -> bool:
        """False if the report's batch could not be stored, and must be sent again."""
        shift = self._shift(report.id, report.now, now)

        def use(replica: str, start: float, end: float) -> tuple[str, Use]:
            return replica, Use((report.id, replica, start), start + shift, end + shift)

        if report.batch:
            try:
                fresh = self.usage is None or self.usage.add(report.id, report.batch)
            except sqlite3.Error as error:
                self.problem = f"Usage cannot be written ({error}), so gateways are holding it. Is the disk full?"
                return False
            self.problem = None if self.usage else self.problem
            for finished in map(Finished._make, report.batch.finished if fresh else ()):
                kept = self._count(finished)
                if finished.stints:
                    self._closed.append((kept, [use(*stint) for stint in finished.stints]))
        self._open[report.id] = [use(replica, start, math.inf) for replica, start in report.running]
        return True

    def hear_counters(
        self, node: str, samples: Iterable[tuple[float, Mapping[str, float]]], sent: float, now: float
    ) -> None:
        shift = self._shift(node, sent, now)
        for at, counters in samples:
            for card, joules in counters.items():
                self._counters[card].append((at + shift, joules))

    def _shift(self, sender: str, sent: float, now: float) -> float:
        """From the sender's clock to this one. The report that came quickest says it best."""
        self._shifts[sender] = min(now - sent, self._shifts.get(sender, math.inf) + _DRIFT_S)
        return self._shifts[sender]

    def share_energy(
        self, cards_of: Mapping[str, tuple[str, ...]], pool_of: Mapping[str, str], gateways: set[str], now: float
    ) -> None:
        self._open = {id: uses for id, uses in self._open.items() if id in gateways}
        uses = [use for group in (*self._open.values(), *(group for _, group in self._closed)) for use in group]
        self._cards_of = {replica: self._cards_of.get(replica) or cards_of.get(replica, ()) for replica, _ in uses}
        on_card = defaultdict(list)
        for replica, use in uses:
            for card in self._cards_of[replica]:
                on_card[card].append(use)
        self._joules = {use.request: self._joules[use.request] for _, use in uses if use.request in self._joules}
        idle: dict[tuple[int, str], float] = defaultdict(float)
        for card, samples in self._counters.items():
            while len(samples) > 1 and samples[1][0] < now - _SETTLED_S:
                (start, before), (end, after) = samples.popleft(), samples[0]
                # The counter starts again when the driver is reloaded.
                if after >= before and end > start and card in pool_of:
                    shares, unused = share(after - before, start, end, on_card[card])
                    self._joules |= {request: self._joules.get(request, 0) + part for request, part in shares.items()}
                    idle[int(time.time() // 86_400), pool_of[card]] += unused
                    self.metrics.idle_energy.values[pool_of[card],] += unused
        used = self._settle(now)
        if self.usage and (used or idle):
            try:
                self.usage.add_energy(used, idle)
            except sqlite3.Error as error:
                logging.getLogger("ray.serve").warning("Energy could not be stored: %s", error)

    def _settle(self, now: float) -> dict[UsageKey, float]:
        """Close the account of each request whose cards have been read past its end."""
        used: dict[UsageKey, float] = defaultdict(float)
        waiting = []
        for kept, group in self._closed:
            replica, last = group[-1]
            read = all(self._counters[c] and self._counters[c][0][0] >= last.end for c in self._cards_of[replica])
            if not read and now - last.end < _WAIT_FOR_READINGS_S:
                waiting.append((kept, group))
            elif parts := [self._joules[use.request] for _, use in group if use.request in self._joules]:
                finished, kept.joules = kept.finished, sum(parts)
                used[finished.day, finished.key, finished.model, finished.pool] += sum(parts)
                self.metrics.energy.values[finished.model, finished.format, finished.pool] += sum(parts)
        self._closed = waiting
        return used

    def _count(self, finished: Finished) -> Kept:
        self.metrics.add(finished)
        if finished.result in ("good", "late", "failed"):
            history, step = self.history[finished.model], int((finished.at + finished.seconds) // HISTORY_STEP_S)
            if step not in history:
                for old in [old for old in history if old <= step - HISTORY_STEPS]:
                    del history[old]
            history.setdefault(step, [0, 0])[finished.result != "good"] += 1
        return self.traces.add(finished)
