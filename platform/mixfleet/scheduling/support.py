"""How well each generation of card runs each format. The thresholds are those of vLLM 0.36."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from mixfleet.checkpoints.formats import PLAIN, Format, Scheme
from mixfleet.config.model import EngineKind
from mixfleet.hardware.pools import Pool

Level = Literal["native", "weight-only", "fallback", "refused"]
_BEST_FIRST: tuple[Level, ...] = ("native", "weight-only", "fallback", "refused")

OLDEST_VLLM_SM = 75
BF16_SM, FP8_SM, BLOCK_FP8_SM, FP4_SM = 80, 89, 90, 100


@dataclass(frozen=True)
class Support:
    level: Level
    reason: str
    needs_strict: bool = False
    """Native only when the engine is forbidden its default kernel. Such a pool is a second choice."""


def support(format: Format, pool: Pool, engine: EngineKind, flags: Container[str] = ()) -> Support:
    """`flags` are the names of the engine flags that the operator set."""
    if format.method == "gguf":
        if engine in ("llama.cpp", "simulated"):
            return Support("native" if format.weights in PLAIN else "weight-only", "GGUF runs on llama.cpp")
        return Support("refused", "GGUF runs on llama.cpp. Remove engine.kind")
    if engine == "llama.cpp":
        return Support("refused", "llama.cpp reads only GGUF. Use a GGUF checkpoint, or remove engine.kind")
    if pool.is_cpu:
        if format.weights in PLAIN:
            return Support("native", "runs on the CPU")
        return Support("refused", f"the CPU runs 16-bit, 32-bit and GGUF checkpoints, not {format.weights}")
    if pool.sm < OLDEST_VLLM_SM:
        return Support("refused", f"vLLM has no code for {pool}. Add a GGUF checkpoint, to run on llama.cpp")
    verdicts = [_scheme(scheme, pool, flags) for scheme in format.schemes]
    worst = max(verdicts, key=lambda verdict: (_BEST_FIRST.index(verdict.level), verdict.needs_strict))
    strict = worst.level != "fallback" and any(verdict.needs_strict for verdict in verdicts)
    return Support(worst.level, worst.reason, strict)


def _scheme(scheme: Scheme, pool: Pool, flags: Container[str]) -> Support:
    weights, activations = scheme.weights.upper(), scheme.activations.upper()
    if scheme.refusal and scheme.unless not in flags:
        return Support("refused", scheme.refusal)
    if pool.sm < scheme.min_sm:
        return Support("refused", f"vLLM has no kernel for this {weights} checkpoint on {pool}")
    if scheme.variant == "emulated":
        return Support("fallback", f"vLLM only emulates this {weights} checkpoint")
    match scheme.weights, scheme.activations:
        case "bf16", _ if pool.sm < BF16_SM:
            return Support("fallback", f"{pool} has no BF16, and the cast to FP16 can overflow")
        case "bf16" | "fp16" | "fp32", _:
            return Support("native", f"{weights} runs on any card that vLLM supports")
        case (_, "bf16" | "fp16") | ("mxfp4", "fp8"):
            return Support("weight-only", f"{weights} weights with {activations} compute, by design")
        case "fp8", "fp8" if scheme.variant == "mx":
            return _needs(FP4_SM, "MXFP8", "MXFP8", pool)
        case "fp8", "fp8" if scheme.variant == "block" and FP8_SM <= pool.sm < BLOCK_FP8_SM:
            reason = f"block FP8 is weight-only on {pool} by default, so vLLM is held to its Triton FP8 kernel"
            return Support("native", reason, needs_strict=True)
        case "fp8", "fp8":
            return _needs(FP8_SM, weights, "FP8", pool)
        case ("nvfp4", "nvfp4") | ("mxfp4", "mxfp4"):
            return _needs(FP4_SM, weights, "FP4", pool)
        case "int8", "int8" if pool.sm < FP4_SM:
            return Support("native", f"{pool} has INT8 cores")
        case "int4", "fp8" if pool.generation == "hopper":
            return Support("native", f"{pool} has a W4A8 kernel")
    return Support("refused", f"vLLM has no kernel for {weights} weights with {activations} compute on {pool}")


def _needs(sm: int, format: str, cores: str, pool: Pool) -> Support:
    if pool.sm >= sm:
        return Support("native", f"{pool} has {cores} cores")
    return Support("fallback", f"this {format} checkpoint needs {cores} cores, and {pool} has none")
