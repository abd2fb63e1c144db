import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mixfleet.engines.engine import Build, Launch, StartLog, spell
from mixfleet.engines.evidence import judge
from mixfleet.engines.failures import died
from mixfleet.engines.kinds import ENGINES
from mixfleet.engines.progress import Watchdog
from mixfleet.engines.supervisor import Supervisor
from mixfleet.hardware.nvml import CardState
from support.cluster import alive
from support.commands import until
from support.models import ADA, fit, fleet, reference_fleet, write_gguf

GIB = 1 << 30
HELD = {"GPU-a": CardState(30_000, {7: 30 * GIB}), "GPU-b": CardState(400, {})}


def table(*rows):
    """In the format of vllm.model_inspection.format_layer_backends, behind vLLM's log prefix."""
    rows = [
        ("layer", "count", "backend", "modules"),
        ("attention", 32, "FLASH_ATTN [kv_cache=fp8]", "layers.[0-31].attn"),
        *rows,
    ]
    return [f"(EngineCore pid=7) INFO 01-02 [utils.py:487]   {a:<9} | {b:>5} | {c:<48} | {d}" for a, b, c, d in rows]


def slow(placement, lines=(), states=HELD):
    return judge(placement, ["GPU-a"], {7}, states, ENGINES[placement.engine].read_log(lines)).slow


def arguments(placement, flags=None):
    launch = Launch(placement, Build(("vllm",), flags=flags), Path("/weights"), ("GPU-a",), Path("/private"), 1)
    return " ".join(ENGINES[placement.engine].arguments(launch))


def test_a_weight_only_kernel_is_a_fallback_only_where_it_was_not_designed(checkpoint):
    marlin4, marlin8 = (("linear", 9, f"Marlin{name}LinearKernel", "mlp") for name in ("NvFp4", "Fp8"))
    mixed = fit(reference_fleet(), checkpoint("mixed")).placements[-1]
    assert mixed.pool.generation == "blackwell"
    assert not slow(mixed, [*table(marlin4, ("linear", 9, "CutlassFp8LinearKernel", "attn")), "native support for FP4"])
    assert "MarlinFp8LinearKernel" in slow(mixed, table(marlin4, marlin8))[0]
    native = fit(reference_fleet(), checkpoint("nvfp4")).placements[0]
    assert not slow(native, table(("moe", 9, "FlashInferExperts [w=nvfp4, a=nvfp4]", "mlp")))
    for row in (
        marlin4,
        ("linear", 9, "EmulationNvFp4LinearKernel", "mlp"),
        ("moe", 9, "HummingExperts [w=nvfp4, a=none]", "mlp"),
    ):
        assert len(slow(native, table(row))) == 1
    assert not slow(
        fit(reference_fleet(), checkpoint("awq")).placements[0], table(("linear", 9, "MarlinLinearKernel", "mlp"))
    )
    planned = fit(fleet(("L40S", 1)), checkpoint("nvfp4"), allow_fallback=True).placements[0]
    assert not slow(planned, table(marlin4))


def test_vllms_own_fallback_warning_counts(checkpoint):
    line = "WARNING HummingFp8LinearKernel runs QuantKey(f8) activations as unquantized. "
    line += "Set VLLM_STRICT_QUANT_SCHEME=1 to forbid this fallback."
    assert "HummingFp8LinearKernel runs" in slow(fit(reference_fleet(), checkpoint("fp8")).placements[0], [line])[0]


def test_a_spill_to_the_cpu_is_found_and_missing_evidence_is_not_held_against_it(checkpoint):
    placement = fit(reference_fleet(), checkpoint()).placements[0]
    assert "holds 3.0 GiB" in slow(placement, states={"GPU-a": CardState(3500, {7: 3 * GIB})})[0]
    assert "on the CPU" in slow(placement, states={"GPU-a": CardState(400, {})})[0]
    assert "loaded 6.0 GiB" in slow(placement, ["Model loading took 6.0 GiB memory and 3.1 seconds"])[0]
    for hidden in ({"GPU-a": CardState(30_000, {})}, {"GPU-a": CardState()}, None):
        verdict = judge(placement, ["GPU-a"], {7}, hidden, StartLog())
        assert not verdict.slow
        assert len(verdict.unverified) == 2


def test_llama_cpp_on_a_pascal_card_is_held_to_the_card(tmp_path):
    placement = fit(fleet(("Tesla P40", 1)), str(write_gguf(tmp_path / "m.gguf"))).placements[0]
    assert "--n-gpu-layers 9999 --fit off" in arguments(placement)
    assert not slow(
        placement, ["load_tensors: offloaded 33/33 layers to GPU", "load_tensors: CUDA0 model buffer size = 4 MiB"]
    )
    assert "offloaded 20/33" in slow(placement, ["load_tensors: offloaded 20/33 layers to GPU"])[0]
    assert "CPU_Mapped" in slow(placement, ["load_tensors:   CPU_Mapped model buffer size =  4000.00 MiB"])[0]
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libggml-cuda.so").touch()
    launch = Launch(placement, Build((f"{tmp_path}/bin/llama-server",)), Path(), ("GPU-a",), tmp_path, 1)
    assert ENGINES["llama.cpp"].environment(launch) == {"GGML_BACKEND_PATH": f"{tmp_path}/lib/libggml-cuda.so"}


def test_vllm_is_held_to_its_share_and_given_only_flags_that_it_has(checkpoint):
    placement = fit(reference_fleet(), {"source": checkpoint(size="1b"), "gpus": 0.25}).placements[0]
    assert "--gpu-memory-utilization 0.225" in arguments(placement)
    assert "--enable-per-request-metrics" in arguments(placement)
    assert "--enable-per-request-metrics" not in arguments(placement, frozenset({"uds"}))


def test_a_short_prompt_shares_vllms_steps_with_a_long_one(checkpoint):
    flags = frozenset({"long-prefill-token-threshold-adaptive"})
    assert "--long-prefill-token-threshold 1536" in arguments(fit(reference_fleet(), checkpoint()).placements[0], flags)


def test_flags_are_spelled_as_the_build_takes_them():
    build = Build((), flags=frozenset({"no-enforce-eager", "disable-prefix-caching"}))
    flags = {
        "enforce-eager": False,
        "enable-prefix-caching": False,
        "headless": False,
        "a": [1, 2],
        "b": {"c": "d; rm"},
    }
    assert spell(flags, build) == [
        "--no-enforce-eager",
        "--disable-prefix-caching",
        "--a",
        "1",
        "2",
        "--b",
        '{"c": "d; rm"}',
    ]


def test_a_failed_start_is_explained_by_its_root_cause():
    lines = ["RuntimeError: Error 803: system has unsupported display driver / cuda driver combination"]
    error = died(1, [*lines, "RuntimeError: Engine core initialization failed. See root cause above."])
    assert "Error 803" in str(error)
    assert error.lasting
    assert not died(-9, lines).lasting


@pytest.mark.parametrize("victim", ["owner", "engine"])
def test_an_engines_whole_tree_ends_with_its_owner_or_itself(tmp_path, victim):
    (folder := tmp_path / "private").mkdir()
    code = (
        "import os, pathlib, sys; from mixfleet.engines.process import Process\n"
        "command = ['sh', '-c', '(sleep 600 &); sleep 600 & wait']\n"
        "engine = Process(command, os.environ, remove=pathlib.Path(sys.argv[1]))\n"
        "print(engine.pid, flush=True); engine.wait(600); engine.stop(); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        engine = int(owner.stdout.readline())

        def group():
            return [pid for pid in psutil.pids() if alive(pid) and _group_of(pid) == engine]

        until(lambda: len(group()) == 4)
        os.kill(owner.pid if victim == "owner" else engine, signal.SIGKILL)
        until(lambda: not group() and not folder.exists(), timeout=10)
        owner.kill()


def _group_of(pid):
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


@pytest.mark.parametrize(("token_s", "frozen"), [(0.05, True), (0, False)])
def test_an_engine_is_judged_by_progress_and_not_by_whether_it_answers_health(checkpoint, token_s, frozen):
    sites = reference_fleet(described=True)
    engine = {
        "args": {"roofline": [0.05, 0, token_s, 1e6], "max-num-seqs": 1},
        "stall_timeout_s": 3,
        "start_timeout_s": 60,
    }
    supervisor = Supervisor(fit(sites, checkpoint(), engine=engine).placements[0], (), sites[ADA].nodes[0])

    async def watch():
        await supervisor.start(lambda _: None)
        async with supervisor.client() as client:
            # It takes the only slot and sends nothing until it ends, so a trial request waits behind it.
            # Where its prompt costs time, one step lasts 100 s.
            hog = asyncio.ensure_future(
                client.post("/v1/completions", json={"prompt": "word" * 2000, "max_tokens": 10_000})
            )
            done, _ = await asyncio.wait(
                [asyncio.create_task(Watchdog(supervisor, lambda: 0, lambda: True).until_frozen())],
                timeout=20 if frozen else 7,
            )
            assert (await client.get("/health")).ok
            hog.cancel()
        await supervisor.stop()
        return bool(done)

    assert asyncio.run(watch()) == frozen
