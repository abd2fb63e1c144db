"""Finish, on another replica, a plain text stream that broke midway.

The prompt and the text so far go to /v1/completions as token ids. Asking a chat template to continue
a message would be simpler, but templates trim and decorate the last message.
"""

from collections.abc import Awaitable, Callable

from mixfleet.api.call import Call
from mixfleet.api.dialects import DONE, Json, documents_in, event
from mixfleet.api.operations import CHAT, COMPLETIONS

# Any other field may depend on what was generated, or on where the answer began.
_SAMPLING = frozenset(
    {"model", "stream", "stream_options", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "user"}
    | {"stop_token_ids", "ignore_eos", "logit_bias", "repetition_penalty", "cache_salt", "skip_special_tokens"}
    | {"include_stop_str_in_output", "allowed_token_ids"}
)
_RENDERING = frozenset(
    {
        "messages",
        "prompt",
        "chat_template_kwargs",
        "add_generation_prompt",
        "continue_final_message",
        "add_special_tokens",
    }
)
_LENGTHS = frozenset({"max_tokens", "max_completion_tokens", "min_tokens", "simulated_tokens"})
_HARMLESS = frozenset({"metadata", "store", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"})
_KNOWN = _SAMPLING | _RENDERING | _LENGTHS | _HARMLESS
_NEUTRAL: Json = {"n": 1, "response_format": {"type": "text"}, "tool_choice": "none"}
_COMPLETION_TOKENS_BY_DEFAULT = 16


def can_continue(call: Call) -> bool:
    body = call.body
    if (
        call.operation not in (CHAT, COMPLETIONS)
        or call.has_media
        or body["stream_options"].get("continuous_usage_stats")
    ):
        return False
    # A completion's `logprobs: 0` asks for the chosen token's, where a penalty of 0 asks for nothing.
    if any(
        (value or (key == "logprobs" and value is not False and value is not None)) and value != _NEUTRAL.get(key)
        for key, value in body.items()
        if key not in _KNOWN
    ):
        return False
    prompt = body.get("prompt")
    return (
        call.operation is CHAT
        or isinstance(prompt, str)
        or (isinstance(prompt, list) and all(type(token) is int for token in prompt[:1]))
    )


class Continuation:
    """Made from the events that the client has been sent."""

    def __init__(self, call: Call, sent: bytes) -> None:
        self._call = call
        self._chat = call.operation is CHAT
        chunks = documents_in(sent)
        choices = [choice for chunk in chunks for choice in chunk.get("choices") or ()]
        deltas = [choice.get("delta") or {} for choice in choices]
        self.plain = bool(chunks) and not any(v for d in deltas for k, v in d.items() if k not in ("role", "content"))
        self._head = {
            key: chunks[0][key]
            for key in ("id", "object", "created", "model", "system_fingerprint")
            if chunks and key in chunks[0]
        }
        self._text = "".join(d.get("content") or c.get("text") or "" for c, d in zip(choices, deltas, strict=True))
        self._finished = any(choice.get("finish_reason") for choice in choices)
        self.prompt_tokens = self.earlier_tokens = 0

    async def request(self, tokenize: Callable[[Json], Awaitable[list[int]]], context: int) -> Json | None:
        """The completion request for the rest, or None if nothing is left to generate."""
        body = self._call.body
        rendering = {key: body[key] for key in body.keys() & {"model", *_RENDERING}}
        prompt = (
            body["prompt"] if isinstance(body.get("prompt"), list) and not self._chat else await tokenize(rendering)
        )
        if not self._chat and isinstance(body["prompt"], str):
            tokens = await tokenize(rendering | {"prompt": body["prompt"] + self._text})
        else:
            tokens = prompt + await tokenize(
                {"model": body["model"], "prompt": self._text, "add_special_tokens": False}
            )
        self.prompt_tokens, self.earlier_tokens = len(prompt), max(0, len(tokens) - len(prompt))
        most = body.get("max_completion_tokens") or body.get(
            "max_tokens", None if self._chat else _COMPLETION_TOKENS_BY_DEFAULT
        )
        left = {key: body[key] - self.earlier_tokens for key in ("min_tokens", "simulated_tokens") if body.get(key)}
        left["max_tokens"] = most - self.earlier_tokens if most else None
        if (
            self._finished
            or len(tokens) >= context
            or (most and most <= self.earlier_tokens)
            or left.get("simulated_tokens") == 0
        ):
            return None
        if left.get("min_tokens", 0) < 0:
            del left["min_tokens"]
        return {key: body[key] for key in body.keys() & _SAMPLING} | left | {"prompt": tokens}

    def restate(self, events: bytes) -> bytes:
        """The completion's events, as events of the stream that broke."""
        restated = []
        for document in documents_in(events):
            if document.get("error"):
                restated.append(event(document))
            elif choices := document.get("choices"):
                restated.append(self._chunk(choices[0].get("text") or "", choices[0].get("finish_reason")))
            elif usage := document.get("usage"):
                restated.append(self._usage(usage.get("completion_tokens") or 0))
        return b"".join(restated) + (DONE if events.endswith(DONE) else b"")

    def ending(self) -> bytes:
        finish = b"" if self._finished else self._chunk("", "length")
        return finish + (b"" if self._call.hides_usage else self._usage(0)) + DONE

    def _chunk(self, text: str, finish_reason: str | None) -> bytes:
        said = {"delta": {"content": text}} if self._chat else {"text": text}
        return event(self._head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]})

    def _usage(self, later_tokens: int) -> bytes:
        output = self.earlier_tokens + later_tokens
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self.prompt_tokens + output,
        }
        return event(self._head | {"choices": [], "usage": usage})
