"""The calls that reach an engine. Nothing else does."""

from dataclasses import dataclass

from mixfleet.config.model import Task


@dataclass(frozen=True)
class Operation:
    name: str
    """As the OpenTelemetry GenAI conventions call it."""
    path: str
    task: Task


CHAT = Operation("chat", "/v1/chat/completions", "generate")
COMPLETIONS = Operation("text_completion", "/v1/completions", "generate")
EMBEDDINGS = Operation("embeddings", "/v1/embeddings", "embed")

BY_PATH = {operation.path: operation for operation in (CHAT, COMPLETIONS, EMBEDDINGS)}


def operations_for(task: Task) -> list[Operation]:
    return [operation for operation in BY_PATH.values() if operation.task == task]
