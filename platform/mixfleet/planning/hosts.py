"""The fleet's hosts: those that are up, those that are away, and those that the operator has drained."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mixfleet.errors import ConfigError, suggest
from mixfleet.hardware.pools import Node
from mixfleet.planning.memory import Memory
from mixfleet.scheduling.fleet import Fleet, fleet_of

_DAY_S = 86_400
_DAYS_REMEMBERED = 7
# A command that stops a host asks again every second, unless it has been interrupted.
_STOPPING_S = 20


@dataclass(frozen=True)
class _Seen:
    node: Node
    day: int


@dataclass
class _Book:
    seen: list[_Seen] = field(default_factory=list)
    drained: list[str] = field(default_factory=list)


class Hosts:
    def __init__(self, path: Path) -> None:
        self.nodes: dict[str, Node] = {}
        self.fleet: Fleet = {}
        """Of the nodes that are up."""
        self.open: Fleet = {}
        """Of those that take replicas."""
        self.shut: dict[str, Node] = {}
        """The others."""
        self.memory = Memory(path, "hosts", _Book)
        self.head: tuple[str | None, str] = (None, "")
        """Its host, and its node, which has no pool."""
        self._stopping: dict[str, float] = {}
        self._closing: set[str] = set()

    @property
    def known(self) -> list[Node]:
        """With those that are away, so that a deploy during a reboot keeps their pools."""
        up = {(node.host, node.pool.name) for node in self.nodes.values()}
        away = [s.node for s in self.memory.value.seen if (s.node.host, s.node.pool.name) not in up]
        return [*self.nodes.values(), *away]

    def see(self, nodes: Sequence[Node], now: float) -> None:
        self.nodes, self.fleet = {node.key: node for node in nodes}, fleet_of(nodes)
        book, today = self.memory.value, int(time.time() // _DAY_S)
        seen = {(s.node.host, s.node.pool.name): s for s in book.seen if today - s.day <= _DAYS_REMEMBERED}
        seen |= {(node.host, node.pool.name): _Seen(replace(node, ray_id=""), today) for node in nodes}
        book.seen = list(seen.values())
        self._stopping = {key: at for key, at in self._stopping.items() if now - at < _STOPPING_S}
        self._closing &= self._stopping.keys()
        self._divide()

    def name_of(self, node: str) -> str:
        if node == self.head[1]:
            return self.head[0] or "the head"
        return self.nodes[node].host if node in self.nodes else "a lost host"

    def nodes_of(self, host: str) -> list[Node]:
        names = sorted({*(node.host for node in self.known), *self.memory.value.drained})
        if host not in names:
            raise ConfigError(f"No host is called `{host[:64]}`.{suggest(host, names)} `mixfleet status` lists them.")
        return [node for node in self.nodes.values() if node.host == host]

    def is_drained(self, host: str) -> bool:
        return host in self.memory.value.drained

    def is_closing(self, node: str) -> bool:
        """Its host is empty and about to stop, so its gateway should close."""
        return node in self._closing

    def set_drained(self, host: str, drained: bool) -> None:
        """It holds through the host's reboots, and the head's."""
        self.nodes_of(host)
        book = self.memory.value
        book.drained = sorted({*book.drained} - {host} | ({host} if drained else set()))
        self._divide()

    def stop(self, host: str, now: float) -> None:
        """It holds for the host's present nodes, so that the next ones take replicas again."""
        self._stopping |= dict.fromkeys(self._keys_of(host), now)
        self._divide()

    def close_gateways(self, host: str) -> set[str]:
        """Returns the nodes that they may be on."""
        self._closing |= (keys := self._keys_of(host))
        return keys

    def _keys_of(self, host: str) -> set[str]:
        return {node.key for node in self.nodes_of(host)} | ({self.head[1]} if host == self.head[0] else set())

    def _divide(self) -> None:
        self.shut = {key: n for key, n in self.nodes.items() if self.is_drained(n.host) or key in self._stopping}
        self.open = fleet_of(node for key, node in self.nodes.items() if key not in self.shut)
