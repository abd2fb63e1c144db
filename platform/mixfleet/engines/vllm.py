"""vLLM, the default on GPU pools."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar

from mixfleet.engines.engine import Engine, Flags, Kernel, Launch, StartLog, spell
from mixfleet.scheduling.memory import GIB
from mixfleet.scheduling.placement import Placement
from mixfleet.scheduling.support import BF16_SM
from mixfleet.state import cache_dir

# A row of the table that model_inspection.format_layer_backends prints.
_KERNEL_ROW = re.compile(r"\b(attention|linear|moe) +\| +\d+ \| (\S+)(?: \[([^\]]*)\])? +\|")
_FALLBACK = re.compile(r"(\w+ runs .* activations as .*?)\. Set \S+ to forbid|(NVFP4 linear falling back.*)")
_LOADED = re.compile(r"Model loading took (\d+(?:\.\d+)?) ?GiB")
_CACHE = re.compile(r"KV cache size: (\d[\d,]*) tokens")
_SHARE_OF_SHARE = 0.9
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LORAS_IN_A_BATCH = 4


class Vllm(Engine):
    program = "vllm"
    install = "Install mixfleet's `gpu` extra"
    variable = "MIXFLEET_VLLM"
    help_args = ("serve", "--help=all")
    reports_kernels = True
    reserved: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("host", "port", "uds", "api-key"), "the gateway's args"),
        **dict.fromkeys(("tensor-parallel-size", "pipeline-parallel-size", "tp", "pp"), "`gpus` and `parallel`"),
        **dict.fromkeys(("data-parallel-size", "dp"), "`replicas`"),
        "lora-modules": "`adapters`",
        "device-ids": "`pool`",
        "model": "`checkpoints`",
        "revision": "the checkpoint's `revision`",
        "served-model-name": "`name`",
    }

    def arguments(self, launch: Launch) -> list[str]:
        placement = launch.placement
        flags: Flags = {"uds": launch.socket, "served-model-name": placement.model}
        if placement.limits_context:
            flags["max-model-len"] = placement.context
        if placement.gpus > 1:
            flags[f"{placement.layout.parallel}-parallel-size"] = int(placement.gpus)
        elif 0 < placement.gpus < 1:
            # Each engine's CUDA context lies outside the share that vLLM counts.
            flags["gpu-memory-utilization"] = round(placement.gpus * _SHARE_OF_SHARE, 4)
        if placement.task != placement.checkpoint.task:
            flags["runner"] = "pooling" if placement.task in ("embed", "rerank") else "generate"
        if placement.checkpoint.format.fp8_cache and 0 < placement.pool.sm < BF16_SM:
            flags["kv-cache-dtype"] = "float16"  # No attention kernel for these cards reads FP8.
        if launch.adapters:
            rank = max(adapter.rank for adapter in placement.adapters)
            flags |= {
                "enable-lora": True,
                "lora-modules": [{"name": n, "path": str(p)} for n, p in launch.adapters.items()],
            }
            flags["max-lora-rank"] = next((size for size in _LORA_RANKS if size >= rank), rank)
            flags["max-loras"] = min(len(launch.adapters), _LORAS_IN_A_BATCH)
        if "allowed-media-domains" in (launch.build.flags or ()):
            flags["allowed-media-domains"] = "none.invalid"  # With no list, vLLM fetches from anywhere.
        if _shares_prefill(launch):
            # Otherwise one long prompt takes every step's whole budget, and short ones wait behind it.
            flags["long-prefill-token-threshold"] = (8192 if _is_large(placement) else 2048) * 3 // 4
        extras = ["disable-uvicorn-access-log", "enable-prompt-tokens-details"]
        if not placement.engine_args.args.get("disable-log-stats"):
            extras.append("enable-per-request-metrics")
        flags |= {flag: True for flag in extras if launch.build.has(flag)}
        return ["serve", str(launch.weights), *spell(flags | placement.engine_args.args, launch.build)]

    def environment(self, launch: Launch) -> dict[str, str]:
        placement = launch.placement
        # Compiled kernels are valid for one kind of card and one build, and hosts may share a home folder.
        build = hashlib.sha256(repr(launch.build.command).encode()).hexdigest()[:8]
        root = placement.engine_args.env.get("VLLM_CACHE_ROOT") or os.environ.get("VLLM_CACHE_ROOT")
        caches = Path(root or cache_dir() / "vllm", placement.pool.name, f"{launch.build.version}-{build}")
        return {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            **({"VLLM_STRICT_QUANT_SCHEME": "1"} if placement.support.needs_strict else {}),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            **placement.engine_args.env,
            "VLLM_CACHE_ROOT": str(caches),
        }

    def most_running(self, placement: Placement) -> int:
        limit = placement.engine_args.args.get("max-num-seqs")
        return limit if isinstance(limit, int) else 1024 if _is_large(placement) else 256

    def read_log(self, lines: Iterable[str]) -> StartLog:
        log = StartLog()
        for line in lines:
            if row := _KERNEL_ROW.search(line):
                if (kernel := Kernel(row[1], row[2], row[3] or "")) not in log.kernels:
                    log.kernels.append(kernel)
            elif fallback := _FALLBACK.search(line):
                log.fallbacks.append(fallback[1] or fallback[2])
            elif loaded := _LOADED.search(line):
                # A draft model is reported too, and is the smaller.
                log.loaded_bytes = max(log.loaded_bytes or 0, int(float(loaded[1]) * GIB))
            elif cache := _CACHE.search(line):
                log.cache_tokens = int(cache[1].replace(",", ""))
        return log


def _is_large(placement: Placement) -> bool:
    """On these cards vLLM's default batches are larger (engine/arg_utils.py)."""
    return placement.pool.memory_mib >= 70 * 1024 and not re.search("a100|gb10", placement.pool.name)


def _shares_prefill(launch: Launch) -> bool:
    placement = launch.placement
    return (
        placement.task == "generate"
        and placement.context > 8192
        # A hybrid model's chunks must align with its blocks.
        and not placement.checkpoint.cache.state_elements
        and "max-num-batched-tokens" not in placement.engine_args.args
        # Builds from before this flag apply the threshold even to a prompt that runs alone.
        and "long-prefill-token-threshold-adaptive" in (launch.build.flags or ())
    )
