"""LoRA adapters."""

from dataclasses import dataclass

from mixfleet.checkpoints.files import Location, explained, locate
from mixfleet.errors import ConfigError


@dataclass(frozen=True)
class Adapter:
    name: str
    source: str
    location: Location
    rank: int


def read_adapter(name: str, source: str, revision: str | None = None) -> Adapter:
    with explained(source):
        files, _ = locate(source, revision)
        rank = (files.read_json("adapter_config.json") or {}).get("r")
        if not isinstance(rank, int):
            raise ConfigError("it has no adapter_config.json with a rank `r`. Name a LoRA adapter's folder or Hub id.")
    return Adapter(name, source, files.location, rank)
