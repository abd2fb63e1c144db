"""How much cache a request needs, for each kind of attention."""

import math
from collections import Counter
from dataclasses import dataclass

from mixfleet.checkpoints.shape import Shape

# A sliding layer also holds the tokens in flight: two batches of vLLM's largest default size.
_IN_FLIGHT_TOKENS = 2 * 8192
# Prefix caching keeps a second copy of a request's recurrent state, which may be 32-bit.
_STATE_BYTES = 2 * 4


@dataclass(frozen=True)
class Attention:
    """One layer's cache. Tensor parallelism divides the heads, so one head is copied to every card."""

    heads: int
    elements_per_head: int
    window: int | None = None


@dataclass(frozen=True)
class Cache:
    layers: tuple[tuple[Attention, int], ...] = ()
    state_elements: int = 0

    @property
    def bytes_per_token(self) -> int:
        """For the whole model with a 16-bit cache, while the token is inside every window."""
        return sum(2 * count * layer.heads * layer.elements_per_head for layer, count in self.layers)

    def bytes_per_card(self, tokens: int, tensor_parallel: int = 1, element_bytes: int = 2) -> int:
        """What one request of `tokens` tokens takes on each card."""
        elements = sum(
            count
            * math.ceil(layer.heads / tensor_parallel)
            * layer.elements_per_head
            * (tokens if layer.window is None else min(tokens, layer.window + _IN_FLIGHT_TOKENS))
            for layer, count in self.layers
        )
        return elements * element_bytes + self.state_elements * _STATE_BYTES // tensor_parallel


def read_cache(shape: Shape) -> Cache:
    if shape.is_encoder:
        return Cache()
    layers: Counter[Attention] = Counter()
    state = 0
    for index, kind in enumerate(layer_kinds(shape)):
        if kind in ("full", "sliding", "both"):
            layers.update(_attention(shape, index, kind == "sliding"))
        if kind in ("recurrent", "both"):
            state += _state_elements(shape)
    return Cache(tuple(layers.items()), state)


def layer_kinds(shape: Shape) -> list[str]:
    """Each layer that holds a cache of its own, as `full`, `sliding`, `recurrent`, `both` or `none`."""
    indices = range(shape.layers - shape["num_kv_shared_layers"])
    if names := shape.get("layer_types") or shape.get("layers_block_type"):
        return [_kind(names[index % len(names)]) for index in indices]
    if pattern := shape.get("hybrid_override_pattern"):
        return [{"*": "full", "M": "recurrent"}.get(letter, "none") for letter in pattern]
    if blocks := shape.get("block_configs"):
        attention = [block.get("attention") or {} for block in blocks]
        return ["full" if part.get("n_heads_in_group") and not part.get("no_op") else "none" for part in attention]
    if linear := shape.get("linear_attn_config"):
        return ["full" if index + 1 in linear["full_attn_layers"] else "recurrent" for index in indices]
    if period := shape["full_attention_interval"] or shape["attn_layer_period"]:
        offset = shape["attn_layer_offset"] if shape["attn_layer_period"] else period - 1
        return ["full" if index % period == offset else "recurrent" for index in indices]
    if not shape.heads or shape.family.startswith("mamba"):
        return ["recurrent" for _ in indices]
    if shape["mamba_d_state"]:
        return ["both" for _ in indices]
    if isinstance(windows := shape.get("sliding_window"), list):
        return ["sliding" if windows[index % len(windows)] else "full" for index in indices]
    if not windows or shape.get("use_sliding_window") is False:
        return ["full" for _ in indices]
    period = shape["sliding_window_pattern"]
    full = [index < shape["max_window_layers"] or (period and (index + 1) % period == 0) for index in indices]
    return ["full" if is_full else "sliding" for is_full in full]


def _kind(name: str) -> str:
    if "sliding" in name:
        return "sliding"
    if any(word in name for word in ("linear", "mamba", "conv")):
        return "recurrent"
    return "none" if name in ("mlp", "moe") else "full"


def _attention(shape: Shape, index: int, sliding: bool) -> list[Attention]:
    window = _window(shape) if sliding else None
    if ratios := shape.get("compress_ratios"):
        # Recent tokens are kept whole, and older ones merged `ratio` to one.
        older = [Attention(1, math.ceil(shape.head_dim / ratios[index]))] if ratios[index] else []
        return [Attention(1, shape.head_dim, _window(shape)), *older]
    if rank := shape["kv_lora_rank"]:
        # A sparse model's indexer keeps 8-bit keys and a 32-bit scale.
        indexer = (shape["index_head_dim"] + 4) // 2 if shape["index_head_dim"] else 0
        return [Attention(1, rank + shape["qk_rope_head_dim"] + indexer, window)]
    heads, head_dim = shape.kv_heads, shape.head_dim
    if blocks := shape.get("block_configs"):
        heads = shape.heads // blocks[index]["attention"]["n_heads_in_group"]
    if not sliding:
        heads, head_dim = shape["num_global_key_value_heads"] or heads, shape["global_head_dim"] or head_dim
    return [Attention(heads, head_dim + (shape["v_head_dim"] or head_dim), window)]


def _window(shape: Shape) -> int | None:
    window = shape.get("sliding_window")
    return int((max(size or 0 for size in window) if isinstance(window, list) else window) or 0) or None


def _state_elements(shape: Shape) -> int:
    if linear := shape.get("linear_attn_config"):
        width = linear["num_heads"] * linear["head_dim"]
        return int(3 * width * (linear["short_conv_kernel_size"] - 1) + width * linear["head_dim"])
    if key_dim := shape["linear_key_head_dim"]:
        values = shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
        convolved = 2 * shape["linear_num_key_heads"] * key_dim + values
        return convolved * (shape["linear_conv_kernel_dim"] - 1) + values * key_dim
    size = shape["ssm_state_size"] or shape["mamba_d_state"] or shape["state_size"]
    expanded = (shape["mamba_expand"] or shape["expand"] or 2) * shape.hidden
    inner = shape["mamba_num_heads"] * shape["mamba_head_dim"] or expanded
    groups = shape["n_groups"] or shape["mamba_n_groups"]
    kernel = shape["conv_kernel"] or shape["mamba_d_conv"] or 4
    return (inner + 2 * groups * size) * (kernel - 1) + inner * size
