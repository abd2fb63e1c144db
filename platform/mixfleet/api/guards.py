"""What a client may not make an engine do."""

import hashlib
from collections.abc import Iterator
from typing import Any

from urllib3.exceptions import LocationParseError
from urllib3.util import parse_url

from mixfleet.api.dialects import Json
from mixfleet.errors import RequestError, invalid
from mixfleet.scheduling.routes import Route

_STATEFUL = ("previous_response_id", "conversation", "background")
# These name other machines for the engine to connect to.
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")
_NOT_CONTENT = frozenset(
    {"tools", "functions", "tool_choice", "response_format", "structured_outputs", "metadata", "text", "output_config"}
)
_NOT_FETCHED = frozenset({"tool_calls", "annotations", "citations", "arguments", "action"})
_REFERENCES = frozenset({"url", "path", "image", "audio", "video", "image_url", "audio_url", "video_url", "file_url"})
_MEDIA = _REFERENCES | {"input_audio", "image_embeds", "audio_embeds", "video_embeds", "source", "file"}


def guard(body: Json, route: Route, salt: str | None) -> bool:
    """Refuses or removes what is not allowed. Says whether the request holds images or sound."""
    body.pop("priority", None)
    for name in body.keys() & _STATEFUL:
        if body[name]:
            why = "needs state on one replica, and the next request may reach another"
            raise invalid(f"`{name}` {why}. Send the whole conversation in `input`.")
    for name in body.keys() & _TRANSFERS:
        if body[name]:
            raise invalid(f"`{name}` is not allowed through the gateway.")
    found = False
    for part, key in _media_in(body):
        found = True
        if key in _REFERENCES and isinstance(part[key], str):
            _check_reference(part[key], route)
        if salt and "uuid" in part:
            part["uuid"] = salted(salt, part["uuid"])  # vLLM caches media by it.
    return found


def salted(salt: str, value: object) -> str:
    return hashlib.sha256(f"{salt} {value}".encode(errors="replace")).hexdigest()


def _media_in(body: Json) -> Iterator[tuple[Json, str]]:
    """`url` and `path` name media only in a typed part or under a media field. Elsewhere they are the user's data."""
    stack: list[tuple[Any, bool]] = [
        (v, False) for key, v in body.items() if type(v) is not str and key not in _NOT_CONTENT
    ]
    while stack:
        value, under_media = stack.pop()
        if isinstance(value, list | tuple):
            stack += [(item, under_media) for item in value if type(item) is not int and type(item) is not str]
        elif isinstance(value, dict):
            for key, item in value.items():
                if key in _MEDIA and item and (under_media or "type" in value or key not in ("url", "path")):
                    yield value, key
                # A tool call's arguments are the model's own text, whatever their names.
                arguments = key in _NOT_FETCHED or (key == "input" and value.get("type") == "tool_use")
                if type(item) is not str and not arguments:
                    stack.append((item, key in _MEDIA))


def _check_reference(reference: str, route: Route) -> None:
    if reference[:5].lower() == "data:":
        return
    try:
        url = parse_url(reference[:4096])
    except LocationParseError:
        url = parse_url("")
    if (url.scheme in ("http", "https") and url.hostname in route.media_domains) or (
        url.scheme == "file" and route.local_media
    ):
        return
    raise RequestError(
        400,
        "The engine may not fetch that URL or file. Send the content as a `data:` URL, or have the operator "
        "set `allowed-media-domains` or `allowed-local-media-path` in the model's engine.args.",
        "media_not_allowed",
    )
