"""Count a model's parameters from its dimensions, for when its weight files are not there to measure."""

from dataclasses import dataclass

from mixfleet.checkpoints.cache import layer_kinds
from mixfleet.checkpoints.formats import BITS, PLAIN, Config, Format
from mixfleet.checkpoints.shape import Shape

# Their feed-forward layers have two matrices; the gated kind has three.
_UNGATED = (
    "gpt2",
    "gptj",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "phi",
    "starcoder2",
    "whisper",
)


@dataclass(frozen=True)
class Parameters:
    unquantized: int
    attention: int
    feed_forward: int
    idle: int
    """Those of the experts that a token does not visit."""

    @property
    def total(self) -> int:
        return self.unquantized + self.attention + self.feed_forward

    @property
    def active(self) -> int:
        return self.total - self.idle

    def bytes_in(self, format: Format) -> int:
        """Where formats are mixed, the narrowest is taken to be the feed-forward layers'."""
        bits = [BITS.get(scheme.weights, 16) for scheme in format.schemes]
        plain = max(bits) if format.weights in PLAIN else 16
        attention = plain if format.plain_attention and len(bits) == 1 else max(bits)
        return int(self.unquantized * plain + self.attention * attention + self.feed_forward * min(bits)) // 8


def count_parameters(config: Config, shape: Shape) -> Parameters:
    tied = shape.is_encoder or shape.get("tie_word_embeddings") is not False
    embeddings = shape["vocab_size"] * shape.hidden * (1 if tied else 2)
    kinds = layer_kinds(shape)
    attention = (shape.layers - kinds.count("none") - kinds.count("recurrent")) * _attention(shape)
    attention += (kinds.count("recurrent") + kinds.count("both")) * _recurrent(shape)
    return Parameters(embeddings + _encoders(config), attention, *_feed_forward(shape))


def _attention(shape: Shape) -> int:
    hidden, heads = shape.hidden, shape.heads
    if rank := shape["kv_lora_rank"]:
        query, low = heads * (shape["qk_nope_head_dim"] + shape["qk_rope_head_dim"]), shape["q_lora_rank"]
        expanded = rank * heads * (shape["qk_nope_head_dim"] + shape["v_head_dim"])
        queries = low * (hidden + query) if low else hidden * query
        return queries + hidden * rank + expanded + heads * shape["v_head_dim"] * hidden
    if shape["o_lora_rank"]:
        width = heads * shape.head_dim
        return (shape["q_lora_rank"] + shape["o_lora_rank"]) * width + shape["o_groups"] * shape["o_lora_rank"] * hidden
    blocks = [(block.get("attention") or {}).get("n_heads_in_group") for block in shape.get("block_configs") or ()]
    kv_heads = heads // max(filter(None, blocks)) if any(blocks) else shape.kv_heads
    return hidden * shape.head_dim * (heads * (3 if shape.get("attn_output_gate") else 2) + 2 * kv_heads)


def _recurrent(shape: Shape) -> int:
    keys = shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
    values = shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
    return shape.hidden * (2 * keys + 3 * values or 6 * shape.hidden)


def _feed_forward(shape: Shape) -> tuple[int, int]:
    hidden = shape.hidden
    matrices = 2 if shape.is_encoder or shape.family in _UNGATED else 3
    if blocks := shape.get("block_configs"):
        multiples = sum((block.get("ffn") or {}).get("ffn_mult") or 0 for block in blocks)
        if multiples:
            return int(2 * multiples * hidden * hidden), 0
    dense = matrices * hidden * (shape["intermediate_size"] or 4 * hidden)
    experts = shape["num_experts"]
    if experts < 2:
        return shape.layers * dense, 0
    width = shape["moe_intermediate_size"] or shape["intermediate_size"]
    expert = matrices * (shape["routed_expert_hidden_size"] or hidden) * width
    shared = matrices * hidden * (shape["shared_expert_intermediate_size"] or shape["num_shared_experts"] * width)
    step = shape["decoder_sparse_step"] or shape["interleave_moe_layer_step"] or shape["expert_layer_period"] or 1
    sparse = max(0, shape.layers - shape["first_k_dense_replace"]) // step
    total = sparse * (experts * expert + shared) + (shape.layers - sparse) * dense
    return total, sparse * max(0, experts - (shape["num_experts_per_tok"] or experts)) * expert


def _encoders(config: Config) -> int:
    """Vision and audio towers."""
    total = 12 * (config.get("encoder_layers") or 0) * (config.get("d_model") or 0) ** 2
    for tower in (config.get("vision_config") or {}, config.get("audio_config") or {}):
        layers = tower.get("num_hidden_layers") or tower.get("depth") or 0
        if isinstance(hidden := tower.get("embed_dim") or tower.get("hidden_size"), int):
            total += 12 * layers * hidden**2
    return int(total)
