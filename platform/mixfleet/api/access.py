"""Who may use the gateway."""

import math
import time
from collections.abc import Iterable, Mapping

from mixfleet.config.gateway import is_loopback
from mixfleet.config.keys import Key, digest
from mixfleet.errors import RequestError

Headers = Mapping[bytes, bytes]


class Access:
    def __init__(self, keys: Iterable[Key] | None) -> None:
        """With no keys at all, as opposed to an empty list, it serves programs on this machine."""
        self._keys: dict[str, Key] | None = None
        self._allowance: dict[str, tuple[float, float]] = {}
        if keys is not None:
            self.replace(keys)

    def replace(self, keys: Iterable[Key]) -> None:
        self._keys = {key.sha256: key for key in keys}

    def identify(self, headers: Headers) -> Key | None:
        if self._keys is None:
            _refuse_web_pages(headers)
            return None
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for secret in (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            if key := self._keys.get(digest(secret.strip())):
                return key
        raise RequestError(
            401, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key`.", "invalid_api_key"
        )

    def require_admin(self, headers: Headers) -> None:
        key = self.identify(headers)
        if key and not key.admin:
            raise RequestError(403, "This needs an admin key. Make one with `mixfleet keys add --admin`.", "admin_only")

    def spend(self, key: Key | None) -> None:
        """A key may use a second's worth of its rate at once."""
        if key is None or key.rate is None:
            return
        now, most = time.monotonic(), max(1, key.rate)
        left, then = self._allowance.get(key.sha256, (most, now))
        left = min(most, left + (now - then) * key.rate)
        self._allowance[key.sha256] = left - (left >= 1), now
        if left < 1:
            error = RequestError(429, f"This key is limited to {key.rate:g} requests a second.", "rate_limit_exceeded")
            error.retry_after_s = math.ceil((1 - left) / key.rate)
            raise error


def _refuse_web_pages(headers: Headers) -> None:
    """Any site that the user visits can send to loopback, or point its own name there."""
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    if not is_loopback(name) or (origin and origin.partition("://")[2] != host):
        message = "A gateway with no keys answers only programs on its own machine, at localhost. Give it `keys`."
        raise RequestError(403, message, "forbidden_origin")
