"""The errors that people read. Each message says what was found and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal

Lasting = Literal["on this host", "anywhere"] | None


class MixfleetError(Exception):
    """A failure whose message is complete without a traceback."""


class ConfigError(MixfleetError):
    """A config, fleet file, checkpoint or argument cannot be used as given."""


class StartError(MixfleetError):
    """A replica did not start. `lasting` says where a second try would fail in the same way."""

    def __init__(self, message: str, lasting: Lasting = None) -> None:
        super().__init__(message)
        self.lasting = lasting


class RequestError(MixfleetError):
    """A request was refused or failed. `status` is what the HTTP gateway would answer."""

    def __init__(
        self, status: int, message: str, code: str | None = None, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(status, message, code, details)
        self.status = status
        self.message = message
        self.code = code
        self.details = details or {}
        """The other fields of the engine's own error."""
        self.retry_after_s = 5 if status in (429, 503) else None

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> RequestError:
    return RequestError(400, message, "invalid_request")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    closest = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean `{closest[0]}`?" if closest else ""
