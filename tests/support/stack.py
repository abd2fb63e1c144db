"""The real gateway, relays and simulated engines on real sockets, in one thread and without Ray."""

import asyncio
import json
import tempfile
import threading

import requests
import uvicorn
import uvloop

from mixfleet.api.access import Access
from mixfleet.api.app import create_app
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.listener import Listener
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.settings import Settings
from mixfleet.engines.process import free_port
from mixfleet.engines.simulated.clock import Clock
from mixfleet.engines.simulated.roofline import Roofline
from mixfleet.engines.simulated.server import Server
from mixfleet.scheduling.routes import Endpoint, Route
from mixfleet.scheduling.speed import Speed
from mixfleet.serving.relay import Relay
from mixfleet.telemetry.finished import Finished


class Engine:
    """Notes what it is sent. `script`, if set, answers in the simulated engine's place."""

    def __init__(self, step_s):
        self.clock = Clock(Roofline(step_s, 0, 0, 10**7), 256)
        self.server = Server(self.clock, "chat", 10**6)
        self.requests, self.script = [], None

    async def __call__(self, scope, receive, send):
        raw, more = b"", True
        while more:
            message = await receive()
            raw, more = raw + message.get("body", b""), message.get("more_body")
        self.requests.append((scope["path"], dict(scope["headers"]), json.loads(raw) if raw[:1] == b"{" else raw))
        if self.script:
            await send({"type": "http.response.start", "status": 200})
            async for part in self.script(self):
                await send({"type": "http.response.body", "body": part, "more_body": True})
            return await send({"type": "http.response.body"})
        replay = [{"type": "http.request", "body": raw}]
        return await self.server(scope, lambda: asyncio.sleep(0, replay.pop()) if replay else receive(), send)


class Stack:
    def __init__(self, replicas=2, step_s=0.002, most_running=64, keys=None, settings=None, **route):
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.engines = [Engine(step_s) for _ in range(replicas)]
        self.args = GatewayArgs(port=free_port())
        self.url = self.args.url
        self.call(self._start(most_running, keys, Settings(**settings or {}), route))

    async def _start(self, most_running, keys, settings, route):
        self.dispatcher, self.servers, endpoints = Dispatcher(), [], []
        for n, engine in enumerate(self.engines):
            config = uvicorn.Config(
                engine, uds=f"{self.folder.name}/{n}", lifespan="off", log_level="critical", interface="asgi3"
            )
            self.servers.append(uvicorn.Server(config))
            engine.relay = Relay(config.uds)
            address = ("127.0.0.1", await engine.relay.open("127.0.0.1"))
            speed = Speed(0.002, 0, 1e-6, 1e-9)
            endpoints.append(
                Endpoint(str(n), "fp8", "ada", speed, most_running, address=address, secret=engine.relay.secret)
            )
            engine.address = address
        tasks = {"chat": "generate", "embed": "embed", "speech": "transcribe"}
        self.dispatcher.update(
            {
                name: Route(name, task, 10**6, ("fp8",), tuple(endpoints), settings, **route)
                for name, task in tasks.items()
            }
        )
        self.access = Access(keys)
        self.app = create_app(self.dispatcher, self.access, lambda *_, **__: asyncio.sleep(0, b""))
        self.listener = Listener(self.app, self.args)
        self.tasks = [*(asyncio.create_task(server.serve()) for server in self.servers), self.listener.serving]
        self.servers.append(self.listener.server)
        while not all(server.started for server in self.servers):
            await asyncio.sleep(0.01)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def kill(self, engine):
        self.loop.call_soon_threadsafe(engine.relay.cut)

    def post(self, path, body, **options):
        return requests.post(self.url + path, json=body, **{"timeout": 30, "stream": True} | options)

    def chat(self, headers=None, **fields):
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4} | fields
        return self.post("/v1/chat/completions", body, headers=headers)

    @property
    def received(self):
        return [request for engine in self.engines for request in engine.requests]

    @property
    def open(self):
        routers = self.dispatcher.admission.routers.values()
        held = sum(r.waiting.total() + sum(lane.requests for lane in r.lanes.values()) for r in routers)
        return held + sum(engine.clock.batcher.running for engine in self.engines)

    def finished(self):
        async def take():
            batch = self.dispatcher.outbox.batch()
            self.dispatcher.outbox.acknowledge()
            return [Finished._make(row) for row in batch.finished] if batch else []

        return self.call(take())

    def close(self):
        async def stop():
            for engine in self.engines:
                engine.relay.cut()
            for server in self.servers:
                server.should_exit = server.force_exit = True
            await asyncio.wait(self.tasks)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.call(stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.folder.cleanup()
