"""The keys file. It holds each key's hash and limits, and never the key."""

import fcntl
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import yaml
from pydantic import Field

from mixfleet.config.parsing import Section, load_yaml
from mixfleet.errors import ConfigError
from mixfleet.state import write_whole


class Key(Section):
    name: str = Field(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f]+$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$", repr=False)
    admin: bool = False
    models: tuple[str, ...] = ()
    """Empty for all."""
    rate: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Requests a second, at each gateway."""
    flex: bool = False

    def may_use(self, model: str) -> bool:
        return not self.models or model in self.models


class _KeysFile(Section):
    version: Literal[1]
    keys: tuple[Key, ...] = ()


def new_secret() -> str:
    return f"mf-{secrets.token_urlsafe(32)}"


def digest(secret: bytes) -> str:
    """A secret is 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(secret).hexdigest()


def operator_secret(cluster_token: Path) -> str:
    """An admin key for whoever can read the cluster's token, and so could do anything already."""
    return digest(b"mixfleet operator " + cluster_token.read_bytes().strip())


def read_keys(path: Path) -> tuple[Key, ...]:
    if not path.exists():
        raise ConfigError(f"there is no keys file at {path}. Make one with `mixfleet keys add NAME --file {path}`.")
    return _KeysFile.parse(load_yaml(path), str(path)).keys


@contextmanager
def editing(path: Path) -> Iterator[list[Key]]:
    """Two commands at once cannot lose each other's change."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            keys = list(read_keys(path)) if path.exists() and path.stat().st_size else []
            yield keys
            document = {"version": 1, "keys": [key.model_dump(mode="json", exclude_defaults=True) for key in keys]}
            write_whole(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place with --file.") from None
