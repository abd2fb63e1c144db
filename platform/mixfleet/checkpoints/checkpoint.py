"""Everything that placement needs to know about a checkpoint."""

import json
import re
import struct
from collections import Counter
from dataclasses import dataclass

from mixfleet.checkpoints.cache import Cache, read_cache
from mixfleet.checkpoints.files import MAX_JSON_BYTES, Folder, Location, explained, locate
from mixfleet.checkpoints.formats import Config, Format, declared_dtype, declared_quantization, read_format
from mixfleet.checkpoints.gguf import read_gguf
from mixfleet.checkpoints.parameters import count_parameters
from mixfleet.checkpoints.shape import Shape
from mixfleet.config.model import Task
from mixfleet.errors import ConfigError

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_SPEECH = ("Whisper", "Voxtral", "ASR", "Asr", "Speech")
_RANK_POOLING = 4


@dataclass(frozen=True)
class Checkpoint:
    source: str
    location: Location
    format: Format
    task: Task
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    max_context: int | None
    cache: Cache
    parameters: int
    active_parameters: int
    weight_bytes: int
    weight_files: tuple[str, ...]
    """Empty where only the metadata is there, and `weight_bytes` is an estimate."""


def read_checkpoint(source: str, revision: str | None = None) -> Checkpoint:
    with explained(source):
        files, gguf = locate(source, revision)
        try:
            return _read(source, files, gguf)
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError) as error:
            # The metadata is a stranger's, and any value in it may have any type.
            raise ConfigError(f"its metadata is malformed ({error!r:.100}). Download it again.") from None


def _read(source: str, files: Folder, gguf: str | None) -> Checkpoint:
    weights = _weight_files(files)
    described = files.sizes.keys() & {"config.json", "params.json"}
    if gguf or (not (described and weights) and any(name.lower().endswith(".gguf") for name in files.sizes)):
        weights = _gguf_files(source, files, gguf)
        with files.open(weights[0]) as file:
            header = read_gguf(file)
        config, format = header.config, header.format
    else:
        config = _config(files, mistral=any(name.startswith("consolidated") for name in weights))
        quantization = declared_quantization(config, files.read_json("hf_quant_config.json"))
        dtype = declared_dtype(config) or ("bf16" if quantization else _stored_dtype(files, weights))
        format = read_format(config, quantization, dtype)
    shape = Shape(config)
    parameters = count_parameters(config, shape)
    return Checkpoint(
        source=source,
        location=files.location,
        format=format,
        task=_task(config, shape, files),
        family=shape.family,
        layers=shape.layers,
        hidden=shape.hidden,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        max_context=shape.max_context,
        cache=read_cache(shape),
        parameters=parameters.total,
        active_parameters=parameters.active,
        weight_bytes=sum(files.sizes[name] for name in weights) or parameters.bytes_in(format),
        weight_files=weights,
    )


def _weight_files(files: Folder) -> tuple[str, ...]:
    """One whole set of weights. Repositories often hold several."""
    names = sorted(name for name in files.sizes if "/" not in name)
    tensors = [name for name in names if name.endswith(".safetensors")]
    mistral = [name for name in tensors if name.startswith("consolidated")]
    if mistral and "params.json" in names:
        return tuple(mistral)
    if tensors and (index := files.read_json("model.safetensors.index.json")):
        listed = sorted(set(index["weight_map"].values()))
        if missing := [name for name in listed if name not in files.sizes]:
            raise ConfigError(f"{missing[0]} is listed in its index but is not there. Download it again.")
        return tuple(listed)
    if "model.safetensors" in tensors:
        return ("model.safetensors",)
    return tuple(tensors or (name for name in names if re.fullmatch(r"pytorch_model[-\dof]*\.bin", name)))


def _gguf_files(source: str, files: Folder, wanted: str | None) -> tuple[str, ...]:
    names = sorted(name for name in files.sizes if name.lower().endswith(".gguf"))
    models = sorted({_SHARD.sub("", name) for name in names if "mmproj" not in name})
    if wanted not in names and (wanted or len(models) != 1):
        folder, listed = source.removesuffix(f"/{wanted}"), ", ".join(names[:12]) or "it has none"
        raise ConfigError(f"name one of its GGUF files, as in {folder}/FILE: {listed}.")
    model = _SHARD.sub("", wanted) if wanted else models[0]
    return tuple(name for name in names if _SHARD.sub("", name) == model)


def _config(files: Folder, mistral: bool) -> Config:
    if not (mistral and "params.json" in files.sizes) and (config := files.read_json("config.json")) is not None:
        return config
    params = files.read_json("params.json")
    if params is None:
        raise ConfigError("it has no config.json, params.json or .gguf file. Name the checkpoint's own folder.")
    quantization = params.pop("quantization", None)
    if quantization and quantization.get("qformat_weight") == "fp8_e4m3":
        block = quantization.get("qscheme_weight") == "BLOCK"
        quantization = {"quant_method": "fp8", "weight_block_size": block}
    defaults = {"tied_embeddings": False, "max_position_embeddings": params.get("max_seq_len", 128_000)}
    return defaults | {"quantization_config": quantization} | params


def _stored_dtype(files: Folder, weights: tuple[str, ...]) -> str:
    """The type of most of the first safetensors file. vLLM too assumes 32 bits where there is none."""
    if not weights or not weights[0].endswith(".safetensors"):
        return "bf16" if "config.json" not in files.sizes else "fp32"
    with files.open(weights[0]) as file:
        (size,) = struct.unpack("<Q", file.read(8).ljust(8))
        header = json.loads(file.read(min(size, MAX_JSON_BYTES, files.sizes[weights[0]])))
    header.pop("__metadata__", None)
    stored: Counter[str] = Counter()
    for tensor in header.values():
        stored[tensor["dtype"]] += tensor["data_offsets"][1] - tensor["data_offsets"][0]
    dtype = stored.most_common(1)[0][0]
    return {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}.get(dtype, f"undeclared {dtype} tensors")


def _task(config: Config, shape: Shape, files: Folder) -> Task:
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith(("ForSequenceClassification", "ForRanking")):
        return "rerank"
    if pooling := config.get("pooling_type"):
        return "rerank" if pooling == _RANK_POOLING else "embed"
    if any(word in architecture for word in _SPEECH):
        return "transcribe"
    headless = architecture.endswith("Model") and not architecture.endswith(("LMHeadModel", "ChatModel", "GLMModel"))
    # modules.json marks a sentence-transformers model, whose config may look like a chat model's.
    return "embed" if headless or shape.is_encoder or "modules.json" in files.sizes else "generate"
