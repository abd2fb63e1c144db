"""Where mixfleet keeps this host's files, and how it writes them."""

import hashlib
import json
import os
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from mixfleet.errors import ConfigError

T = TypeVar("T")


def state_dir() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    path = Path(os.environ.get("MIXFLEET_HOME") or Path(base, "mixfleet")).absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def fleet_dir() -> Path:
    """For what holds of one cluster alone. That of `up` lasts no longer than its cluster."""
    return Path(os.environ.get("MIXFLEET_FLEET_DIR") or state_dir())


def cache_dir() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixfleet")


@cache
def release() -> str:
    """Names this mixfleet and its Ray. Their processes exchange pickles, which hold for no other."""
    digest = hashlib.sha256(version("ray").encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def write_whole(path: Path, data: bytes) -> None:
    """Only the owner can read the file, and a reader or a power cut finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


class Stored(Generic[T]):
    """A JSON file that holds its format's version, and one value under `key`."""

    VERSION = 1

    def __init__(self, path: Path, key: str, kind: type[T]) -> None:
        self.path, self._key, self._adapter = path, key, TypeAdapter(kind)

    def read(self) -> T | None:
        try:
            document = json.loads(self.path.read_bytes())
            if document["version"] != self.VERSION:
                raise ValueError(f"it has format version {document['version']}")
            return self._adapter.validate_python(document[self._key])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"{self.path} cannot be read ({str(error).splitlines()[0]}). Move it away.") from None

    def write(self, value: T) -> None:
        document = {"version": self.VERSION, self._key: self._adapter.dump_python(value, mode="json")}
        try:
            write_whole(self.path, json.dumps(document, indent=1).encode())
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be written: {error.strerror}.") from None
