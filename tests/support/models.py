"""Small checkpoints, fleets and configs, made up for tests."""

import json
import os
from pathlib import Path

import gguf
import numpy
import pytest

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.config.model import ModelArgs
from mixfleet.hardware.fleet_file import parse_fleet
from mixfleet.hardware.pools import nodes_of
from mixfleet.scheduling.fit import fit_model
from mixfleet.scheduling.fleet import fleet_of

ROOT = Path(__file__).parents[2]
FAKES = ROOT / "tests/fakes"
ADA, BLACKWELL = "ada-l40s", "blackwell-rtx-pro-6000"
PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell Server Edition"

QUANTIZATION = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "block-fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "awq": {"quant_method": "awq", "bits": 4},
    "mixed": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}},
    },
}
SIZES = {"1b": (2048, 16, 8192), "8b": (4096, 32, 14336), "70b": (8192, 80, 28672)}


def config_json(size="8b", **changes):
    hidden, layers, intermediate = SIZES[size]
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": intermediate,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 8,
        "vocab_size": 128_000,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": False,
    } | changes


def write_checkpoint(folder, format="bf16", size="8b", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = config_json(size, **{"quantization_config": QUANTIZATION[format]} | changes)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_gguf(path, kind=gguf.GGMLQuantizationType.Q4_0, padding=0):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(32)
    writer.add_embedding_length(4096)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_context_length(8192)
    writer.add_token_list([str(n) for n in range(5000)])
    values = numpy.ones((64 + padding, 256), numpy.float32)
    writer.add_tensor("blk.0.attn_q.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.add_tensor("token_embd.weight", numpy.ones((512, 256), numpy.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def fleet(*hosts, described=False):
    """Each host is a card's name and a count."""
    entries = [{"name": f"h{n}", "gpus": [{"name": name, "count": count}]} for n, (name, count) in enumerate(hosts)]
    return fleet_of(node for host in parse_fleet({"hosts": entries}, "") for node in nodes_of(host, described))


def reference_fleet(described=False):
    return fleet(("L40S", 4), ("L40S", 4), (PRO_6000, 4), described=described)


def fit(sites, *checkpoints, name="chat", **args):
    parsed = ModelArgs.parse({"name": name, "checkpoints": checkpoints, **args}, name)
    return fit_model(parsed, [read_checkpoint(entry.source) for entry in parsed.checkpoints], sites)


def model_app(name, *checkpoints, settings=None, **args):
    app = {"name": name, "route_prefix": None, "import_path": "mixfleet:model"}
    app["args"] = {"name": name, "checkpoints": list(checkpoints), **args}
    return app | ({"deployments": [{"name": "model", "user_config": settings}]} if settings else {})


def path_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).absolute()


def nvml_card(name, uuid, **changes):
    sm, memory_mib = {"NVIDIA L40S": (89, 46068), PRO_6000: (120, 97887)}.get(name, (None, None))
    return {"name": name, "uuid": uuid, "sm": sm, "memory_mib": memory_mib} | changes


def fake_nvml(folder, *cards, driver="595.91.07", **host):
    """The environment in which mixfleet sees these cards."""
    (folder / "nvml.json").write_text(json.dumps({"driver": driver, "cards": cards, **host}))
    return {"FAKE_NVML": str(folder / "nvml.json"), "PYTHONPATH": str(FAKES)}
