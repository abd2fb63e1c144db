"""Read what a trace needs from an engine's answer, and take out what the client did not ask for."""

import re
import time
from typing import Any

import orjson

from mixfleet.api.dialects import DONE, OPENAI, Dialect, Json, parse
from mixfleet.api.upstream import ConnectionLost
from mixfleet.errors import RequestError
from mixfleet.telemetry.trace import Attributes

_PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d{1,12})')
# vLLM's API process outlives its core for a moment, and answers for it.
_ENGINE_DIED = re.compile(r"EngineDead|EngineCore encountered|[Ee]ngine.{0,20} (died|dead|shut(ting)? down)")
_MOST_EVENT_BYTES = 64 << 20


class Answer:
    """One engine's answer to one request."""

    def __init__(self, dialect: Dialect, hides_usage: bool = False) -> None:
        self.first_token: float | None = None
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.chunks = 0
        self.facts: Attributes = {}
        self.timings: Json = {}
        self.error: str | None = None
        self.complete = False
        self._dialect = dialect
        self._end = dialect.end
        self._hides_usage = hides_usage
        self._partial = b""
        self._done = False
        self._died = False

    def whole(self, body: bytes, generated: bool) -> bytes:
        if not generated:
            # Vectors can run to megabytes, and only the count at their end is needed.
            if found := _PROMPT_TOKENS.search(body[-512:]) or _PROMPT_TOKENS.search(body[:512]):
                self.prompt_tokens = int(found[1])
        elif (document := parse(body)) is None:
            raise RequestError(502, "The engine's answer is not JSON.", "bad_engine_answer")
        elif _aborted(document):
            raise ConnectionLost("its engine aborted the request")
        elif self._take_notes(document):
            body = orjson.dumps(document)
        self.complete = True
        return body

    def is_ordinary(self, data: bytes) -> bool:
        """Whole events in the middle of a stream, which can be passed on unparsed."""
        return (
            bool(self.first_token)
            and data.endswith(b"\n\n")
            and not (
                self._partial
                or self._died
                or b'"usage"' in data
                or b'"error"' in data
                or b'"abort"' in data
                or self._end in data
                or b"\r" in data
            )
        )

    def events(self, data: bytes) -> bytes:
        """The whole events that have come, as the client should get them."""
        if self.is_ordinary(data):
            self.chunks += 1
            return data
        *events, self._partial = (self._partial + data).replace(b"\r\n", b"\n").split(b"\n\n")
        if len(self._partial) > _MOST_EVENT_BYTES:
            raise RequestError(502, "The engine sent an event with no end.", "bad_engine_answer")
        return b"".join(map(self._event, events))

    def last_events(self) -> bytes:
        rest = self.events(b"\n\n") if self._partial.strip() else b""
        if self._died or not (self.complete or self.error):
            raise ConnectionLost("its engine ended the stream early")
        return rest + DONE if self._dialect is OPENAI and not self._done and not self.error else rest

    def _event(self, event: bytes) -> bytes:
        name, _, payload = event.partition(b"data:")
        document = parse(payload)
        if self._died or (self.error and document is None):
            return b""
        if document is None:
            self._done |= payload.strip() == b"[DONE]"
            self.complete |= self._done
            return event + b"\n\n"
        if document.get("error"):
            self.error = error_message(document)
        if _aborted(document) or (self.error and _ENGINE_DIED.search(self.error)):
            self._died, self.error = True, None
            return b""
        if self.first_token is None and self._dialect.has_token(document):
            self.first_token = time.monotonic()
        self.chunks += bool(self.first_token)
        self.complete |= self._dialect.is_last(document)
        changed = self._take_notes(document)
        if self._hides_usage and "usage" in document:
            if not document.get("choices"):
                return b""
            del document["usage"]
            changed = True
        return name + b"data: " + orjson.dumps(document) + b"\n\n" if changed else event + b"\n\n"

    def _take_notes(self, document: Json) -> bool:
        """Says whether it removed anything."""
        inner = document.get("response") or document.get("message")
        document = inner if isinstance(inner, dict) else document
        if isinstance(usage := document.get("usage"), dict):
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            cached = _count(usage.get("cache_read_input_tokens"))
            if (prompt := _count(usage.get("prompt_tokens", usage.get("input_tokens")))) is not None:
                # Anthropic's count leaves out what was read from or written to the cache.
                self.prompt_tokens = prompt + (cached or 0) + (_count(usage.get("cache_creation_input_tokens")) or 0)
            self.output_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
            self.cached_tokens = _count(details.get("cached_tokens")) if isinstance(details, dict) else cached
        for key in ("id", "model"):
            if isinstance(value := document.get(key), str):
                self.facts[f"gen_ai.response.{key}"] = value[:256]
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


def _aborted(document: Json) -> bool:
    choices = document.get("choices")
    return isinstance(choices, list) and any(isinstance(c, dict) and c.get("finish_reason") == "abort" for c in choices)


def error_message(document: Json) -> str:
    error = document.get("error") or document.get("detail") or document.get("message") or document
    return str(error.get("message", error) if isinstance(error, dict) else error)


def engine_error(status: int, body: bytes) -> RequestError | ConnectionLost:
    document = parse(body) or {"error": body[:1000].decode(errors="replace") or f"The engine answered {status}."}
    message, details = error_message(document), document.get("error")
    if status >= 500 and _ENGINE_DIED.search(message):
        return ConnectionLost("its engine died")
    if "tool-call-parser" in message:
        message += ". Set `enable-auto-tool-choice: true` and `tool-call-parser` in the model's engine.args."
    kept = {key: value for key, value in details.items() if key != "message"} if isinstance(details, dict) else {}
    return RequestError(status, message, details=kept)
