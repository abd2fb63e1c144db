"""The `args` of `mixfleet:gateway`."""

import os
import socket
import ssl
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mixfleet.config.keys import read_keys
from mixfleet.config.parsing import Section
from mixfleet.errors import ConfigError


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Tls(Section):
    cert: Path
    key: Path


class GatewayArgs(Section):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    keys: Path | None = None
    tls: Tls | None = None
    hosts: tuple[str, ...] = ()

    @field_validator("hosts", mode="before")
    @classmethod
    def _each_once(cls, hosts: Any) -> Any:
        return list(dict.fromkeys(map(str, hosts))) if isinstance(hosts, list | tuple) else [hosts]

    @model_validator(mode="after")
    def _private_or_keyed(self) -> Self:
        if not is_loopback(self.host) and self.keys is None:
            raise ValueError(
                f"host {self.host} would open the models to anyone on the network. "
                "Set `keys` to a file made by `mixfleet keys add`, or use 127.0.0.1."
            )
        return self

    @property
    def url(self) -> str:
        """As reached from its own host."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def with_full_paths(self) -> Self:
        def full(path: Path) -> Path:
            return path.expanduser().absolute()

        tls = self.tls and Tls(cert=full(self.tls.cert), key=full(self.tls.key))
        return self.model_copy(update={"keys": self.keys and full(self.keys), "tls": tls})

    def check_keys(self) -> None:
        if self.keys:
            read_keys(self.keys)

    def check_tls(self) -> None:
        if self.tls:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls.cert, self.tls.key, password="")
            except OSError as error:
                raise ConfigError(
                    f"cannot use {self.tls.cert} with {self.tls.key} ({error.strerror}). "
                    "Name a PEM certificate and its key, with no passphrase."
                ) from None

    def listen(self, shared: bool) -> socket.socket:
        """A `shared` port lets the next gateway listen before this one stops."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, self.port), family=family, reuse_port=shared)

    def port_fault(self) -> str | None:
        """Why this host could not listen now."""
        try:
            self.listen(shared=False).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            return f"cannot listen on {self.host} port {self.port}: {reason}. Free it, or choose another port."
        return None
