"""The values that fit produces, and that everything after it works from."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mixfleet.checkpoints.adapter import Adapter
from mixfleet.checkpoints.checkpoint import Checkpoint
from mixfleet.config.model import EngineArgs, EngineKind, Task
from mixfleet.hardware.pools import Pool
from mixfleet.scheduling.memory import Layout
from mixfleet.scheduling.support import Support


@dataclass(frozen=True, eq=False)
class Placement:
    """A checkpoint on a pool. It becomes one Serve deployment, called `name`."""

    model: str
    name: str
    entry: int
    """The checkpoint's position in the config."""
    layout: Layout
    support: Support
    task: Task
    context: int
    limits_context: bool
    """False where the engine is left to find the checkpoint's own limit."""
    engine: EngineKind
    engine_args: EngineArgs
    allow_fallback: bool
    adapters: tuple[Adapter, ...] = ()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.layout.checkpoint

    @property
    def files(self) -> tuple[Checkpoint | Adapter, ...]:
        """What its host must have."""
        return () if self.engine == "simulated" else (self.checkpoint, *self.adapters)

    @property
    def pool(self) -> Pool:
        return self.layout.pool

    @property
    def gpus(self) -> float:
        return self.layout.gpus

    @property
    def format(self) -> str:
        return self.checkpoint.format.name

    @property
    def peak_bandwidth(self) -> float:
        """Bytes a second, by the data sheet. Pipeline stages take turns, so they add none."""
        return self.pool.bandwidth_gbs * 1e9 * (self.layout.cards if self.layout.parallel == "tensor" else 1)

    @property
    def peak_flops(self) -> float:
        """By the data sheet, where each halving of the number format doubles the rate."""
        narrow = {"fp8": 2, "int8": 2, "nvfp4": 4, "mxfp4": 4}.get(self.checkpoint.format.activations, 1)
        return self.pool.tflops * 1e12 * self.layout.cards * (narrow if self.support.level == "native" else 1)

    @property
    def reluctance(self) -> int:
        """0 for a pool that runs the format as it was meant to run."""
        return 2 if self.support.level == "fallback" else int(self.support.needs_strict)

    @property
    def caveat(self) -> str | None:
        """What the operator should know about a pool that is not a first choice."""
        if self.support.level == "fallback":
            return f"it runs as a fallback, as {self.support.reason}"
        return self.support.reason if self.support.needs_strict else None

    @property
    def preference(self) -> tuple[int, int, float, int]:
        """Lower is better. Preferring the oldest generation keeps newer cards for what needs them."""
        return self.reluctance, self.pool.age, self.gpus, self.pool.memory_mib


@dataclass(frozen=True)
class Rejection:
    model: str
    checkpoint: str
    pool: str
    reason: str


@dataclass(frozen=True, eq=False)
class Model:
    """Every placement that could serve a model, best first, and why the other pools cannot."""

    name: str
    placements: tuple[Placement, ...]
    rejected: tuple[Rejection, ...]
    warnings: tuple[str, ...]
    engine_faults: tuple[Rejection, ...] = ()
    """Those of `rejected` that would fit, but for the engine on the pool's hosts."""

    @cached_property
    def entries(self) -> list[list[Placement]]:
        indices = sorted({placement.entry for placement in self.placements})
        return [[p for p in self.placements if p.entry == index] for index in indices]

    def on(self, pools: Container[str]) -> "Model":
        """Without the placements whose pools are away, unless all are."""
        return replace(self, placements=tuple(p for p in self.placements if p.pool.name in pools) or self.placements)

    def absences(self, pools: Container[str]) -> Iterator[str]:
        away = [entry[0] for entry in self.entries if all(p.pool.name not in pools for p in entry)]
        for placement in away if len(away) < len(self.entries) else ():
            yield f"{self.name}: {placement.checkpoint.source} is not served: {placement.pool.name} has no host."

    def explain(self) -> str:
        """Why nothing fits, in a few lines."""
        pools: dict[tuple[str, str], list[str]] = {}
        for rejection in self.rejected:
            pools.setdefault((rejection.checkpoint, rejection.reason), []).append(rejection.pool)
        lines = [f"{source} on {', '.join(names)}: {reason}." for (source, reason), names in pools.items()]
        lines = lines[:6] or ["The cluster has no pool. Start its hosts with `mixfleet node`."]
        return f"{self.name}: no pool fits. " + "\n".join([*lines, *self.warnings])
