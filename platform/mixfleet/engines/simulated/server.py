"""The simulated engine's HTTP server. It answers in vLLM's shapes, and marks each answer as simulated."""

import argparse
import asyncio
import base64
import itertools
import struct
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import orjson
import uvicorn

from mixfleet.engines.simulated import text
from mixfleet.engines.simulated.batcher import MOST_RUNNING, Work
from mixfleet.engines.simulated.clock import Clock, Progress
from mixfleet.engines.simulated.roofline import Roofline

Json = dict[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_DEFAULT_TOKENS = 16


class Server:
    def __init__(self, clock: Clock, name: str, context: int) -> None:
        self._clock = clock
        self._name = name
        self._context = context
        self._ids = itertools.count()

    async def __call__(self, scope: MutableMapping[str, Any], receive: Receive, send: Send) -> None:
        raw, more = b"", True
        while more:
            message = await receive()
            raw, more = raw + message.get("body", b""), message.get("more_body", False)
        answer = asyncio.create_task(self._answer(scope["path"], raw, send))
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: answer.cancel())
        await asyncio.wait([answer])
        hang_up.cancel()

    async def _answer(self, path: str, raw: bytes, send: Send) -> None:
        try:
            match path:
                case "/v1/chat/completions" | "/v1/completions":
                    await self._generate(orjson.loads(raw), "chat" in path, send)
                case "/v1/embeddings":
                    await _reply(send, 200, await self._embed(orjson.loads(raw)))
                case "/v1/rerank":
                    await _reply(send, 200, await self._rerank(orjson.loads(raw)))
                case "/v1/audio/transcriptions":
                    await self._run(self._work("a sound", _DEFAULT_TOKENS, {}))
                    await _reply(send, 200, {"text": "simulated"})
                case "/tokenize":
                    tokens = list(range(text.count(text.prompt_of(orjson.loads(raw)))))
                    await _reply(send, 200, {"count": len(tokens), "max_model_len": self._context, "tokens": tokens})
                case "/v1/models":
                    await _reply(send, 200, {"object": "list", "data": [{"id": self._name, "object": "model"}]})
                case "/health":
                    await _reply(send, 200, {})
                case "/metrics":
                    await _reply(send, 200, self._metrics())
                case _:
                    await _reply(send, 404, _error(404, f"The simulated engine does not serve {path}."))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            message = f"The field {error} is required." if isinstance(error, KeyError) else str(error)
            await _reply(send, 400, _error(400, message))

    def _metrics(self) -> str:
        batcher = self._clock.batcher
        return (
            f"vllm:num_requests_running {batcher.running}\nvllm:num_requests_waiting {len(batcher.waiting)}\n"
            f"vllm:kv_cache_usage_perc {batcher.cache_use}\nvllm:iteration_tokens_total_count {batcher.step}\n"
        )

    def _work(self, prompt: str, output: int, body: Json) -> Work[Progress]:
        tokens = text.count(prompt)
        if not isinstance(output, int) or output < 1:
            raise ValueError(f"max_tokens must be at least 1, got {output!r}.")
        if tokens + output > self._context:
            raise ValueError(
                f"This model's maximum context length is {self._context} tokens, "
                f"but the request has {tokens} input tokens and asks for {output} more."
            )
        blocks = text.blocks_of(prompt, body.get("cache_salt"))
        return Work(Progress(bool(body.get("stream"))), tokens, output, blocks)

    def _head(self, kind: str) -> Json:
        return {
            "id": f"simulated-{next(self._ids)}",
            "object": kind,
            "created": int(time.time()),
            "model": self._name,
            "system_fingerprint": "simulated",
        }

    async def _run(self, work: Work[Progress]) -> None:
        self._clock.add(work)
        try:
            await work.owner.changed.wait()
        finally:
            self._clock.batcher.remove(work)

    async def _embed(self, body: Json) -> Json:
        inputs = text.inputs_of(body)
        works = [self._work(item, 1, {}) for item in inputs]
        await asyncio.gather(*map(self._run, works))
        vectors: list[Any] = [text.vector(item) for item in inputs]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        tokens = sum(work.prompt for work in works)
        return self._head("list") | {"data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    async def _rerank(self, body: Json) -> Json:
        embedded = await self._embed({"input": [f"{body['query']} {document}" for document in body["documents"]]})
        results = [
            {"index": item["index"], "relevance_score": abs(item["embedding"][0])} for item in embedded.pop("data")
        ]
        return embedded | {"results": sorted(results, key=lambda result: -result["relevance_score"])}

    async def _generate(self, body: Json, chat: bool, send: Send) -> None:
        limit = next((body[k] for k in ("max_completion_tokens", "max_tokens") if body.get(k) is not None), None)
        # `simulated_tokens` is where the model would stop, which a benchmark hides from routers.
        stop = body.get("simulated_tokens")
        output = min((n for n in (limit, stop) if n is not None), default=_DEFAULT_TOKENS)
        work = self._work(text.prompt_of({"messages": body["messages"]} if chat else body), output, body)
        reason = "length" if output == limit else "stop"
        if body.get("stream"):
            await self._stream(work, chat, reason, bool((body.get("stream_options") or {}).get("include_usage")), send)
            return
        await self._run(work)
        whole = "".join(map(text.token, range(work.prompt, work.prompt + output)))
        said = {"message": {"role": "assistant", "content": whole}} if chat else {"text": whole}
        choices = [{"index": 0, **said, "logprobs": None, "finish_reason": reason}]
        head = self._head("chat.completion" if chat else "text_completion")
        await _reply(send, 200, head | {"choices": choices} | _account(work))

    async def _stream(self, work: Work[Progress], chat: bool, reason: str, usage: bool, send: Send) -> None:
        head = self._head("chat.completion.chunk" if chat else "text_completion")

        def event(piece: str, finish: str | None = None, **delta: str) -> bytes:
            said = {"delta": {**delta, "content": piece}} if chat else {"text": piece}
            return _event(head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}]})

        self._clock.add(work)
        try:
            await send(_start(200, b"text/event-stream"))
            sent = 0
            while sent < work.output:
                await work.owner.changed.wait()
                work.owner.changed.clear()
                produced = self._clock.batcher.produced(work)
                events = [event("", role="assistant")] if chat and not sent else []
                events += [event(text.token(work.prompt + index)) for index in range(sent, produced)]
                sent = produced
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
            last = event("", reason) + (_event(head | {"choices": []} | _account(work)) if usage else b"")
            await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
        finally:
            self._clock.batcher.remove(work)


def _account(work: Work[Progress]) -> Json:
    times = work.owner
    return {
        "usage": {
            "prompt_tokens": work.prompt,
            "completion_tokens": work.output,
            "total_tokens": work.prompt + work.output,
            "prompt_tokens_details": {"cached_tokens": work.cached},
        },
        "metrics": {
            "queue_time_ms": 1000 * (times.admitted - times.arrived),
            "time_to_first_token_ms": 1000 * (times.first_token - times.admitted),
            "generation_time_ms": 1000 * (times.last_token - times.first_token),
        },
    }


def _event(document: Json) -> bytes:
    return b"data: " + orjson.dumps(document) + b"\n\n"


def _error(status: int, message: str) -> Json:
    return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}


def _start(status: int, kind: bytes, *headers: tuple[bytes, bytes]) -> Json:
    return {"type": "http.response.start", "status": status, "headers": [(b"content-type", kind), *headers]}


async def _reply(send: Send, status: int, content: Json | str) -> None:
    data, kind = (
        (content.encode(), b"text/plain") if isinstance(content, str) else (orjson.dumps(content), b"application/json")
    )
    await send(_start(status, kind, (b"content-length", b"%d" % len(data))))
    await send({"type": "http.response.body", "body": data})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--roofline", nargs=4, type=float, required=True, help="the fields of a Roofline")
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--max-model-len", type=int, required=True)
    parser.add_argument("--max-num-seqs", type=int, default=MOST_RUNNING)
    parser.add_argument("--start-s", type=float, default=0, help="time to spend as if loading weights")
    parser.add_argument("--uds")
    parser.add_argument("--port", type=int, default=0)
    args = parser.parse_args()
    time.sleep(args.start_s)
    base_s, cached_token_s, token_s, cache_tokens = args.roofline
    clock = Clock(Roofline(base_s, cached_token_s, token_s, int(cache_tokens)), args.max_num_seqs)
    server = Server(clock, args.served_model_name, args.max_model_len)
    uvicorn.run(server, uds=args.uds, port=args.port, lifespan="off", log_level="warning", timeout_graceful_shutdown=1)


if __name__ == "__main__":
    main()
