"""The description of the routes, at /openapi.json and /docs."""

from html import escape
from typing import Any

from fastapi import FastAPI

from mixfleet.api.operations import BY_PATH, TRANSCRIPTIONS

_MODEL = {"type": "string", "description": "A model, an adapter, or `model:format`."}
_INTRODUCTION = (
    "Request and response bodies are those of vLLM's server. Send a key as Authorization: Bearer or x-api-key. "
    "Answers carry x-mixfleet-pool, x-mixfleet-format, x-mixfleet-replica and x-mixfleet-trace-id."
)


def describe_inference(api: FastAPI) -> None:
    """These routes bypass FastAPI, so it cannot describe them itself."""
    schema = api.openapi()
    schema["info"]["description"] = _INTRODUCTION
    body = {"schema": {"type": "object", "properties": {"model": _MODEL}, "additionalProperties": True}}
    inference = {
        path: {
            "post": {
                "description": f"{operation.summary}. For models with the task {' or '.join(operation.tasks)}.",
                "requestBody": {
                    "content": {"multipart/form-data" if operation is TRANSCRIPTIONS else "application/json": body}
                },
                "responses": {"200": {"description": "The engine's answer."}, "default": {"description": "An error."}},
            }
        }
        for path, operation in BY_PATH.items()
    }
    schema["paths"] = inference | schema["paths"]


def reference_page(schema: dict[str, Any]) -> str:
    rows = "".join(
        f"<tr><td><code>{method.upper()} {escape(path)}</code><td>{escape(route.get('description', ''))}"
        for path, methods in schema["paths"].items()
        for method, route in methods.items()
    )
    return (
        "<!doctype html><meta charset=utf-8><title>mixfleet routes</title>"
        "<style>body{font:15px/1.5 system-ui;max-width:60rem;margin:2rem auto}td{padding:.25rem 1rem .25rem 0}</style>"
        f"<h1>mixfleet routes</h1><p>{_INTRODUCTION} <a href=openapi.json>OpenAPI</a></p><table>{rows}</table>"
    )
