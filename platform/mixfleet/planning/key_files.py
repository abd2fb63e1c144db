"""The keys file is on the head alone. The planner follows it for the gateways, so that a revoked key ends on all."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

from mixfleet.config.keys import Key, digest, operator_secret, read_keys
from mixfleet.errors import ConfigError

HOLD_S = 5
_LOOK_S = 0.25

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class KeyNews:
    stamp: Stamp
    keys: list[Key] | None = None
    """None if the file is as it was, or is damaged."""
    problem: str | None = None


async def next_keys(path: Path, seen: Stamp | None) -> KeyNews:
    """Waits a while for the file to change. One that has been removed holds no keys."""
    deadline = time.monotonic() + HOLD_S
    while (stamp := _stamp(path)) == seen:
        if time.monotonic() > deadline:
            return KeyNews(stamp)
        await asyncio.sleep(_LOOK_S)
    try:
        keys = list(await asyncio.to_thread(read_keys, path)) if path.exists() else []
        if token := os.environ.get("RAY_AUTH_TOKEN_PATH"):
            keys.append(Key(name="operator", sha256=digest(operator_secret(Path(token)).encode()), admin=True))
    except (ConfigError, OSError) as error:
        return KeyNews(stamp, problem=str(error))
    return KeyNews(stamp, keys)


def _stamp(path: Path) -> Stamp:
    try:
        return (status := path.stat()).st_ino, status.st_mtime_ns, status.st_size
    except OSError:
        return 0, 0, 0
