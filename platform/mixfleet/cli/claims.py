"""From a config and a fleet to what each model claims, for the commands that plan."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mixfleet.checkpoints.adapter import Adapter, read_adapter
from mixfleet.checkpoints.checkpoint import Checkpoint, read_checkpoint
from mixfleet.cli.live import fleet_status, operate
from mixfleet.config.serve_file import ModelEntry
from mixfleet.errors import ConfigError
from mixfleet.hardware.fleet_file import read_fleet_file
from mixfleet.hardware.pools import nodes_of
from mixfleet.scheduling.fit import check_pool_name, fit_model
from mixfleet.scheduling.fleet import Fleet, fleet_of
from mixfleet.scheduling.minimums import Claim

T = TypeVar("T")
Config = Annotated[Path, typer.Argument(help="A Serve config.")]


@dataclass(frozen=True)
class Sources:
    """What cannot be read here is read by the fleet at `url`, whose hosts may have the folder or the token."""

    url: str | None = None

    def checkpoint(self, source: str, revision: str | None) -> Checkpoint:
        return self._read(read_checkpoint, Checkpoint, source=source, revision=revision)

    def adapter(self, name: str, source: str) -> Adapter:
        return self._read(read_adapter, Adapter, name=name, source=source)

    def _read(self, read: Callable[..., T], kind: type[T], **names: str | None) -> T:
        try:
            return read(**names)
        except ConfigError:
            if self.url is None:
                raise
            return operate(self.url, "POST", kind.__name__.lower(), kind, **names)


def described_fleet(path: Path, rehearsed: bool) -> Fleet:
    return fleet_of(node for host in read_fleet_file(path) for node in nodes_of(host, rehearsed))


def live_fleet(url: str) -> Fleet:
    status = fleet_status(url)
    open = {host.name for host in status.hosts if host.state == "up"}
    return fleet_of(node for node in status.nodes if node.host in open)


def claims_of(models: Sequence[ModelEntry], fleet: Fleet, sources: Sources | None = None) -> list[Claim]:
    reader = sources or Sources()
    owners = {(entry.source, entry.revision): model.args.name for model in models for entry in model.args.checkpoints}

    def read(key: tuple[str, str | None]) -> Checkpoint:
        try:
            return reader.checkpoint(*key)
        except ConfigError as error:
            raise ConfigError(f"{owners[key]}: {error}") from None

    with ThreadPoolExecutor(8) as threads:
        checkpoints = dict(zip(owners, threads.map(read, owners), strict=True))
    claims = []
    for model in models:
        for name in model.settings.replicas.pools:
            check_pool_name(model.args.name, name, fleet)
        own = [checkpoints[entry.source, entry.revision] for entry in model.args.checkpoints]
        adapters = [reader.adapter(name, source) for name, source in model.args.adapters.items()]
        claims.append(Claim(fit_model(model.args, own, fleet, adapters), model.settings.replicas))
    return claims
