import csv
import re

import pytest

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.formats import read_format
from mixfleet.errors import ConfigError
from mixfleet.hardware.pools import known_pools
from mixfleet.scheduling.support import support
from support.models import ADA, BLACKWELL, PRO_6000, ROOT, fit, fleet, path_from, reference_fleet

POOLS = {pool.name: pool for pool in known_pools()}


def pools_of(model):
    return [placement.pool.name for placement in model.placements]


def test_nvfp4_is_never_placed_on_ada_unless_fallback_is_allowed(checkpoint):
    model = fit(reference_fleet(), checkpoint("nvfp4"))
    assert pools_of(model) == [BLACKWELL]
    assert "needs FP4 cores, and ada-l40s (8.9) has none" in model.rejected[0].reason
    allowed = fit(reference_fleet(), checkpoint("nvfp4"), allow_fallback=True)
    assert [(p.pool.name, p.support.level) for p in allowed.placements] == [(BLACKWELL, "native"), (ADA, "fallback")]


def test_the_oldest_generation_that_is_native_comes_first(checkpoint):
    sites = fleet((PRO_6000, 1), ("H100", 1), ("L40S", 1), ("A100-SXM4-80GB", 1), ("P40", 1))
    assert pools_of(fit(sites, checkpoint("fp8"))) == [ADA, "hopper-h100", BLACKWELL]
    assert pools_of(fit(sites, checkpoint("bf16")))[0] == "ampere-a100-80gb"


def test_block_fp8_prefers_a_pool_where_it_is_native_by_default(checkpoint):
    first, second = fit(reference_fleet(), checkpoint("block-fp8")).placements
    assert (first.pool.name, first.caveat) == (BLACKWELL, None)
    assert second.support.needs_strict
    assert "weight-only on ada-l40s" in second.caveat


def test_a_mix_of_fp8_and_weight_only_fp4_needs_no_fp4_cores(checkpoint):
    best = fit(reference_fleet(), checkpoint("mixed")).placements[0]
    assert (best.pool.name, best.support.level) == (ADA, "weight-only")


def test_public_checkpoints_are_native_from_the_labelled_generation():
    folder = path_from("MIXFLEET_TEST_DATA") / "checkpoints"
    for row in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        format = read_checkpoint(str(folder / row["folder"])).format
        levels = {
            p.sm: support(format, p, "vllm", {"allow-deprecated-quantization"}).level for p in POOLS.values() if p.sm
        }
        assert min(sm for sm, level in levels.items() if level in ("native", "weight-only")) == int(
            row["native_from_sm"]
        ), row["folder"]


def test_the_table_in_the_docs_is_what_the_code_decides():
    def compressed(bits, kind):
        spec = {"num_bits": bits, "type": kind}
        return {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": {"weights": spec, "input_activations": spec}},
        }

    declared = {
        "FP16, FP32": (None, "fp16"),
        "BF16": (None, "bf16"),
        "FP8": ({"quant_method": "fp8"}, "bf16"),
        "FP8 in blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "bf16"),
        "NVFP4": ({"quant_algo": "NVFP4"}, "bf16"),
        "NVFP4, 16-bit compute": ({"quant_algo": "W4A16_NVFP4"}, "fp16"),
        "MXFP4 (gpt-oss)": ({"quant_method": "mxfp4"}, "bf16"),
        "INT8 (W8A8)": (compressed(8, "int"), "fp16"),
        "AWQ, GPTQ, W4A16": ({"quant_method": "awq", "bits": 4}, "fp16"),
    }
    cards = ["volta-v100-32gb", "turing-t4", "ampere-a10", ADA, "hopper-h100", BLACKWELL]
    text = (ROOT / "docs/formats.md").read_text()
    for name, (quantization, dtype) in declared.items():
        cells = re.search(rf"^\| {re.escape(name)} \|(.*)\|$", text, re.MULTILINE)[1].split("|")
        levels = [support(read_format({}, quantization, dtype), POOLS[card], "vllm").level for card in cards]
        assert [cell.strip(" ¹²³") for cell in cells] == levels, name


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        ({"quant_method": "gptq", "bits": 4, "desc_act": True, "group_size": 128}, "desc_act"),
        ({"quant_method": "gptq", "bits": 4, "sym": False}, "symmetric"),
        ({"quant_method": "awq", "bits": 3}, "4-bit"),
        ({"quant_method": "fbgemm_fp8"}, "allow-deprecated-quantization"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "vllm-bnb-plugin"),
        ({"quant_method": "novel"}, "unknown"),
    ],
)
def test_what_vllm_would_not_load_is_refused_with_the_reason(checkpoint, quantization, words):
    model = fit(reference_fleet(described=True), checkpoint(quantization_config=quantization), allow_fallback=True)
    assert not model.placements
    assert words in model.explain()


def test_a_replica_gets_the_fewest_cards_that_hold_it(checkpoint):
    model = fit(reference_fleet(), checkpoint("fp8", "70b"), context=16384)
    assert [(p.pool.name, p.gpus) for p in model.placements] == [(ADA, 2), (BLACKWELL, 1)]
    longer = fit(reference_fleet(), checkpoint("fp8", "70b"), context=131072)
    assert [p.gpus for p in longer.placements] == [4, 2]


def test_only_splits_that_divide_the_heads_are_used(checkpoint):
    entry = {"source": checkpoint(), "gpus": 3}
    assert "one of 1, 2, 4" in fit(reference_fleet(), entry).explain()
    assert fit(reference_fleet(), entry | {"parallel": "pipeline"}).placements[0].gpus == 3


def test_with_no_context_all_pools_get_the_one_that_fits_and_it_is_said(checkpoint):
    model = fit(fleet(("L4", 2), ("H100", 1)), checkpoint())
    (context,) = {placement.context for placement in model.placements}
    assert 16_000 < context < 40_000
    assert f"{context:,}" in model.warnings[0]


def test_predicted_cache_is_near_a_published_one(checkpoint):
    # Qwen3-8B on a 94.97 GiB card logged 423,328 tokens at 0.80 utilization; 0.97 adds 16.14 GiB.
    qwen = checkpoint(num_hidden_layers=36, intermediate_size=12288, vocab_size=151936)
    layout = fit(fleet((PRO_6000, 1)), qwen).placements[0].layout
    assert layout.cache_tokens(8192) == pytest.approx(423_328 + 16.14 * 2**30 / 147_456, rel=0.01)


def test_a_model_too_large_for_any_host_is_told_what_would_fit(checkpoint):
    explained = fit(fleet(("L40S", 2), ("L40S", 2), (PRO_6000, 1)), checkpoint("bf16", "70b")).explain()
    assert "only across hosts or unlike cards" in explained
    assert "An FP8 checkpoint would fit" in explained
    assert "Set `context: " in fit(fleet(("L4", 1)), checkpoint(), context=131072).explain()


def test_a_share_of_a_card_must_hold_the_model(checkpoint):
    assert fit(fleet(("L40S", 1)), {"source": checkpoint(size="1b"), "gpus": 0.25}).placements[0].gpus == 0.25
    assert "raise `gpus`" in fit(fleet(("L40S", 1)), {"source": checkpoint(), "gpus": 0.25}).explain()


def test_the_cpu_is_used_only_when_named(checkpoint):
    laptop = fleet(("L4", 0))
    assert "`pool: cpu`" in fit(laptop, checkpoint()).explain()
    assert fit(laptop, {"source": checkpoint(), "pool": "CPU"}).placements[0].engine == "transformers"


def test_the_simulated_engine_runs_on_described_cards_only(checkpoint):
    assert fit(reference_fleet(described=True), checkpoint()).placements[0].engine == "simulated"
    assert fit(reference_fleet(described=True), checkpoint(), engine={"command": "vllm"}).placements[0].engine == "vllm"
    assert "never runs on real cards" in fit(reference_fleet(), checkpoint(), engine={"kind": "simulated"}).explain()


def test_a_named_pool_is_bound_before_it_is_up_but_a_typo_is_refused(checkpoint):
    assert pools_of(fit(reference_fleet(), {"source": checkpoint(), "pool": "hopper-h200"})) == ["hopper-h200"]
    with pytest.raises(ConfigError, match="Did you mean `blackwell`"):
        fit(reference_fleet(), {"source": checkpoint(), "pool": "blackwel"})


def test_cards_that_vllm_has_dropped_are_pointed_to_gguf(checkpoint):
    assert "Add a GGUF checkpoint" in fit(fleet(("Tesla P40", 2)), checkpoint()).explain()


def test_a_context_beyond_the_checkpoints_is_refused(checkpoint):
    with pytest.raises(ConfigError, match="131,072 tokens at most"):
        fit(reference_fleet(), checkpoint(), context=200_000)
