"""The `args` of `mixfleet:gateway`."""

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
