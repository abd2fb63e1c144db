"""The `args` of `mixfleet:gateway`."""

import os
import socket
from ipaddress import ip_address

from pydantic import Field, field_validator

from mixfleet.config.parsing import Section


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class GatewayArgs(Section):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)

    @field_validator("host")
    @classmethod
    def _private(cls, host: str) -> str:
        if not is_loopback(host):
            raise ValueError(
                f"{host} would open the models to anyone on the network, as the gateway checks no keys. "
                "Use 127.0.0.1, behind a proxy that authenticates."
            )
        return "127.0.0.1" if host == "localhost" else host

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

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
