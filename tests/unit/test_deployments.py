"""Every shipped config, planned on its fleet file."""

import json

import pytest

from support.commands import mixfleet
from support.hub import Hub
from support.models import ADA, BLACKWELL, ROOT

DEPLOYMENTS = ROOT / "deployments"
RTX_3090, RTX_5090 = "ampere-rtx-3090", "blackwell-rtx-5090"


def decoder(architecture, family, *, layers, hidden, heads, kv_heads, ffn, vocab, context, **more):
    return {
        "architectures": [architecture],
        "model_type": family,
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
    } | more


def large_encoder(architecture, family, *, vocab, context):
    shape = {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    named = {"architectures": [architecture], "model_type": family, "torch_dtype": "float32"}
    return named | shape | {"vocab_size": vocab, "max_position_embeddings": context}


def repository(config, modelopt=None):
    """With no weight files, sizes are estimated from the dimensions."""
    files = {"config.json": config}
    if modelopt:
        files["hf_quant_config.json"] = {"quantization": {"quant_algo": modelopt, "kv_cache_quant_algo": "FP8"}}
    return {name: json.dumps(document).encode() for name, document in files.items()}


LLAMA = {"architecture": "LlamaForCausalLM", "family": "llama", "kv_heads": 8, "vocab": 128_256, "context": 131_072}
LLAMA_8B = decoder(**LLAMA, layers=32, hidden=4096, heads=32, ffn=14_336)
LLAMA_70B = decoder(**LLAMA, layers=80, hidden=8192, heads=64, ffn=28_672)
QWEN = {"hidden": 4096, "ffn": 12_288, "context": 40_960, "head_dim": 128}
QWEN_8B = decoder("Qwen3ForCausalLM", "qwen3", **QWEN, layers=36, heads=32, kv_heads=8, vocab=151_665)
QWEN_235B = decoder("Qwen3MoeForCausalLM", "qwen3_moe", **QWEN, layers=94, heads=64, kv_heads=4, vocab=151_936)
QWEN_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
SMOL = decoder(
    "LlamaForCausalLM", "llama", layers=30, hidden=576, heads=9, kv_heads=3, ffn=1536, vocab=49_152, context=8192
)
WHISPER = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "torch_dtype": "float16",
    "d_model": 1280,
    "num_hidden_layers": 32,
    "encoder_layers": 32,
    "decoder_layers": 4,
    "decoder_attention_heads": 20,
    "decoder_ffn_dim": 5120,
    "max_target_positions": 448,
    "vocab_size": 51_866,
}
REPOSITORIES = {
    "nvidia/Qwen3-235B-A22B-NVFP4": repository(QWEN_235B, "NVFP4"),
    "nvidia/Llama-3.1-70B-Instruct-FP8": repository(LLAMA_70B, "FP8"),
    "nvidia/Llama-3.1-8B-Instruct-FP8": repository(LLAMA_8B, "FP8"),
    "nvidia/Llama-3.1-8B-Instruct-NVFP4": repository(LLAMA_8B, "NVFP4"),
    "Qwen/Qwen3-Embedding-8B": repository(QWEN_8B),
    "HuggingFaceTB/SmolLM2-135M-Instruct": repository(SMOL | {"tie_word_embeddings": True}),
    "BAAI/bge-large-en": repository(large_encoder("BertModel", "bert", vocab=30_522, context=512)),
    "BAAI/bge-reranker-v2-m3": repository(
        large_encoder("XLMRobertaForSequenceClassification", "xlm-roberta", vocab=250_002, context=8194)
    ),
    "openai/whisper-large-v3-turbo": repository(WHISPER),
}

# For each config, its fleet file and its placements: model, format, pool, cards for a replica, replicas.
PLANS = {
    "laptop.yaml": ("laptop.yaml", {("chat", "bf16", "cpu", 0, 1)}),
    "two-formats.yaml": ("reference.yaml", {("chat", "nvfp4", BLACKWELL, 1, 1), ("chat", "fp8", ADA, 1, 1)}),
    "workstation.yaml": (
        "workstation.yaml",
        {
            ("chat", "nvfp4", RTX_5090, 1, 1),
            ("embed", "fp32", RTX_3090, 0.25, 1),
            ("rerank", "fp32", RTX_3090, 0.25, 1),
            ("speech", "fp16", RTX_3090, 0.5, 1),
        },
    ),
    "reference.yaml": (
        "reference.yaml",
        {
            ("large", "nvfp4", BLACKWELL, 4, 1),
            ("chat", "fp8", ADA, 2, 2),
            ("embed", "bf16", ADA, 1, 1),
            ("rerank", "fp32", ADA, 0.5, 1),
            ("speech", "fp16", ADA, 0.5, 1),
        },
    ),
}


@pytest.fixture(scope="module")
def hub_env(tmp_path_factory):
    hub = Hub(REPOSITORIES)
    yield hub.env(tmp_path_factory.mktemp("hub"))
    hub.close()


@pytest.mark.parametrize("config", sorted({*PLANS, *(path.name for path in DEPLOYMENTS.glob("*.yaml"))}))
def test_a_shipped_config_runs_natively_on_its_fleet(config, hub_env):
    fleet, expected = PLANS[config]
    result = mixfleet("plan", DEPLOYMENTS / config, "--fleet", DEPLOYMENTS / "fleets" / fleet, "--json", env=hub_env)
    assert result.returncode == 0, result.stdout + result.stderr
    plan = json.loads(result.stdout)
    assert plan["problems"] == []
    assert [warning for warning in plan["warnings"] if "the loss of one host" not in warning] == []
    assert {(p["model"], p["format"], p["pool"], p["gpus"], p["replicas"]) for p in plan["placements"]} == expected
    assert {p["support"] for p in plan["placements"]} == {"native"}
