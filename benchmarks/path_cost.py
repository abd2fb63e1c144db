"""CPU time of everything between client and engine, less its idle use, beside tuned Ray Serve.

    python benchmarks/path_cost.py [--soak MINUTES]

vllm-router and smg are measured too if they are on PATH. The engines are simulated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import running
from serve_baseline import tuned_serve

from mixfleet.bench.load import Shot

AT_ONCE, PACED = [0, 0, 0, 1e9], [0.02, 0, 0, 1e9]
REQUESTS, STREAMS, TOKENS, REPEATS = 4000, 128, 150, 3
HELLO = [{"role": "user", "content": "Say hello to the fleet, in as few words as you can."}]
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "max_position_embeddings": 131_072,
}
HANDLE_CLIENT = """
import asyncio, ray, sys
from ray import serve
ray.init(log_to_driver=False)
async def user(handle, count):
    for _ in range(count):
        await handle.chat.remote({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
async def main(handle):
    while line := await asyncio.to_thread(sys.stdin.readline):
        await asyncio.gather(*(user(handle, int(line) // 32) for _ in range(32)))
        print("done", flush=True)
asyncio.run(main(serve.get_app_handle("chat")))
"""


def send(url, shots, concurrency):
    samples = running.send(url, shots, concurrency)
    assert not [sample.error for sample in samples if sample.error][:1], samples[0]
    return samples


def chat(model, count, **fields):
    return [Shot("/v1/chat/completions", {"model": model, "messages": HELLO, "max_tokens": 1} | fields)] * count


def cost_us(pid, action, units):
    """The median of a few runs, after one to warm up. Work that is put off, such as export, is waited for."""

    def measure(action, settle_s):
        before, began = running.cpu_seconds(pid), time.monotonic()
        action()
        time.sleep(settle_s)
        return running.cpu_seconds(pid) - before, time.monotonic() - began

    measure(action, 2)
    idle_s, elapsed = measure(lambda: None, 5)
    runs = [measure(action, 1) for _ in range(REPEATS)]
    return 1e6 * median(used - idle_s * took / elapsed for used, took in runs) / units


def per_request(url, pid):
    return cost_us(pid, lambda: send(url, chat("chat", REQUESTS), 32), REQUESTS)


def per_token(url, pid, model="chat"):
    return cost_us(
        pid, lambda: send(url, chat(model, STREAMS, stream=True, max_tokens=TOKENS), STREAMS), STREAMS * TOKENS
    )


def first_tokens_ms(url, model):
    """While 256 streams run."""
    samples = send(
        url,
        [
            Shot(shot.path, shot.body, at=n / 100)
            for n, shot in enumerate(chat(model, 768, stream=True, max_tokens=128))
        ],
        None,
    )
    return 1000 * median(sample.first_token_s for sample in samples[256:])


def row(name, *figures):
    print(f"{name:<44}" + "".join(f"{figure:>14,.{0 if figure > 99 else 1}f}" for figure in figures), flush=True)
    return figures


def through_handles(pid, env):
    command, env = [sys.executable, "-c", HANDLE_CLIENT], os.environ | running.client_environment(env)
    with subprocess.Popen(
        command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as client:

        def calls():
            print(1600, file=client.stdin, flush=True)
            while "done" not in client.stdout.readline():
                assert client.poll() is None

        return cost_us(pid, calls, 1600)


def soak(url, pid, minutes):
    children = psutil.Process(pid).children(recursive=True)
    watched = [
        next(p for p in children if name in " ".join(p.cmdline())) for name in ("ServeReplica:gateway", "ray::Planner")
    ]
    print(f"{'minute and requests so far':<44}{'gateway MiB':>14}{'planner MiB':>14}")
    began, count = time.monotonic(), 0
    for minute in range(1, minutes + 1):
        while time.monotonic() - began < 60 * minute:
            count += len(send(url, chat("chat", 1000) + chat("paced", 200, stream=True, max_tokens=20), 64))
        row(f"{minute}, {count:,}", *(process.memory_info().rss / 2**20 for process in watched))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", type=int, metavar="MINUTES", help="only watch memory under load for this long")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as source:
        Path(source, "config.json").write_text(json.dumps(CONFIG))
        settings = {"replicas": 1, "slo": {"ttft_ms": 2000, "tpot_ms": 50}}
        apps = [
            running.model(
                name, [source], settings, task=task, engine={"args": {"roofline": line, "max-num-seqs": 1024}}
            )
            for name, task, line in (
                ("chat", "generate", AT_ONCE),
                ("paced", "generate", PACED),
                ("embed", "embed", AT_ONCE),
            )
        ]
        with running.mixfleet(apps, [{"name": "host", "gpus": [{"name": "L40S", "count": 3}]}]) as (url, pid, env):
            if options.soak:
                return soak(url, pid, options.soak)
            print(f"{'':<44}{'µs/request':>14}{'µs/token':>14}")
            ours = row(
                "mixfleet, every request traced and exported", per_request(url, pid), per_token(url, pid, "paced")
            )
            row("  through a handle, less the caller's CPU", through_handles(pid, env))
            embeddings = [Shot("/v1/embeddings", {"model": "embed", "input": HELLO[0]["content"]})] * REQUESTS
            row("  embeddings", cost_us(pid, lambda: send(url, embeddings, 32), REQUESTS))
            long = [chat("chat", 1, messages=[{"role": "user", "content": f"{n:4}" * 100_000}])[0] for n in range(400)]
            row("  a prompt of 100,000 tokens", cost_us(pid, lambda: send(url, long, 4), len(long)))
            first = first_tokens_ms(url, "paced")
    with tuned_serve() as (url, pid):
        theirs = row("Ray Serve, tuned", per_request(url, pid), per_token(url, pid))
    with running.engines([AT_ONCE, PACED]) as (at_once, paced):
        for name in running.rust_routers():
            with running.rust_router(name, "round_robin", [at_once]) as router:
                request_us = per_request(*router)
            with running.rust_router(name, "round_robin", [paced]) as router:
                row(name, request_us, per_token(*router))
        bare = first_tokens_ms(paced, "chat")
    print(
        "\nmixfleet takes {:.2f} of tuned Serve's CPU per request, and {:.2f} per token.".format(
            *(a / b for a, b in zip(ours, theirs, strict=True))
        )
    )
    print(f"Median first token among 256 streams: {first:.1f} ms, and {bare:.1f} ms from the bare engine.")
    return None


if __name__ == "__main__":
    main()
