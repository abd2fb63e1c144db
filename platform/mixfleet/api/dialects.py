"""How each family of routes streams, and how its clients expect an error to look."""

from dataclasses import dataclass
from typing import Any

import orjson

from mixfleet.errors import RequestError

Json = dict[str, Any]

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class Dialect:
    end: bytes
    """Appears in the event that ends a stream."""

    def error(self, error: RequestError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code} | error.details}

    def error_event(self, error: RequestError) -> bytes:
        return event(self.error(error))

    def has_token(self, document: Json) -> bool:
        """Some engines send the role at once, before they have read the prompt."""
        choices = document.get("choices")
        for choice in choices if isinstance(choices, list) else ():
            delta = choice.get("delta") if isinstance(choice, dict) else None
            if isinstance(delta, dict) and any(value for key, value in delta.items() if key != "role"):
                return True
            if isinstance(choice, dict) and (choice.get("text") or choice.get("finish_reason")):
                return True
        return False

    def is_last(self, document: Json) -> bool:
        """transformers sends no [DONE], but its usage chunk comes last."""
        return not document.get("choices") and bool(document.get("usage"))


class _Responses(Dialect):
    def error_event(self, error: RequestError) -> bytes:
        fields = {"type": "error", "code": error.code, "message": error.message, "param": None}
        return b"event: error\n" + event(fields | self.error(error))

    def has_token(self, document: Json) -> bool:
        return str(document.get("type")).endswith(".delta")

    def is_last(self, document: Json) -> bool:
        return document.get("type") in ("response.completed", "response.incomplete", "response.failed")


class _Anthropic(Dialect):
    def error(self, error: RequestError) -> Json:
        kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def error_event(self, error: RequestError) -> bytes:
        return b"event: error\n" + event(self.error(error))

    def has_token(self, document: Json) -> bool:
        return document.get("type") == "content_block_delta"

    def is_last(self, document: Json) -> bool:
        return document.get("type") == "message_stop"


OPENAI = Dialect(b"[DONE]")
RESPONSES = _Responses(b'"response":')
ANTHROPIC = _Anthropic(b"message_stop")
DONE = b"data: [DONE]\n\n"


def event(document: Json) -> bytes:
    return b"data: " + orjson.dumps(document) + b"\n\n"


def parse(data: bytes) -> Json | None:
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        return None
    return document if isinstance(document, dict) else None


def documents_in(events: bytes) -> list[Json]:
    lines = (line[5:] for line in events.split(b"\n") if line.startswith(b"data:"))
    return [document for document in map(parse, lines) if document is not None]
