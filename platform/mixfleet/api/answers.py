"""Read what a trace needs from an engine's answer, and take out what the client did not ask for."""

import re
import time
from typing import Any

import orjson

from mixfleet.errors import RequestError

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d{1,12})')
_MOST_EVENT_BYTES = 64 << 20


class Answer:
    """One engine's answer to one request."""

    def __init__(self, wants_usage: bool = False) -> None:
        self.first_token: float | None = None
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.timings: Json = {}
        self.error: str | None = None
        self._wants_usage = wants_usage
        self._partial = b""
        self._done = False

    def whole(self, body: bytes, generated: bool) -> bytes:
        if not generated:
            # Vectors can run to megabytes, and only the count at their end is needed.
            if found := _PROMPT_TOKENS.search(body[-512:]) or _PROMPT_TOKENS.search(body[:512]):
                self.prompt_tokens = int(found[1])
            return body
        document = _parse(body)
        if document is None:
            raise RequestError(502, "The engine's answer is not JSON.", "bad_engine_answer")
        return orjson.dumps(document) if self._take_notes(document) else body

    def events(self, data: bytes) -> bytes:
        """Pass on the whole events of a stream. Almost all of them go by unparsed."""
        if self._partial or not data.endswith(b"\n\n"):
            data, end, self._partial = (self._partial + data).replace(b"\r\n", b"\n").rpartition(b"\n\n")
            data += end
            if len(self._partial) > _MOST_EVENT_BYTES:
                raise RequestError(502, "The engine sent an event with no end.", "bad_engine_answer")
        if self.first_token and b'"usage"' not in data and b'"error"' not in data and b"[DONE]" not in data:
            return data
        return b"".join(map(self._event, data.split(b"\n\n")[:-1]))

    def last_events(self) -> bytes:
        rest = self.events(b"\n\n") if self._partial.strip() else b""
        return rest if self._done else rest + _DONE

    def _event(self, event: bytes) -> bytes:
        payload = event.partition(b"data:")[2].strip()
        self._done |= payload == b"[DONE]"
        if (document := _parse(payload)) is None:
            return event + b"\n\n"
        if document.get("error"):
            self.error = error_message(document)
            return event + b"\n\n"
        choices = document.get("choices")
        if self.first_token is None and isinstance(choices, list) and any(map(_says_something, choices)):
            self.first_token = time.monotonic()
        changed = self._take_notes(document)
        if "usage" in document and not self._wants_usage:
            if not choices:
                return b""
            del document["usage"]
            changed = True
        return b"data: " + orjson.dumps(document) + b"\n\n" if changed else event + b"\n\n"

    def _take_notes(self, document: Json) -> bool:
        """Says whether it removed anything."""
        if isinstance(usage := document.get("usage"), dict):
            details = usage.get("prompt_tokens_details")
            self.prompt_tokens = _count(usage.get("prompt_tokens"))
            self.output_tokens = _count(usage.get("completion_tokens"))
            self.cached_tokens = _count(details.get("cached_tokens")) if isinstance(details, dict) else None
        size = len(document)
        if isinstance(timings := document.pop("metrics", None), dict):
            self.timings = timings
        elif isinstance(timings := document.pop("timings", None), dict):  # llama.cpp
            self.timings = {
                "time_to_first_token_ms": timings.get("prompt_ms"),
                "generation_time_ms": timings.get("predicted_ms"),
            }
        return len(document) != size


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _parse(data: bytes) -> Json | None:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        return None
    return document if isinstance(document, dict) else None


def _says_something(choice: Any) -> bool:
    """Some engines send the role at once, before they have read the prompt."""
    if not isinstance(choice, dict):
        return False
    delta = choice.get("delta")
    said = isinstance(delta, dict) and any(value for key, value in delta.items() if key != "role")
    return bool(said or choice.get("text") or choice.get("finish_reason"))


def error_message(document: Json) -> str:
    error = document.get("error") or document.get("detail") or document.get("message") or document
    return str(error.get("message", error) if isinstance(error, dict) else error)


def engine_error(status: int, body: bytes) -> RequestError:
    document = _parse(body)
    if document is None:
        return RequestError(status, body[:1000].decode(errors="replace") or f"The engine answered {status}.")
    return RequestError(status, error_message(document), body=body if isinstance(document.get("error"), dict) else None)


def error_document(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": error.message, "type": kind, "param": None, "code": error.code}
    return error.body or orjson.dumps({"error": fields})
