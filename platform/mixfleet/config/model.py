"""The `args` of `mixfleet:model`. A change here replaces the model's engines."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mixfleet.config.parsing import Section

Task = Literal["generate", "embed", "rerank", "transcribe"]
EngineKind = Literal["vllm", "transformers", "llama.cpp", "simulated"]
PoolName = Annotated[str, BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)]

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)*", re.ASCII)


class EngineArgs(Section):
    kind: EngineKind | None = None
    command: tuple[str, ...] = ()
    args: dict[str, Any] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    start_timeout_s: float | None = Field(None, gt=0, allow_inf_nan=False)
    stall_timeout_s: float | None = Field(None, gt=0, allow_inf_nan=False)

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, command: Any) -> Any:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("args")
    @classmethod
    def _one_spelling(cls, args: dict[str, Any]) -> dict[str, Any]:
        spelled = {}
        for key, value in args.items():
            flag, dot, inner = key.lstrip("-").partition(".")
            spelled[flag.replace("_", "-") + dot + inner] = True if value is None else value
        return spelled

    @field_validator("env", mode="before")
    @classmethod
    def _switches(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        return {key: int(value) if isinstance(value, bool) else value for key, value in env.items()}

    @field_validator("env")
    @classmethod
    def _cards_are_assigned(cls, env: dict[str, str]) -> dict[str, str]:
        for key in env.keys() & {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}:
            raise ValueError(f"{key} is set for each replica from its cards. Remove it, and set `pool`.")
        return env

    @model_validator(mode="after")
    def _no_tokens(self) -> Self:
        if {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"} & self.env.keys() or "hf-token" in self.args:
            raise ValueError(
                "Serve logs and shows a config, so a Hub token cannot be in one. Set HF_TOKEN on each host."
            )
        return self

    def over(self, shared: "EngineArgs") -> "EngineArgs":
        """A checkpoint's engine settings, laid over the model's. Another kind inherits nothing."""
        if self.kind and self.kind != (shared.kind or self.kind):
            return self
        return EngineArgs(
            kind=self.kind or shared.kind,
            command=self.command or shared.command,
            args=shared.args | self.args,
            env=shared.env | self.env,
            start_timeout_s=self.start_timeout_s or shared.start_timeout_s,
            stall_timeout_s=self.stall_timeout_s or shared.stall_timeout_s,
        )


class CheckpointArgs(Section):
    source: str = Field(min_length=1)
    revision: str | None = None
    pool: PoolName | None = None
    gpus: float | None = Field(None, ge=0.01, le=64)
    parallel: Literal["tensor", "pipeline"] = "tensor"
    weights_gib: float | None = Field(None, gt=0, allow_inf_nan=False)
    engine: EngineArgs = EngineArgs()

    @field_validator("gpus")
    @classmethod
    def _whole_or_share(cls, gpus: float) -> float:
        if gpus > 1 and not gpus.is_integer():
            raise ValueError(f"{gpus} is neither a share of one card nor a whole number of cards")
        return gpus


class ModelArgs(Section):
    name: str = Field(max_length=128)
    checkpoints: tuple[CheckpointArgs, ...]
    task: Task | None = None
    context: int | None = Field(None, gt=0)
    allow_fallback: bool = False
    adapters: dict[str, str] = Field(default_factory=dict)
    engine: EngineArgs = EngineArgs()

    @model_validator(mode="after")
    def _addressable(self) -> Self:
        for name in (self.name, *self.adapters):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot be asked for. Use letters, digits and . _ - /; `:` selects a format")
        if self.name in self.adapters:
            raise ValueError("an adapter has the model's own name. Rename it.")
        return self

    @field_validator("checkpoints", mode="before")
    @classmethod
    def _short_forms(cls, entries: Any) -> Any:
        entries = entries if isinstance(entries, list | tuple) else [entries]
        if not 1 <= len(entries) <= 8:
            raise ValueError(f"list 1 to 8 Hub ids or folders, not {len(entries)}")
        return [{"source": entry} if isinstance(entry, str) else entry for entry in entries]

    @model_validator(mode="before")
    @classmethod
    def _live_settings_go_elsewhere(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data.keys() & {"replicas", "slo"}:
                raise ValueError(
                    f"`{key}` does not go in `args`. "
                    f"Move it to `deployments: [{{name: model, user_config: {{{key}: ...}}}}]`."
                )
        return data


def parse_model_args(data: Any) -> ModelArgs:
    name = data.get("name") if isinstance(data, dict) else None
    return ModelArgs.parse(data, name if isinstance(name, str) and name else "model")
