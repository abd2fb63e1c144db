"""The simulated engine's stand-ins for a tokenizer and a model."""

import random
from itertools import accumulate
from typing import Any

from mixfleet.engines.simulated.batcher import BLOCK_TOKENS

CHARS_PER_TOKEN = 4
_DIMENSIONS = 16


def prompt_of(body: dict[str, Any]) -> str:
    if "messages" in body:
        return "".join(_flatten(message.get("content")) for message in body["messages"])
    return _flatten(body["prompt"])


def _flatten(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_flatten, content))
    if isinstance(content, dict):
        return str(content.get("text", ""))
    return token(content) if isinstance(content, int) else content or ""


def count(text: str) -> int:
    return max(1, -(-len(text) // CHARS_PER_TOKEN))


def blocks_of(text: str, salt: object) -> list[int]:
    size = BLOCK_TOKENS * CHARS_PER_TOKEN
    pieces = (text[end - size : end] for end in range(size, len(text) + 1, size))
    return list(accumulate(pieces, lambda before, piece: hash((before, piece)), initial=hash(str(salt))))[1:]


def token(position: int) -> str:
    """A token is its position in the context, so a reader can tell whether one was lost or repeated."""
    return f" {position % 1000:03}"


def inputs_of(body: dict[str, Any]) -> list[str]:
    given = body["input"]
    many = isinstance(given, list) and not (given and isinstance(given[0], int))
    return [_flatten(item) for item in (given if many else [given])]


def vector(text: str) -> list[float]:
    source = random.Random(text)
    return [source.uniform(-1, 1) for _ in range(_DIMENSIONS)]
