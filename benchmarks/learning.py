"""On the real vLLM: the router's forecasts against what happened, and `mixfleet bench` against vLLM's own.

python benchmarks/learning.py PATH_TO_VLLM
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from statistics import fmean, median

import requests
import running

from mixfleet.bench.load import Shot
from mixfleet.bench.prompts import made_up
from mixfleet.bench.workload import Arrival
from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.download import download

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 24


def forecasts(url):
    source, at, arrivals = random.Random(0), 0, []
    for _ in range(60):
        arrivals.append(Arrival(at := at + source.expovariate(0.6), source.randint(20, 300), source.randint(8, 32)))
    shots = [
        Shot("/v1/completions", p.body | {"model": "chat", "stream": True, "ignore_eos": True}, p.at)
        for p in made_up(arrivals)
    ]

    running.send(url, shots)
    time.sleep(1)
    traces = requests.get(f"{url}/traces?limit={len(shots)}", timeout=30).json()["traces"][::-1]
    print(f"{'requests':<10}{'':<13}{'forecast ms':>13}{'observed ms':>13}{'median error':>14}")
    for first, last in ((0, 5), (5, 20), (20, 60)):
        for name, key, field in (("first token", "ttft", "first_token_s"), ("token", "tpot", "token_s")):
            routes = [next(s for s in trace["stages"] if s["name"] == "route") for trace in traces[first:last]]
            said = [route["attributes"][f"mixfleet.route.predicted_{key}_ms"] for route in routes]
            seen = [1000 * trace[field] for trace in traces[first:last]]
            error = median(abs(a / b - 1) for a, b in zip(said, seen, strict=True))
            print(f"{f'{first + 1}-{last}':<10}{name:<13}{median(said):>13.0f}{median(seen):>13.0f}{error:>14.0%}")


def our_bench(url, at_once, folder):
    words = f"--input-tokens 128 --output-tokens 24 --requests {REQUESTS} --concurrency {at_once} --cold-only --json"
    command = [sys.executable, "-m", "mixfleet", "bench", "--url", url, *words.split(), "--out", f"{folder}/ours.json"]
    (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["summary"]
    with open(f"{folder}/ours.json") as file:
        firsts = [1000 * answer["sample"]["first_token_s"] for answer in json.load(file)["runs"][0]["answers"]]
    return row["ttft_ms"]["p50"], fmean(firsts), row["tpot_ms"]["p50"], row["tokens_per_s"]


def vllms_bench(url, at_once, folder, vllm):
    words = "--dataset-name random --random-input-len 128 --random-output-len 24 --ignore-eos --temperature 0"
    # Its prompts follow from the seed, and must not be in the cache from the run before.
    words += f" --num-prompts {REQUESTS} --max-concurrency {at_once} --seed {at_once} --model chat --base-url {url}"
    files = "--tokenizer", download(read_checkpoint(SOURCE)), "--save-result", "--result-filename", f"{folder}/its.json"
    subprocess.run([vllm, "bench", "serve", *words.split(), *files], stdout=subprocess.DEVNULL, check=True)
    with open(f"{folder}/its.json") as file:
        result = json.load(file)
    return [result[key] for key in ("median_ttft_ms", "mean_ttft_ms", "median_tpot_ms", "output_throughput")]


def against_vllms_bench(url, vllm):
    for at_once in (1, 4):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = our_bench(url, at_once, folder), vllms_bench(url, at_once, folder, vllm)
        print(f"\n{f'{at_once} at once':<22}{'mixfleet bench':>16}{'vllm bench serve':>18}")
        names = "first token p50, ms", "first token mean, ms", "token p50, ms", "tokens/s"
        for name, mine, other in zip(names, ours, theirs, strict=True):
            print(f"{name:<22}{mine:>16.1f}{other:>18.1f}", flush=True)


if __name__ == "__main__":
    program = os.path.abspath(sys.argv[1])
    app = running.model(
        "chat", [{"source": SOURCE, "pool": "cpu"}], context=2048, engine={"kind": "vllm", "command": [program]}
    )
    with running.mixfleet([app]) as (address, _, _):
        forecasts(address)
        against_vllms_bench(address, program)
