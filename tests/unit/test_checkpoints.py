import csv
import json
import struct
import sys
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.download import download
from mixfleet.errors import ConfigError
from support.commands import assert_refused, mixfleet, run
from support.hub import COMMIT, Hub
from support.models import QUANTIZATION, config_json, model_app, path_from, write_checkpoint, write_gguf

GIB = 1 << 30


def group(bits, kind, activations=True, **weights):
    spec = {"num_bits": bits, "type": kind, **weights}
    return {"weights": spec, "input_activations": spec if activations else None}


def compressed(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": {str(n): g for n, g in enumerate(groups)}}


def safetensors(dtype, size=64):
    header = json.dumps({"w": {"dtype": dtype, "shape": [size], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


def test_public_checkpoints_come_out_as_labelled():
    folder = path_from("MIXFLEET_TEST_DATA") / "checkpoints"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        read = read_checkpoint(str(folder / row["folder"]))
        assert (read.format.weights, read.format.activations) == (row["weights"], row["activations"]), row["folder"]
        assert row["kv_bytes_per_token_16bit"] in ("", str(read.cache.bytes_per_token)), row["folder"]


@pytest.mark.parametrize(
    ("name", "cache_gib", "tokens", "weights_gib"),
    [
        ("meta-llama--Meta-Llama-3.1-8B", 3.81, 31_232, 14.99),
        ("Qwen--Qwen3-8B", 58.14, 423_328, 15.27),
        ("Qwen--Qwen3-0.6B", 19.43, 181_936, 1.11),
    ],
)
def test_sizes_agree_with_published_start_up_logs(name, cache_gib, tokens, weights_gib):
    read = read_checkpoint(str(path_from("MIXFLEET_TEST_DATA") / "checkpoints" / name))
    assert cache_gib * GIB / read.cache.bytes_per_token == pytest.approx(tokens, rel=0.002)
    assert read.weight_bytes / GIB == pytest.approx(weights_gib, rel=0.005)


@pytest.mark.parametrize(
    ("quantization", "weights", "activations"),
    [
        (QUANTIZATION["mixed"], "mixed", "mixed"),
        ({"quant_method": "modelopt", "quant_algo": "w4a16_nvfp4"}, "nvfp4", "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "fp8", "fp8"),
        (compressed(group(4, "float", group_size=16)), "nvfp4", "nvfp4"),
        (compressed(group(4, "float", False, group_size=16)), "nvfp4", "bf16"),
        (compressed(group(8, "int")), "int8", "int8"),
        (compressed(group(4, "int", False, group_size=128)), "int4", "bf16"),
        ({"quant_method": "gptq", "bits": 8}, "int8", "bf16"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", "bf16"),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {key: {"dtype": "fp8_e4m3"} for key in ("weight", "input_tensors")},
            },
            "fp8",
            "fp8",
        ),
        ({"quant_method": "brand-new", "bits": 3}, "unknown", "unknown"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP3"}, "unknown", "unknown"),
        (compressed(group(8, "int"), group(3, "int")), "unknown", "unknown"),
        ({"group_size": 64, "bits": 4}, "unknown", "unknown"),
    ],
)
def test_the_format_comes_from_the_metadata(checkpoint, quantization, weights, activations):
    format = read_checkpoint(checkpoint(quantization_config=quantization)).format
    assert (format.weights, format.activations) == (weights, activations)


def test_an_undeclared_type_is_read_from_the_weights_header(checkpoint):
    folder = Path(checkpoint(dtype=None))
    for stored, weights in (("F16", "fp16"), ("F8_E4M3", "unknown")):
        (folder / "model.safetensors").write_bytes(safetensors(stored))
        assert read_checkpoint(str(folder)).format.weights == weights


def test_mistrals_params_win_when_its_weights_are_there(checkpoint):
    folder = Path(checkpoint())
    params = {"dim": 5120, "n_layers": 40, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128, "hidden_dim": 32768}
    (folder / "params.json").write_text(json.dumps(params | {"quantization": {"qformat_weight": "fp8_e4m3"}}))
    assert read_checkpoint(str(folder)).format.weights == "bf16"
    (folder / "consolidated.safetensors").write_bytes(safetensors("F8_E4M3"))
    read = read_checkpoint(str(folder))
    assert read.format.weights == "fp8"
    assert 28.20 * GIB / read.cache.bytes_per_token == pytest.approx(184_832, rel=0.001)


def test_cache_size_follows_the_kind_of_attention(checkpoint):
    def cache(**changes):
        return read_checkpoint(checkpoint(**changes)).cache

    full, tokens = cache(), 100_000
    assert full.bytes_per_card(tokens, tensor_parallel=16) == full.bytes_per_card(tokens) // 8
    latent = cache(kv_lora_rank=512, qk_rope_head_dim=64)
    assert latent.bytes_per_card(tokens, tensor_parallel=8) == tokens * 32 * 576 * 2
    sliding = cache(sliding_window=1024)
    assert sliding.bytes_per_card(tokens) == sliding.bytes_per_card(2 * tokens) < full.bytes_per_card(tokens)
    assert cache(sliding_window=1024, use_sliding_window=False) == full
    hybrid = cache(hybrid_override_pattern="M-M*" * 8, ssm_state_size=128, mamba_num_heads=64, mamba_head_dim=64)
    assert hybrid.bytes_per_token == full.bytes_per_token // 4
    assert hybrid.bytes_per_card(0) > 16 * 4096 * 128


def test_the_task_is_read_too(checkpoint):
    tasks = {
        "LlamaModel": "embed",
        "BertForSequenceClassification": "rerank",
        "WhisperForConditionalGeneration": "transcribe",
    }
    for architecture, task in (tasks | {"GPT2LMHeadModel": "generate"}).items():
        assert read_checkpoint(checkpoint(architectures=[architecture])).task == task
    Path(folder := checkpoint(), "modules.json").write_text("[]")
    assert read_checkpoint(folder).task == "embed"


def test_gguf_is_read_from_its_header_whatever_its_name(tmp_path):
    file = write_gguf(tmp_path / "model-F16.gguf")
    for source in (file, tmp_path):
        read = read_checkpoint(str(source))
        assert (read.format.name, read.format.weights, read.cache.bytes_per_token) == ("gguf", "int4", 131_072)
    write_gguf(tmp_path / "other.gguf", gguf.GGMLQuantizationType.Q8_0)
    with pytest.raises(ConfigError, match=r"model-F16\.gguf, other\.gguf"):
        read_checkpoint(str(tmp_path))


def test_a_missing_shard_is_named(checkpoint):
    folder = Path(checkpoint())
    (folder / "a.safetensors").write_bytes(safetensors("BF16"))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}')
    with pytest.raises(ConfigError, match=r"b\.safetensors"):
        read_checkpoint(str(folder))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["quant_method", "bits", "attention", "a"]), inner)
    ),
    max_leaves=6,
)
KEYS = [
    *config_json(),
    *("quantization_config", "text_config", "layer_types", "sliding_window", "block_configs", "rope_scaling"),
    *("kv_lora_rank", "num_experts", "compress_ratios", "linear_attn_config", "vision_config", "head_dim"),
]


@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_malformed_metadata_is_refused_and_never_crashes(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps(config_json() | changes))
    try:
        read = read_checkpoint(str(tmp_path))
    except ConfigError as error:
        assert str(tmp_path) in str(error)
    else:
        assert read.cache.bytes_per_token >= 0
        assert read.weight_bytes > 0


@given(st.integers(0, 400), st.binary(min_size=1, max_size=8), st.booleans())
def test_a_damaged_gguf_header_is_refused_and_never_crashes(tmp_path, at, damage, cut):
    whole = tmp_path / "whole.gguf"
    data = (whole if whole.exists() else write_gguf(whole)).read_bytes()
    (tmp_path / "damaged.gguf").write_bytes(data[:at] + damage + (b"" if cut else data[at + len(damage) :]))
    try:
        assert read_checkpoint(str(tmp_path / "damaged.gguf")).format.name == "gguf"
    except ConfigError as error:
        assert "damaged.gguf" in str(error)


@pytest.fixture
def hub(tmp_path):
    files = {"config.json": json.dumps(config_json(dtype=None)).encode(), "tokenizer.json": b"{}"}
    files |= {"model.safetensors": safetensors("BF16", 8 << 20), "pytorch_model.bin": b"x", "onnx/config.json": b"{}"}
    quantized = {"q4.gguf": write_gguf(tmp_path / "q4.gguf", padding=50_000).read_bytes(), "q8.gguf": b""}
    hub = Hub({"org/model-FP8": files, "org/gated": "GatedRepo", "org/gguf": quantized})
    yield hub
    hub.close()


def test_inspect_reads_the_hub_without_downloading_weights(hub, tmp_path):
    env = hub.env(tmp_path / "hf")
    facts = json.loads(mixfleet("inspect", "org/model-FP8", "--json", env=env).stdout)
    assert (facts["weights"], facts["commit"], facts["kv_bytes_per_token"]) == ("bf16", COMMIT, 131_072)
    assert json.loads(mixfleet("inspect", "org/gguf/q4.gguf", "--json", env=env).stdout)["weights"] == "int4"
    assert sum(hub.sent.values()) < 3 << 20
    assert_refused(mixfleet("inspect", "org/typo", env=env), "org/typo", "no such model")
    assert_refused(mixfleet("inspect", "org/gated", env=env), "gated", "HF_TOKEN")
    assert_refused(mixfleet("inspect", "org/model-FP8", "--revision", "v9", env=env), "no such revision")
    assert_refused(mixfleet("inspect", "org/other", env=env | {"HF_HUB_OFFLINE": "1"}), "cannot be reached")


def test_one_set_of_weights_is_downloaded_and_then_works_offline(hub, tmp_path):
    code = "from mixfleet.checkpoints import checkpoint as c, download as d\n"
    code += "print(d.download(c.read_checkpoint('org/model-FP8')))"
    for offline in "01":
        result = run(sys.executable, "-c", code, env=hub.env(tmp_path / "hf") | {"HF_HUB_OFFLINE": offline})
        folder = Path(result.stdout.strip())
        assert folder.name == COMMIT, result.stderr
        assert {file.name for file in folder.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}


def test_pull_here_readies_a_host_to_work_offline(hub, tmp_path):
    env, config = hub.env(tmp_path / "hf"), tmp_path / "config.yaml"
    config.write_text(json.dumps({"applications": [model_app("chat", "org/model-FP8")]}))
    unpulled = mixfleet("pull", config, "--here", env=env | {"HF_HUB_OFFLINE": "1"})
    assert_refused(unpulled, "not in the Hub cache")
    assert "--here" in mixfleet("pull", config, "--url", "127.0.0.1:9", env=env).stderr
    for offline in "01":
        paths = json.loads(mixfleet("pull", config, "--here", "--json", env=env | {"HF_HUB_OFFLINE": offline}).stdout)
        assert Path(paths["paths"]["org/model-FP8"], "model.safetensors").exists()


def test_a_hosts_copy_of_a_folder_must_be_whole(tmp_path):
    folder = Path(write_checkpoint(tmp_path / "model"))
    (folder / "model.safetensors").write_bytes(safetensors("BF16", 1000))
    read = read_checkpoint(str(folder))
    assert download(read) == folder
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="has 9 bytes of weights"):
        download(read)
