"""Read the head of a GGUF file: its settings and the sizes of its tensors."""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from typing import IO, Any

from mixfleet.checkpoints.formats import Config, Format, Scheme, unknown
from mixfleet.errors import ConfigError

MAX_HEADER_BYTES = 64 << 20

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 4096
# ggml's tensor types, by the width of one weight.
_TENSOR_TYPES = {
    "fp32": (0,),
    "fp16": (1,),
    "bf16": (30,),
    "mxfp4": (39,),
    "nvfp4": (40,),
    "int8": (8, 9, 15),
    "int6": (14,),
    "int5": (6, 7, 13),
    "int4": (2, 3, 12, 20, 23),
    "int3": (11, 18, 21),
    "int2": (10, 16, 17, 19, 22, 29, 34, 35),
}
_DIMENSIONS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.causal": "is_causal",
    "rope.dimension_count": "qk_rope_head_dim",
    "pooling_type": "pooling_type",
}


@dataclass(frozen=True)
class Gguf:
    config: Config
    """The dimensions, under the names that config.json uses."""
    format: Format


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._left = MAX_HEADER_BYTES

    def take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0 or len(data := self._file.read(size)) < size:
            raise ConfigError("its GGUF header is cut short or damaged. Download it again.")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind in _SCALARS and count > _LONGEST_KEPT_ARRAY:
            self.take(count * struct.calcsize(_SCALARS[kind]))
            return []
        return [self.value(kind) for _ in range(count)]


def read_gguf(file: IO[bytes]) -> Gguf:
    reader = _Reader(file)
    if reader.take(4) != b"GGUF" or reader.number("I") not in (2, 3):
        raise ConfigError("this is not a GGUF file of version 2 or 3. Download it again.")
    tensors, settings = reader.number("Q"), reader.number("Q")
    values = {reader.text(): reader.value(reader.number("I")) for _ in range(settings)}
    elements: Counter[int] = Counter()
    for _ in range(tensors):
        name = reader.text()
        size = math.prod(reader.number("Q") for _ in range(reader.number("I")))
        kind, _offset = reader.number("I"), reader.number("Q")
        elements[kind] += size if name.startswith("blk.") else 1
    family = values["general.architecture"]
    config = {name: values[key] for end, name in _DIMENSIONS.items() if (key := f"{family}.{end}") in values}
    config["vocab_size"] = len(values.get("tokenizer.ggml.tokens", ()))
    config["num_key_value_heads"] = config.get("num_key_value_heads") or config.get("num_attention_heads")
    commonest = max(elements, key=lambda kind: elements[kind], default=None)
    weights = next((name for name, kinds in _TENSOR_TYPES.items() if commonest in kinds), None)
    scheme = Scheme(weights, "fp16") if weights else unknown(f"ggml type {commonest}")
    return Gguf(config | {"model_type": family}, Format((scheme,), "gguf"))
