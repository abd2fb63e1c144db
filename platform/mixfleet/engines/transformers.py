"""`transformers serve`, the default on the CPU."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from mixfleet.engines.engine import Address, Engine, Flags, Launch, spell
from mixfleet.errors import ConfigError


class Transformers(Engine):
    program = "transformers"
    install = "Install mixfleet's `cpu` extra"
    help_args = ("serve", "--help")
    version_args = ()
    reserved: ClassVar[Mapping[str, str]] = dict.fromkeys(("host", "port"), "the gateway's args")
    ignores = frozenset({"n", "logprobs", "top_logprobs", "presence_penalty", "response_format", "echo"})

    def find(self, given: tuple[str, ...] = ()) -> tuple[str, ...]:
        if not given and not find_spec("torch"):
            raise ConfigError(f"the transformers engine is not installed. {self.install}")
        return super().find(given)

    def address(self, launch: Launch) -> Address:
        return "127.0.0.1", launch.port

    def arguments(self, launch: Launch) -> list[str]:
        # Continuous batching stays off: it drops `stop`, penalties and `logit_bias` in silence.
        flags: Flags = {"host": "127.0.0.1", "port": launch.port, "device": "cpu", "dtype": "float32"}
        if launch.placement.limits_context:
            flags["max-model-len"] = launch.placement.context
        return [
            "serve",
            launch.placement.model,
            *spell(flags | launch.placement.engine_args.args, launch.build),
        ]

    def working_folder(self, launch: Launch) -> Path:
        """It names a model by its path, so the path is made to be the model's name."""
        link = launch.folder / launch.placement.model
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(launch.weights)
        return launch.folder

    def environment(self, launch: Launch) -> dict[str, str]:
        return {"HF_HUB_OFFLINE": "1", **launch.placement.engine_args.env}
