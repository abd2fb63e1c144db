"""Fleet files: hosts and their cards, written down for planning and rehearsal."""

import re
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mixfleet.config.parsing import Section, load_yaml
from mixfleet.errors import ConfigError, suggest
from mixfleet.hardware.catalog import CARDS, known_card
from mixfleet.hardware.pools import Card, Host, capability, split_mig

MAX_CARDS = 100_000
# Host names and UUIDs travel as Ray node labels, which allow this much.
_LABEL = re.compile(r"[A-Za-z0-9]([\w.-]{0,55}[A-Za-z0-9])?", re.ASCII)


def as_label(text: str) -> str:
    if not _LABEL.fullmatch(text):
        raise ValueError(f"{text!r} should be up to 57 letters, digits and . _ -")
    return text


class _Cards(Section):
    name: str
    count: int = Field(1, ge=0, le=128)
    memory_mib: int | None = Field(None, ge=256)
    compute_capability: float | None = Field(None, ge=1, lt=30)
    uuid: str | None = None

    _check_uuid = field_validator("uuid")(as_label)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        whole, profile = split_mig(self.name)
        if not known_card(whole) and not (self.memory_mib and self.compute_capability):
            hint = suggest(whole.upper().removeprefix("NVIDIA "), (card.names[0] for card in CARDS))
            raise ValueError(
                f"{self.name!r} is not a known card. Give its `memory_mib` and `compute_capability`.{hint}"
            )
        if profile and not self.memory_mib:
            raise ValueError("a MIG slice needs `memory_mib`, as `mixfleet inventory` prints it")
        if self.uuid and self.count > 1:
            raise ValueError("one `uuid` cannot stand for several cards. List them one by one.")
        return self

    def card(self, host: str, index: int) -> Card:
        whole, profile = split_mig(self.name)
        known = known_card(whole)
        made_up = f"{'MIG' if profile else 'GPU'}-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{host}')}"
        sm = round((self.compute_capability or 0) * 10) or (known.sm if known else 0)
        return Card(self.uuid or made_up, self.name, sm, self.memory_mib or (known.memory_mib if known else 0))


class _Hosts(Section):
    name: str
    count: int | None = Field(None, ge=0, le=10_000)
    driver: str | None = Field(None, pattern=r"^[0-9]{1,4}(\.[0-9]{1,4}){0,2}$")
    gpus: tuple[_Cards, ...] = ()

    _check_name = field_validator("name")(as_label)

    @property
    def names(self) -> list[str]:
        return [self.name] if self.count is None else [f"{self.name}-{n + 1}" for n in range(self.count)]


class _Fleet(Section):
    hosts: tuple[_Hosts, ...]


def read_fleet_file(path: Path) -> list[Host]:
    return parse_fleet(load_yaml(path), str(path))


def parse_fleet(document: Any, where: str) -> list[Host]:
    entries = _Fleet.parse(document, where).hosts
    if sum(len(entry.names) * sum(gpus.count for gpus in entry.gpus) for entry in entries) > MAX_CARDS:
        raise ConfigError(f"{where}: a fleet file may describe up to {MAX_CARDS:,} cards.")
    hosts = []
    for entry in entries:
        slots = [gpus for gpus in entry.gpus for _ in range(gpus.count)]
        for name in entry.names:
            hosts.append(Host(name, entry.driver, tuple(gpus.card(name, i) for i, gpus in enumerate(slots))))
    if not hosts:
        raise ConfigError(f"{where}: `hosts` is empty. List at least one.")
    names = Counter([f"host {h.name}" for h in hosts] + [f"card {c.uuid}" for h in hosts for c in h.cards])
    name, times = names.most_common(1)[0]
    if times > 1:
        raise ConfigError(f"{where}: {name} appears {times} times. Give each its own name.")
    return hosts


def describe_host(host: Host) -> dict[str, Any]:
    """The host as an entry of a fleet file."""
    gpus = [
        {"name": c.name, "memory_mib": c.memory_mib, "compute_capability": capability(c.sm), "uuid": c.uuid}
        for c in host.cards
    ]
    return {"name": host.name, **({"driver": host.driver} if host.driver else {}), "gpus": gpus}
