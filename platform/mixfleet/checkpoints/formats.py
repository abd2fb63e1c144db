"""The number formats that a checkpoint declares, looked up in the order that vLLM uses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]

UNKNOWN = "unknown"
PLAIN = ("bf16", "fp16", "fp32")
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
# Bits that one weight takes, with its share of the scales.
BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "nvfp4": 4.5, "mxfp4": 4.25, "int4": 4.25}


@dataclass(frozen=True)
class Scheme:
    """How one group of layers stores its weights and computes."""

    weights: str
    activations: str
    variant: str = ""
    """`block` or `mx` scales on FP8; `emulated` where vLLM has no real kernel."""
    min_sm: int = 75
    refusal: str = ""
    """Why vLLM loads it on no card, unless the engine gets the flag `unless`."""
    unless: str = ""


@dataclass(frozen=True)
class Format:
    schemes: tuple[Scheme, ...]
    method: str = "none"
    fp8_cache: bool = False
    plain_attention: bool = False

    @property
    def weights(self) -> str:
        return _one_of(scheme.weights for scheme in self.schemes)

    @property
    def activations(self) -> str:
        return _one_of(scheme.activations for scheme in self.schemes)

    @property
    def name(self) -> str:
        """What `model:format` and the `x-mixfleet-format` header call it."""
        return "gguf" if self.method == "gguf" else self.weights


def _one_of(values: Iterable[str]) -> str:
    found = set(values)
    return UNKNOWN if UNKNOWN in found else found.pop() if len(found) == 1 else "mixed"


def unknown(what: object) -> Scheme:
    reason = f"its quantization ({what!s:.60}) is unknown, so no card is known to run it at speed"
    return Scheme(UNKNOWN, UNKNOWN, refusal=reason)


def declared_dtype(config: Config) -> str | None:
    for section in (config, config.get("text_config") or {}):
        if name := section.get("dtype") or section.get("torch_dtype"):
            return DTYPES.get(name.removeprefix("torch."), name)
    return None


def declared_quantization(config: Config, side_file: Config | None) -> Config | None:
    inner = config.get("text_config") or {}
    side = side_file and {"quant_method": "modelopt"} | side_file
    return (
        config.get("quantization_config")
        or side
        or config.get("compression_config")
        or inner.get("quantization_config")
        or inner.get("compression_config")
        # MLX conversions declare only this.
        or config.get("quantization")
    )


def read_format(config: Config, quantization: Config | None, dtype: str) -> Format:
    if not quantization:
        return Format((Scheme(dtype, dtype) if dtype in PLAIN else unknown(dtype),))
    declared = quantization | (quantization.get("quantization") or {})
    method = str(declared.get("quant_method", "")).lower().replace("_", "-")
    if not method:
        method = "modelopt" if "quant_algo" in declared else method
        method = "bitsandbytes" if "load_in_4bit" in declared or "load_in_8bit" in declared else method
    half = dtype if dtype in ("bf16", "fp16") else "bf16"
    schemes = _schemes(method, declared, half) or [unknown(method or "no quant_method")]
    # DeepSeek-V4 declares FP8 for the whole model, and its MXFP4 experts elsewhere.
    experts = config.get("expert_dtype", "fp4" if config.get("model_type") == "deepseek_v4" else None)
    if method == "fp8" and experts == "fp4" and "quantized_layers" not in declared:
        schemes.append(Scheme("mxfp4", "fp8", min_sm=80))
    cache = declared.get("kv_cache_scheme") or {}
    fp8_cache = str(declared.get("kv_cache_quant_algo")).upper() == "FP8" or cache.get("num_bits") == 8
    return Format(tuple(dict.fromkeys(schemes)), method, fp8_cache, _skips_attention(declared))


def _schemes(method: str, declared: Config, half: str) -> list[Scheme]:
    bits = declared.get("bits", declared.get("w_bit"))
    match "modelopt" if method.startswith("modelopt") else method:
        case "modelopt":
            return _modelopt(declared, half)
        case "fp8":
            scheme = Scheme("fp8", "fp8", "block" if declared.get("weight_block_size") else "")
            return [scheme, *(_modelopt(declared, half) if "quantized_layers" in declared else ())]
        case "fbgemm-fp8":
            flag = "allow-deprecated-quantization"
            why = f"vLLM has deprecated fbgemm_fp8. Set `{flag}: true` in engine.args, or use another export"
            return [Scheme("fp8", "fp8", min_sm=80, refusal=why, unless=flag)]
        case "compressed-tensors":
            groups = (declared.get("config_groups") or {}).values()
            # With no groups only the cache is quantized, or the weights are sparse.
            return [_group(group, half) for group in groups] or [Scheme(half, half)]
        case "quark":
            layers = [
                declared.get("global_quant_config"),
                *(declared.get("layer_quant_config") or {}).values(),
            ]
            return [_quark(layer, half) for layer in layers if layer and layer.get("weight")]
        case "mxfp4":
            return [Scheme("mxfp4", "bf16", min_sm=80)]
        case "awq":
            return [Scheme(f"int{bits}", half, refusal="" if bits == 4 else "vLLM runs only 4-bit AWQ")]
        case "gptq":
            return [Scheme(f"int{bits}", half, refusal=_gptq_refusal(declared))]
        case "bitsandbytes":
            why = "bitsandbytes needs vllm-bnb-plugin. With that installed, set `quantization` in engine.args"
            weights = "int4" if declared.get("load_in_4bit") else "int8"
            return [Scheme(weights, half, refusal=why, unless="quantization")]
    return []


def _modelopt(declared: Config, half: str) -> list[Scheme]:
    by_algorithm = {
        "NVFP4": Scheme("nvfp4", "nvfp4"),
        "W4A16_NVFP4": Scheme("nvfp4", half),
        "FP8": Scheme("fp8", "fp8", min_sm=80),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "fp8", min_sm=80),
        "FP8_PB_WO": Scheme("fp8", "fp8", "block", min_sm=80),
        "FP8_BLOCK_SCALES": Scheme("fp8", "fp8", "block", min_sm=80),
        "W8A16_FP8": Scheme("fp8", half, min_sm=80),
        "MXFP8": Scheme("fp8", "fp8", "mx", min_sm=80),
        "INT8_PB_WO": Scheme("int8", half),
    }
    algorithm = str(declared.get("quant_algo")).upper()
    if algorithm != "MIXED_PRECISION":
        return [by_algorithm.get(algorithm) or unknown(f"ModelOpt {algorithm}")]
    names = sorted({str(layer.get("quant_algo")).upper() for layer in declared["quantized_layers"].values()})
    return [replace(by_algorithm.get(name) or unknown(f"ModelOpt {name}"), min_sm=75) for name in names]


def _number_type(spec: Config | None, half: str) -> str:
    if not spec:
        return half
    match spec.get("type", "int"), spec.get("num_bits", 8), spec.get("group_size"):
        case "float", 4, 16:
            return "nvfp4"
        case "float", 4, 32:
            return "mxfp4"
        case "float", 8, _:
            return "fp8"
        case "int", 4 | 8 as bits, _:
            return f"int{bits}"
    return UNKNOWN


def _group(group: Config, half: str) -> Scheme:
    spec = group.get("weights") or {}
    weights, activations = _number_type(spec, half), _number_type(group.get("input_activations"), half)
    if UNKNOWN in (weights, activations):
        return unknown(f"compressed-tensors, {spec.get('num_bits')}-bit {spec.get('type')} weights")
    variant = "block" if spec.get("strategy") == "block" else "mx" if spec.get("group_size") == 32 else ""
    variant = variant if weights == "fp8" else ""
    return Scheme(weights, activations, variant, min_sm=80 if weights == "mxfp4" or variant == "mx" else 75)


def _quark(layer: Config, half: str) -> Scheme:
    def number_type(spec: Any) -> str:
        # NVFP4 is written as two stages: the values, then their scales.
        spec = spec[0] if isinstance(spec, list) else spec
        if not spec:
            return half
        if spec.get("dtype") == "fp4":
            return "nvfp4" if spec.get("group_size") == 16 else "mxfp4"
        return {"fp8_e4m3": "fp8", "int8": "int8", "int4": "int4", "uint4": "int4"}.get(spec["dtype"], UNKNOWN)

    weights, activations = number_type(layer["weight"]), number_type(layer.get("input_tensors"))
    if UNKNOWN in (weights, activations):
        return unknown("Quark")
    return Scheme(weights, activations, "emulated" * (weights == "mxfp4"), 89 if weights == "fp8" else 75)


def _gptq_refusal(declared: Config) -> str:
    if declared.get("bits") not in (4, 8):
        return "vLLM runs only 4-bit and 8-bit GPTQ"
    if declared.get("desc_act") and declared.get("group_size", -1) != -1:
        return "vLLM has dropped grouped GPTQ with desc_act. Use an export with desc_act=false"
    if not declared.get("sym", True):
        return "vLLM runs only symmetric GPTQ. Use an export with sym=true"
    return ""


def _skips_attention(declared: Config) -> bool:
    keys = ("ignore", "exclude_modules", "modules_to_not_convert")
    patterns = [str(pattern) for key in keys for pattern in declared.get(key) or ()]
    return any("attn" in pattern and "*" in pattern and "vis" not in pattern for pattern in patterns)
