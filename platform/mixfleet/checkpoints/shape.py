"""A model's dimensions, under one set of names."""

from typing import Any

from mixfleet.checkpoints.formats import Config
from mixfleet.errors import ConfigError

# Each dimension, and what other families and Mistral's params.json call it.
_ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "decoder_layers"),
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "decoder_attention_heads"),
    "num_key_value_heads": (
        *("n_kv_heads", "n_head_kv", "num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    ),
    "head_dim": ("hidden_size_per_head", "attention_head_dim", "kv_channels", "d_kv"),
    "intermediate_size": ("hidden_dim", "n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim", "d_ff"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k"),
    "moe_intermediate_size": ("expert_intermediate_size", "expert_hidden_dim"),
    "num_shared_experts": ("n_shared_experts", "moe_num_shared_experts"),
    "tie_word_embeddings": ("tied_embeddings",),
}

_SEVEN_B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 32000}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
# A saved config may leave out whatever equals these defaults of transformers.
_DEFAULTS: dict[str, Config] = {
    "llama": _SEVEN_B | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _SEVEN_B | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2, "vocab_size": 256000},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "cohere2": {"sliding_window_pattern": 4},
}
_MAX_LAYERS = 4096


class Shape:
    """The language model's part of a config. A dimension that it lacks reads as 0."""

    def __init__(self, config: Config) -> None:
        nested = config.get("thinker_config") or config
        text: Config = next((nested[k] for k in ("text_config", "llm_config", "language_config") if nested.get(k)), {})
        given = config | text | (config.get("moe") or {})
        renamed = {
            name: given[alias]
            for name, aliases in _ALIASES.items()
            for alias in (*reversed(aliases), name)
            if given.get(alias) is not None
        }
        if given.get("decoder_layers"):
            renamed["num_hidden_layers"] = given["decoder_layers"]  # Whisper's own is its encoder's.
        self.family = str(given.get("model_type", ""))
        self._values = _DEFAULTS.get(self.family, {}) | given | renamed
        self.layers, self.hidden = self["num_hidden_layers"], self["hidden_size"]
        if not 0 < self.layers <= _MAX_LAYERS or not self.hidden:
            raise ConfigError("its config gives no usable layer count and hidden size. Is it a language model?")
        self.heads = self["num_attention_heads"]
        self.head_dim = self["head_dim"] or (self.hidden // self.heads if self.heads else 0)
        one_kv_head = self.get("multi_query") and not self.get("new_decoder_architecture")
        self.kv_heads = 1 if one_kv_head else self["num_key_value_heads"] or self.heads

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def __getitem__(self, name: str) -> int:
        value = self._values.get(name) or 0
        # A few families give one value for each layer.
        value = int(max(value) if isinstance(value, list) else value)
        if not 0 <= value < 1 << 40:
            raise ConfigError(f"its config has {name} = {value}, which cannot be right.")
        return value

    @property
    def is_encoder(self) -> bool:
        return (
            "bert" in self.family
            or self.family in ("mpnet", "electra")
            or (self.get("type_vocab_size") is not None and not self.get("is_decoder"))
            or self.get("use_bidirectional_attention") is True
            or self.get("is_causal") is False
        )

    @property
    def max_context(self) -> int | None:
        """None where the config gives no limit."""
        rope = self.get("rope_scaling") or self.get("rope_parameters") or {}
        length = self["max_position_embeddings"]
        if "roberta" in self.family and length and self.get("position_embedding_type") in (None, "absolute"):
            length -= 2  # Its positions start after the padding token's.
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "yarn":
            length = int(rope.get("original_max_position_embeddings", length) * rope.get("factor", 1))
        elif kind in ("linear", "dynamic") and "gemma3" not in self.family:
            length = int(length * rope.get("factor", 1))
        return length or None
