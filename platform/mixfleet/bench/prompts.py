"""What a benchmark sends, and how each answer is judged."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from mixfleet.bench.workload import Arrival, read_lines
from mixfleet.engines.simulated.batcher import BLOCK_TOKENS
from mixfleet.errors import ConfigError

Json = dict[str, Any]

# Each is one token for most tokenizers, and four characters with its space.
_WORDS = ("the", "and", "for", "you", "are", "but", "not", "all", "can", "had", "her", "was", "one", "our", "out")
_GATES = ("expected", "contains", "schema")


@dataclass(frozen=True)
class Prompt:
    body: Json
    gates: Json
    fixed_length: bool = False
    """Made-up prompts ask for exactly `max_tokens`, so ending there is not being cut off."""
    at: float | None = None
    round: int = 0

    def fault(self, text: str, finish_reason: str | None) -> str | None:
        """Why the answer is not valid."""
        if finish_reason is None or (finish_reason == "length" and not self.fixed_length):
            return "cut off"
        if "contains" in self.gates and str(self.gates["contains"]).casefold() not in text.casefold():
            return "not as expected"
        expected, schema = self.gates.get("expected"), self.gates.get("schema")
        if isinstance(expected, str) and text.strip().casefold() != expected.strip().casefold():
            return "not as expected"
        if schema is None and (expected is None or isinstance(expected, str)):
            return None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return "not JSON"
        try:
            # An empty registry, so that a `$ref` is never fetched.
            if schema is not None and not jsonschema.validators.validator_for(schema)(
                schema, registry=Registry()
            ).is_valid(value):
                return "against the schema"
        except Unresolvable as error:
            raise ConfigError(
                f"The schema refers to {error.ref}, which is not in it. Put that part under $defs."
            ) from None
        return None if expected is None or isinstance(expected, str) or value == expected else "not as expected"


def read_schema(path: Path) -> Any:
    try:
        return _checked(json.loads("\n".join(read_lines(path))))
    except ValueError as error:
        raise ConfigError(f"{path} is not a JSON schema: {error}.") from None


def read_prompts(path: Path, schema: Any = None) -> list[Prompt]:
    """A line is a string, or a request with `messages`, `prompt` or `input` and perhaps its own gates."""
    prompts = []
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                prompts.append(_prompt(json.loads(line), schema))
            except ValueError as error:
                raise ConfigError(f"{path}, line {number}: {error}. Each line is one JSON object or string.") from None
    if not prompts:
        raise ConfigError(f"{path} holds no prompts.")
    return prompts


def _prompt(row: Any, schema: Any) -> Prompt:
    row = {"prompt": row} if isinstance(row, str) else row
    # A line of an OpenAI batch file holds its request under `body`.
    row = row["body"] if isinstance(row, dict) and isinstance(row.get("body"), dict) else row
    if not isinstance(row, dict) or not any(row.get(key) for key in ("messages", "prompt", "input")):
        raise ValueError("it has no `messages`, `prompt` or `input`")
    gates = {"schema": schema} | {key: row.pop(key) for key in _GATES if key in row}
    _checked(gates["schema"] or {})
    body = {key: value for key, value in row.items() if key not in ("id", "model", "stream", "stream_options")}
    return Prompt(body, {key: value for key, value in gates.items() if value is not None})


def _checked(schema: Any) -> Any:
    try:
        if not isinstance(schema, dict):
            raise ValueError("a schema is a JSON object")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"its schema is not valid ({error.message})") from None
    return schema


def made_up(arrivals: Sequence[Arrival]) -> list[Prompt]:
    """Filler of about each arrival's length. Those that share a block share its text."""
    prompts = []
    for index, arrival in enumerate(arrivals):
        blocks = [
            word for block in arrival.blocks for word in random.Random(f"b{block}").choices(_WORDS, k=BLOCK_TOKENS)
        ]
        words = blocks + random.Random(index).choices(_WORDS, k=arrival.prompt - len(blocks))
        body = {"prompt": " ".join(words), "max_tokens": arrival.output}
        prompts.append(Prompt(body, {}, fixed_length=True, at=arrival.at))
    return prompts
