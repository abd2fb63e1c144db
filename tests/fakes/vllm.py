"""Behaves as `vllm` does at start-up on a GPU, and then serves as the simulated engine.

Each start is noted in the folder FAKE_STARTS. FAKE_BEHAVIOUR names a JSON file that says how to behave.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

path = os.environ.get("FAKE_BEHAVIOUR")
behaviour = json.loads(Path(path).read_text()) if path else {}

parser = argparse.ArgumentParser("vllm")
parser.add_argument("words", nargs="*")
for flag in ("uds", "served-model-name", "max-model-len", "max-num-seqs", "gpu-memory-utilization"):
    if flag != behaviour.get("lacks"):
        parser.add_argument(f"--{flag}")
for flag in ("tensor-parallel-size", "pipeline-parallel-size"):
    parser.add_argument(f"--{flag}")
parser.add_argument("--enable-per-request-metrics", action="store_true")
parser.add_argument("--version", action="version", version=behaviour.get("version", "0.36.0"))
args = parser.parse_args([word.replace("--help=all", "--help") for word in sys.argv[1:]])

# As vLLM's core does, this child outlives a killed parent.
child = subprocess.Popen(["sleep", "3600"])
start = {"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid(), "child": child.pid, "owner": os.getppid()}
note = Path(os.environ["FAKE_STARTS"], f"{time.time():.6f}.tmp")
note.write_text(json.dumps(start))
note.rename(note.with_suffix(".json"))

if "FAKE_NVML" in os.environ:
    claims = Path(os.environ["FAKE_NVML"]).with_suffix(".claims")
    claims.mkdir(exist_ok=True)
    cards = behaviour.get("cards") or os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    (claims / str(child.pid)).write_text(json.dumps(dict.fromkeys(cards, behaviour.get("gib", 40) << 30)))

print("INFO [utils.py:487] Backends selected for Qwen3ForCausalLM:")
print("INFO [utils.py:487]   layer     | count | backend | modules")
print(f"INFO [utils.py:487]   linear    |   160 | {behaviour.get('kernel', 'CutlassFp8LinearKernel')} | layers.[0-39]")
print("INFO [kv_cache_utils.py:1200] GPU KV cache size: 150,000 tokens, Maximum concurrency for 8,192", flush=True)
if "dies_with" in behaviour:
    sys.exit(behaviour["dies_with"])
step_s = str(behaviour.get("step_s", 0.004))
flags = ["--uds", args.uds, "--served-model-name", args.served_model_name, "--max-model-len", "131072"]
flags += ["--roofline", step_s, "0", "0", "1e6", "--start-s", str(behaviour.get("start_s", 0))]
os.execv(sys.executable, [sys.executable, "-m", "mixfleet.engines.simulated.server", *flags])
