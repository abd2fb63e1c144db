"""Describe a request to the router: how long its prompt is, and which prefixes it has."""

from typing import Any

from mixfleet.api.call import Call
from mixfleet.api.operations import TRANSCRIPTIONS
from mixfleet.scheduling.job import Job
from mixfleet.scheduling.lane import BLOCK_CHARS

_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input", "query", "documents")
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# An image or a sound stands for about a thousand tokens, however many bytes it takes.
_MEDIA_FIELDS = frozenset({"image_url", "input_audio", "audio_url", "video_url", "source"})
_MEDIA_CHARS = 4096
_DEEPEST = 8


def job_for(call: Call) -> Job:
    body, operation = call.body, call.operation
    tenant = call.key.name if call.key else ""
    job = Job(call.trace.start, 0, format=call.format, flex=call.flex, tenant=tenant, light=not operation.runs_model)
    if job.light:
        return job
    pieces: list[str] = []
    for field in _PROMPT_FIELDS:
        if field in body:
            _collect(body[field], pieces, _DEEPEST)
    job.size = sum(map(len, pieces)) or _MEDIA_CHARS * (operation is TRANSCRIPTIONS)
    if operation.generates and job.size >= BLOCK_CHARS:
        text, key, blocks = "".join(pieces), hash((tenant, body["model"], str(body.get("cache_salt")))), []
        for end in range(BLOCK_CHARS, job.size + 1, BLOCK_CHARS):
            blocks.append(key := hash((key, text[end - BLOCK_CHARS : end])))
        job.blocks = blocks
    for field in _LIMIT_FIELDS:
        if type(limit := body.get(field)) is int and limit > 0:
            job.most_output = limit
            break
    return job


def _collect(value: Any, pieces: list[str], depth: int) -> None:
    if type(value) is str:
        pieces.append(value)
    elif not depth or not value:
        return
    elif type(value) is dict:
        for key, item in value.items():
            if key in _MEDIA_FIELDS:
                pieces.append(f"{hash(str(item)):<{_MEDIA_CHARS}}")
            elif key != "role" and key != "type":
                _collect(item, pieces, depth - 1)
    elif type(value) is list:
        if type(value[0]) is int:
            # Token ids. Text has about four characters to a token.
            pieces.append("".join([f"{token!s:>4.4}" for token in value]))
        else:
            for item in value:
                _collect(item, pieces, depth - 1)
