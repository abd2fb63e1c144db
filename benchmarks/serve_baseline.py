"""Ray Serve as its makers tune it: HAProxy, then an ingress, then a handle to the replica.

The replica makes up its answer in place. It has no engine to talk to, which only favours Serve.
"""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import orjson
from ray import serve
from running import wait_for
from starlette.responses import Response, StreamingResponse

from mixfleet.cluster.launch import new_token, started
from mixfleet.cluster.serve_api import ServeApi
from mixfleet.cluster.spec import ClusterSpec
from mixfleet.engines.process import free_port

TUNED = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}
_OPTIONS = {
    "max_ongoing_requests": 10_000,
    "ray_actor_options": {"num_cpus": 0},
    "logging_config": {"enable_access_log": False},
}
_HEAD = {
    "id": "baseline-1",
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "chat",
    "system_fingerprint": "simulated",
}
_CHUNK = b"data: %b\n\n" % orjson.dumps(
    _HEAD | {"choices": [{"index": 0, "delta": {"content": " 001"}, "logprobs": None, "finish_reason": None}]}
)
_WHOLE = orjson.dumps(_HEAD | {"choices": [{"index": 0, "message": {"content": " 001"}, "finish_reason": "length"}]})


@serve.deployment(**_OPTIONS)
class Replica:
    async def whole(self, body):
        return _WHOLE

    async def stream(self, body):
        loop = asyncio.get_running_loop()
        for _ in range(body["max_tokens"]):
            # On one beat for all streams, as an engine's steps are.
            await asyncio.sleep(0.02 - (loop.time() + 0.005) % 0.02 + 0.005)
            yield _CHUNK


@serve.deployment(**_OPTIONS)
class Ingress:
    def __init__(self, replica):
        self._whole, self._stream = replica.whole, replica.options(stream=True).stream

    async def __call__(self, request):
        body = orjson.loads(await request.body())
        if body.get("stream"):
            return StreamingResponse(self._stream.remote(body), media_type="text/event-stream")
        return Response(await self._whole.remote(body), media_type="application/json")


app = Ingress.bind(Replica.bind())


@contextlib.contextmanager
def tuned_serve():
    """Yields its URL, and the process above all of its own."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        new_token(token := Path(name, "token"))
        env = TUNED | {"PYTHONPATH": str(Path(__file__).parent.absolute())}
        with started(ClusterSpec(Path(name), token, [], private=True, dashboard_port=free_port(), env=env)) as (
            record,
            keeper,
        ):
            applications = [{"name": "baseline", "import_path": "serve_baseline:app"}]
            ServeApi(record.environment).deploy(
                {"http_options": {"host": "127.0.0.1", "port": port}, "applications": applications}
            )
            wait_for(f"http://127.0.0.1:{port}/v1/chat/completions", {"model": "chat"})
            yield f"http://127.0.0.1:{port}", keeper.pid
