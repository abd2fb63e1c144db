"""The `user_config` of a model. A change here restarts nothing."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mixfleet.config.model import PoolName
from mixfleet.config.parsing import Section

MAX_REPLICAS = 1000


class Bounds(Section):
    min: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    max: int | None = Field(None, ge=0, le=MAX_REPLICAS)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}. Lower one or raise the other.")
        return self

    @property
    def most(self) -> int:
        return MAX_REPLICAS if self.max is None else self.max


class Replicas(Bounds):
    pools: dict[PoolName, Bounds] = Field(default_factory=dict)
    idle_s: float | None = Field(None, ge=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _pools_within_max(self) -> Self:
        for name, bounds in self.pools.items():
            if (bounds.min or 0) > self.most:
                raise ValueError(f"pools.{name}.min is above the model's max of {self.max}. Raise max.")
        return self

    def least(self, checkpoints: int) -> int:
        return min(checkpoints, self.most) if self.min is None else self.min


class Slo(Section):
    ttft_ms: float | None = Field(None, gt=0, allow_inf_nan=False)
    tpot_ms: float | None = Field(None, gt=0, allow_inf_nan=False)


class Queue(Section):
    max_requests: int = Field(16_384, ge=1)
    max_wait_s: float = Field(120, gt=0, allow_inf_nan=False)
    max_load_wait_s: float = Field(900, gt=0, allow_inf_nan=False)
    max_flex_wait_s: float = Field(3600, gt=0, allow_inf_nan=False)

    def longest_wait_s(self, flex: bool, loading: bool) -> float:
        return max(self.max_flex_wait_s if flex else self.max_wait_s, self.max_load_wait_s if loading else 0)


class Settings(Section):
    replicas: Replicas = Replicas()
    slo: Slo = Slo()
    queue: Queue = Queue()

    @field_validator("replicas", mode="before")
    @classmethod
    def _fixed_count(cls, replicas: Any) -> Any:
        return {"min": replicas, "max": replicas} if isinstance(replicas, int) else replicas
