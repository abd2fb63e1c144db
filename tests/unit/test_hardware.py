"""Cards, pools and host checks, through the commands. NVML is faked."""

import json
import sys

import pytest
import yaml

from mixfleet.engines.environment import engine_environment
from mixfleet.errors import StartError
from mixfleet.hardware import checks, libcuda
from mixfleet.hardware.fleet_file import parse_fleet
from mixfleet.hardware.pools import Card, Host, nodes_of, pool_of
from support.commands import mixfleet
from support.models import ADA, BLACKWELL, PRO_6000, fake_nvml, nvml_card

L40S = "NVIDIA L40S"


@pytest.mark.parametrize(
    ("name", "sm", "memory_mib", "pool"),
    [
        ("Tesla P40", 61, 24576, "pascal-p40"),
        ("Tesla V100-SXM2-32GB", 70, 32768, "volta-v100-32gb"),
        ("NVIDIA A100-SXM4-40GB", 80, 40960, "ampere-a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 80, 81920, "ampere-a100-80gb"),
        ("nvidia  l40s", 89, 49140, ADA),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 120, 97887, BLACKWELL),
        ("NVIDIA RTX PRO 5000 Blackwell", 120, 73415, "blackwell-rtx-pro-5000-72gb"),
        ("NVIDIA RTX 4000 Ada Generation", 89, 20475, "ada-rtx-4000-20gb"),
        ("NVIDIA X9", 140, 204800, "sm140-x9-200gb"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 90, 40192, "hopper-h100-mig-3g-40gb"),
    ],
)
def test_a_pool_is_one_model_and_memory_size(name, sm, memory_mib, pool):
    assert pool_of(name, sm, memory_mib).name == pool


def inventory(tmp_path, *cards, **env):
    result = mixfleet("inventory", env=fake_nvml(tmp_path, *cards) | env)
    (host,) = parse_fleet(yaml.safe_load(result.stdout), "inventory")
    return {node.pool.name: node.cards for node in nodes_of(host)}


def test_inventory_is_a_fleet_file_with_one_node_for_each_kind(tmp_path):
    slices = [nvml_card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", f"MIG-{n}", memory_mib=9984) for n in range(2)]
    cards = [
        nvml_card(L40S, "GPU-a"),
        nvml_card(PRO_6000, "GPU-b"),
        nvml_card(L40S, "GPU-c"),
        nvml_card("NVIDIA GB10", "GPU-d", sm=121),
    ]
    cards.append(nvml_card("NVIDIA H100 80GB HBM3", "GPU-e", sm=90, memory_mib=81559, slices=slices))
    assert inventory(tmp_path, *cards) == {
        ADA: ("GPU-a", "GPU-c"),
        BLACKWELL: ("GPU-b",),
        "blackwell-gb10": ("GPU-d",),
        "hopper-h100-mig-1g-10gb": ("MIG-0", "MIG-1"),
    }
    assert inventory(tmp_path, *cards, CUDA_VISIBLE_DEVICES="1,GPU-c") == {BLACKWELL: ("GPU-b",), ADA: ("GPU-c",)}
    assert inventory(tmp_path, *cards, CUDA_VISIBLE_DEVICES="") == {"cpu": ()}


def faults(result):
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == any(finding["severity"] == "fault" for finding in findings)
    return [finding for finding in findings if finding["severity"] == "fault"]


def test_doctor_names_each_fault_with_its_fix_and_one_bad_card_costs_that_card(tmp_path):
    cards = [
        nvml_card(L40S, "GPU-fine", throttle=0x05),
        nvml_card(L40S, "GPU-hot", throttle=0x20),
        nvml_card(L40S, "GPU-narrow", link=4),
        nvml_card(L40S, "GPU-held", processes={"999999": 9 << 30}),
        nvml_card(PRO_6000, "GPU-new"),
        nvml_card(L40S, "GPU-gone", lost=True),
    ]
    found = faults(mixfleet("doctor", "--json", env=fake_nvml(tmp_path, *cards, driver="550.54.15")))
    said = [f"{finding['subject']}: {finding['problem']}" for finding in found]
    for words in (
        "hot): it is throttled by heat",
        "narrow): its PCIe link is x4",
        "held): process 999999",
        "new): driver 550",
        "GPU is lost",
    ):
        assert sum(words in line for line in said) == 1, said
    assert all(finding["fix"] for finding in found)
    assert not any("GPU-fine" in line for line in said)
    assert [finding["unusable"] for finding in found if finding["unusable"]] == ["GPU-new"]


def test_a_broken_driver_is_not_taken_for_a_host_with_no_gpu(tmp_path):
    result = mixfleet("up", env=fake_nvml(tmp_path, failure="Driver/library version mismatch"))
    assert result.returncode == 1
    assert "version mismatch" in result.stdout


def test_cuda_is_probed_in_the_engines_own_python(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text(
        "from types import SimpleNamespace as S\nimport os\n__version__ = '2.0'\nversion = S(cuda='13.0')\n"
        "cuda = S(get_arch_list=lambda: ['sm_80', 'sm_86', 'sm_90'])\n"
        "if os.environ['CUDA_VISIBLE_DEVICES'] == 'GPU-sick': os.abort()"
    )
    (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
    (tmp_path / "vllm").write_text(f"#!{tmp_path}/python\n")
    for name in ("python", "vllm"):
        (tmp_path / name).chmod(0o755)
    env = fake_nvml(
        tmp_path,
        nvml_card(L40S, "GPU-a"),
        nvml_card(PRO_6000, "GPU-b"),
        nvml_card(L40S, "GPU-sick"),
        driver="575.57.08",
    )
    no_code, crashed, old = faults(mixfleet("doctor", "--json", "--engine", tmp_path / "vllm", env=env))
    assert "GPU-b" in no_code["subject"]
    assert "no code for capability 12.0" in no_code["problem"]
    assert crashed["unusable"] == "GPU-sick"
    assert "too old for the engine's CUDA 13" in old["problem"]


def test_blackwell_needs_the_open_kernel_modules():
    host = Host("h", "595.91.07", (Card("GPU-a", L40S, 89, 46068), Card("GPU-b", PRO_6000, 120, 97887)))
    assert [finding.unusable for finding in checks.check_driver(host, open_modules=False)] == ["GPU-b"]
    assert not list(checks.check_driver(host, open_modules=True))


def test_drivers_that_differ_between_hosts_only_warn(tmp_path):
    hosts = [{"name": f"h{driver}", "driver": driver, "gpus": [{"name": "L40S"}]} for driver in (580.178, "595.91.07")]
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"hosts": hosts}))
    result = mixfleet("doctor", "--fleet", tmp_path / "fleet.yaml")
    assert result.returncode == 0
    assert "warning: fleet: Drivers differ" in result.stdout


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def make(name, version):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / f"libcuda.so.{version}").touch()
        (tmp_path / name / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
        return str(tmp_path / name)

    return make


@pytest.mark.parametrize("folder", ["cuda/compat", "engine/lib"])
def test_an_engine_gets_the_hosts_libcuda_and_not_an_older_one(library, folder):
    path = f"{library(folder, '575.57.08')}:{library('host', '999.1.2')}"
    env = engine_environment(("GPU-a",), {"LD_LIBRARY_PATH": path}, driver="999.1.2")
    assert libcuda.libraries(env)[0].version == "999.1.2"
    assert (folder in env["LD_LIBRARY_PATH"]) == (folder == "engine/lib")


def test_a_shim_that_an_old_driver_needs_is_kept(library):
    path = f"{library('compat', '580.95.05')}:{library('host', '535.1.2')}"
    assert engine_environment(("GPU-a",), {"LD_LIBRARY_PATH": path}, driver="535.1.2")["LD_LIBRARY_PATH"] == path


def test_with_no_host_library_both_versions_and_the_path_are_named(library):
    with pytest.raises(StartError, match=r"compat/libcuda\.so\.1 is version 575\.57\.08.*999\.1\.2") as raised:
        engine_environment(("GPU-a",), {"LD_LIBRARY_PATH": library("compat", "575.57.08")}, driver="999.1.2")
    assert raised.value.lasting
