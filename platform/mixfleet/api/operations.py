"""The calls that reach an engine. Nothing else does."""

from dataclasses import dataclass
from typing import get_args

from mixfleet.api.dialects import ANTHROPIC, OPENAI, RESPONSES, Dialect
from mixfleet.config.model import Task


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    """As the OpenTelemetry GenAI conventions call it, where they have a name."""
    path: str
    summary: str
    tasks: tuple[Task, ...]
    dialect: Dialect = OPENAI
    generates: bool = False
    runs_model: bool = True


_TEXT: tuple[Task, ...] = ("generate",)

CHAT = Operation("chat", "/v1/chat/completions", "OpenAI chat completions", _TEXT, generates=True)
COMPLETIONS = Operation("text_completion", "/v1/completions", "OpenAI text completions", _TEXT, generates=True)
RESPONSE = Operation("chat", "/v1/responses", "OpenAI responses, with no stored state", _TEXT, RESPONSES, True)
MESSAGES = Operation("chat", "/v1/messages", "Anthropic messages", _TEXT, ANTHROPIC, generates=True)
COUNT_TOKENS = Operation(
    "count_tokens", "/v1/messages/count_tokens", "Anthropic token count", _TEXT, ANTHROPIC, runs_model=False
)
EMBEDDINGS = Operation("embeddings", "/v1/embeddings", "OpenAI embeddings", ("embed",))
RERANK = Operation("rerank", "/v1/rerank", "Rank documents against a query", ("rerank", "embed"))
SCORE = Operation("score", "/v1/score", "Score pairs of texts", ("rerank", "embed"))
TRANSCRIPTIONS = Operation(
    "transcription", "/v1/audio/transcriptions", "OpenAI speech to text, as a form", ("transcribe",)
)
TOKENIZE = Operation("tokenize", "/tokenize", "Text or messages to token ids", get_args(Task), runs_model=False)
DETOKENIZE = Operation("detokenize", "/detokenize", "Token ids to text", get_args(Task), runs_model=False)

_ALL = (
    CHAT,
    COMPLETIONS,
    RESPONSE,
    MESSAGES,
    COUNT_TOKENS,
    EMBEDDINGS,
    RERANK,
    SCORE,
    TRANSCRIPTIONS,
    TOKENIZE,
    DETOKENIZE,
)
BY_PATH = {operation.path: operation for operation in _ALL}


def operations_for(task: Task) -> list[Operation]:
    return [operation for operation in _ALL if task in operation.tasks and operation.runs_model]
