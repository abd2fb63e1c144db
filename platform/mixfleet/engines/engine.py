"""What mixfleet needs to know about a kind of engine."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from mixfleet.engines.choice import Choice, choices
from mixfleet.errors import ConfigError
from mixfleet.scheduling.placement import Placement

Flags = dict[str, Any]
Address = str | tuple[str, int]
"""A unix socket's path, or a host and port."""


@dataclass(frozen=True)
class Build:
    """An installed engine. None stands for what it does not print."""

    command: tuple[str, ...]
    version: str | None = None
    flags: frozenset[str] | None = None

    def has(self, flag: str) -> bool:
        return self.flags is None or flag.partition(".")[0] in self.flags


@dataclass(frozen=True)
class Launch:
    placement: Placement
    build: Build
    weights: Path
    cards: tuple[str, ...]
    folder: Path
    """Private to this replica, and removed with it."""
    port: int
    """Free on loopback, for an engine that cannot listen on a unix socket."""
    adapters: Mapping[str, Path] = field(default_factory=dict)

    @property
    def socket(self) -> str:
        return str(self.folder / "engine.sock")


@dataclass(frozen=True)
class Kernel:
    layer: str
    name: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.layer}: {self.name}" + (f" [{self.detail}]" if self.detail else "")


@dataclass
class StartLog:
    """What an engine said about itself while it started."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    spills: list[str] = field(default_factory=list)
    loaded_bytes: int | None = None
    """On one card."""
    cache_tokens: int | None = None


class Engine:
    program: ClassVar[str]
    install: ClassVar[str]
    """How to get the program."""
    variable: ClassVar[str] = ""
    """The environment variable that names a build to try, in place of this host's."""
    help_args: ClassVar[tuple[str, ...]] = ()
    version_args: ClassVar[tuple[str, ...]] = ("--version",)
    reserved: ClassVar[Mapping[str, str]] = {}
    """Flags that mixfleet must control, and the setting to use in their place."""
    ignores: ClassVar[frozenset[str]] = frozenset()
    """Request fields that it would drop in silence."""
    reports_kernels: ClassVar[bool] = False

    def find(self, given: tuple[str, ...] = ()) -> tuple[str, ...]:
        """The config's command, else this host's build, else the one installed beside mixfleet or on PATH."""
        name, *rest = given or (
            os.environ.get(self.variable) or choices().get(self.program, Choice()).path or self.program,
        )
        search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        path = shutil.which(os.path.expanduser(name), path=search)
        if path is None:
            fix = "Check engine.command" if given else f"{self.install}, or set engine.command"
            raise ConfigError(f"found no executable `{name}`. {fix}")
        return (os.path.abspath(path), *rest)

    def address(self, launch: Launch) -> Address:
        return launch.socket

    def arguments(self, launch: Launch) -> list[str]:
        raise NotImplementedError

    def environment(self, launch: Launch) -> dict[str, str]:
        return {}

    def working_folder(self, launch: Launch) -> Path | None:
        return None

    def most_running(self, placement: Placement) -> int:
        """How many requests it works on at once."""
        return 1

    def read_log(self, lines: Iterable[str]) -> StartLog:
        return StartLog()


def spell(flags: Flags, build: Build) -> list[str]:
    """Flags as command-line words."""
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            verb, _, noun = name.partition("-")
            opposite = {"enable": f"disable-{noun}", "disable": f"enable-{noun}"}.get(verb, "")
            # A switch that has no negative form is off when it is left out.
            words += [f"--{flag}" for flag in (f"no-{name}", opposite) if flag and build.has(flag)][:1]
        else:
            values = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return words
