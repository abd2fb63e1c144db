"""Each placement's speed while it was healthy, kept across restarts, and each replica's against it."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from mixfleet.hardware.pools import Node
from mixfleet.planning.memory import Memory
from mixfleet.planning.roster import KnownReplica
from mixfleet.scheduling.health import NOISE, Estimates, Record, degradation, regression, slowdown
from mixfleet.scheduling.placement import Placement

_SAMPLES_TO_SETTLE = 200
_TWINS_COMPARED = 16


def _key(placement: Placement) -> str:
    location = placement.checkpoint.location
    return f"{location.path}@{location.commit or ''} {placement.gpus:g}x{placement.pool.name} {placement.engine}"


class Records:
    def __init__(self, path: Path) -> None:
        self.memory = Memory(path, "speeds", dict[str, Record])

    def get(self, placement: Placement) -> Record | None:
        return self.memory.value.get(_key(placement))

    def judge(
        self, placement: Placement, version: str, replicas: Sequence[KnownReplica], nodes: Mapping[str, Node]
    ) -> None:
        """`version` is that of the model's present `args`."""
        settings = hashlib.sha256(placement.engine_args.model_dump_json().encode()).hexdigest()[:12]
        twins = []
        for replica in replicas:
            if replica.measured:
                node = nodes.get(replica.report.node)
                setup = {"driver": node.driver if node else None, "engine version": replica.report.engine_version}
                twins.append((replica, Record(replica.measured, setup | {"engine settings": settings})))
        for replica, now in twins:
            record = self.get(placement)
            if record is None:  # If it was deleted, the earlier speeds must not come back.
                replica.estimates = Estimates()
            others = [other.measured for twin, other in twins[:_TWINS_COMPARED] if twin is not replica]
            replica.degraded = degradation(now, others, record) or regression(now, record)
            # While hosts differ, the record stays with the setup that it has.
            waits = record and now.setup != record.setup and any(other.setup == record.setup for _, other in twins)
            if now.measured.telling and not (replica.fault or waits) and replica.report.version == version:
                self._offer(placement, Record(replica.estimates.usual(now.measured), now.setup))

    def _offer(self, placement: Placement, new: Record) -> None:
        """A settled record gives way only to a faster or an equal one, so that it cannot creep."""
        old = self.get(placement)
        if old is not None:
            refines = 2 * old.measured.samples <= min(new.measured.samples, 2 * _SAMPLES_TO_SETTLE)
            no_slower = slowdown(new.measured, old.measured) < NOISE
            settled = new.measured.samples >= _SAMPLES_TO_SETTLE
            faster = slowdown(old.measured, new.measured) > NOISE
            if not ((no_slower and (refines or (settled and old.setup != new.setup))) or (settled and faster)):
                return
        self.memory.value[_key(placement)] = new
