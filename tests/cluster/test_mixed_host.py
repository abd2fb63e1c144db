"""`mixfleet node` on one host with two kinds of card. NVML and vLLM's start-up are faked."""

import os
import signal

import pytest

from mixfleet.engines.process import free_port
from support.cluster import Cluster, alive
from support.commands import assert_refused, until
from support.models import ADA, BLACKWELL, PRO_6000, fake_nvml, model_app, nvml_card

ADAS, BLACKWELLS = {"GPU-a0", "GPU-a1", "GPU-a2"}, {"GPU-b0", "GPU-b1"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    # The slower card is first on the bus, the kinds alternate, and one card has fallen off it.
    order = ["GPU-a0", "GPU-b0", "GPU-a1", "GPU-b1", "GPU-a2"]
    cards = [nvml_card("NVIDIA L40S" if uuid in ADAS else PRO_6000, uuid) for uuid in order]
    for name, version in (("compat", "575.57.08"), ("host", "595.91.07")):
        (folder / name).mkdir()
        (folder / name / f"libcuda.so.{version}").touch()
        (folder / name / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
    env = fake_nvml(folder, *cards, nvml_card("NVIDIA L40S", "GPU-gone", lost=True))
    cluster = Cluster(folder, env | {"LD_LIBRARY_PATH": f"{folder}/compat:{folder}/host"})
    cluster.started = cluster.mixfleet("node", "--head", "--port", free_port())
    assert cluster.started.returncode == 0, cluster.started.stderr
    yield cluster
    assert cluster.mixfleet("node", "--stop").returncode == 0
    assert not any(alive(start["child"]) for model in ("chat", "wide") for start in cluster.starts(model))


def cards_of(start):
    return set(start["env"]["CUDA_VISIBLE_DEVICES"].split(","))


def test_the_head_names_its_faults_its_pools_and_how_to_join(cluster):
    for words in (
        "GPU is lost",
        "error 803",
        f"{ADA} with 3",
        f"{BLACKWELL} with 2",
        "mixfleet node --address",
        "token",
    ):
        assert words in cluster.started.stdout
    assert_refused(cluster.mixfleet("node", "--head"), "running already")


def test_each_engine_sees_only_its_own_pools_cards(cluster, checkpoint):
    engine = cluster.fake_engine()
    cluster.deploy(
        model_app("chat", checkpoint("nvfp4"), checkpoint("block-fp8"), engine=engine, settings={"replicas": 5})
    )
    cluster.until_status(lambda status: len(cluster.replicas("chat", status)) > 1)
    starts = cluster.starts("chat")
    for start in starts:
        assert cards_of(start) <= {ADA: ADAS, BLACKWELL: BLACKWELLS}[start["env"]["MIXFLEET_POOL"]]
        assert start["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert start["env"]["LD_LIBRARY_PATH"] == f"{cluster.folder}/host"
        assert ("VLLM_STRICT_QUANT_SCHEME" in start["env"]) == (start["env"]["MIXFLEET_POOL"] == ADA)
        assert not [name for name in start["env"] if name.startswith("RAY_")]
    assert sorted(card for start in starts for card in cards_of(start)) == sorted(ADAS | BLACKWELLS)
    caches = {start["env"]["VLLM_CACHE_ROOT"] for start in starts}
    assert len(caches) == 2
    assert all("0.36.0" in cache for cache in caches)
    assert [model.id for model in cluster.client.models.list()] == ["chat"]
    shown = cluster.mixfleet("status").stdout
    assert "CutlassFp8LinearKernel" in shown
    assert "unverified" not in shown


def test_a_replica_of_two_cards_stays_in_one_pool_or_says_why_not(cluster, checkpoint):
    engine, source = cluster.fake_engine(), checkpoint("fp8")
    wide = model_app("wide", {"source": source, "gpus": 2, "pool": "ada"}, engine=engine)
    other = model_app("other", {"source": checkpoint("nvfp4"), "gpus": 1}, engine=engine)
    cluster.deploy(wide, other)
    # One card of each kind is free, and together they are not a pair.
    cluster.deploy(wide, other, model_app("third", {"source": source, "gpus": 2}, engine=engine), wait=False)
    cluster.until_problem("third", "2 card(s) in one host")
    (start,) = cluster.starts("wide")
    assert len(cards_of(start) & ADAS) == 2
    assert start["argv"][:2] == ["serve", source]
    assert "--tensor-parallel-size" in start["argv"]
    assert not cluster.starts("third")


def test_what_cannot_run_well_fails_once_with_the_evidence(cluster, checkpoint):
    fp8 = checkpoint("fp8")
    cases = {
        "flag": ({"args": {"max-num-sequences": 4}}, {}, ("--max-num-sequences", "max-num-seqs")),
        "spill": ({}, {"gib": 2}, ("holds 2.0 GiB", "on the CPU")),
        "marlin": ({}, {"kernel": "MarlinFp8LinearKernel"}, ("fell back to MarlinFp8LinearKernel",)),
        "astray": ({}, {"cards": ["GPU-b0"]}, ("runs on GPU-b0",)),
    }
    apps = [
        model_app(name, {"source": fp8, "pool": "ada"}, engine=cluster.fake_engine(name, **behaviour) | engine)
        for name, (engine, behaviour, _) in cases.items()
    ]
    stuck = cluster.fake_engine("stuck", start_s=600) | {"start_timeout_s": 2}
    apps.append(model_app("stuck", {"source": checkpoint("nvfp4"), "gpus": 2}, engine=stuck))
    cluster.deploy(*apps, wait=False)
    for name, (_, _, words) in cases.items():
        cluster.until_problem(name, *words)
    cluster.until_problem("stuck", "link between them")
    cluster.until_status(lambda status: not any(card["replicas"] for pool in status["pools"] for card in pool["cards"]))
    assert {name: len(cluster.starts(name)) for name in [*cases, "stuck"]} == {"flag": 0} | dict.fromkeys(
        ("spill", "marlin", "astray", "stuck"), 1
    )


def test_a_killed_engine_or_replica_is_replaced_and_leaves_no_process(cluster, checkpoint):
    cluster.deploy(model_app("mortal", checkpoint("fp8"), engine=cluster.fake_engine(), settings={"replicas": 1}))
    for victim in ("pid", "owner"):
        start, before = cluster.starts("mortal")[-1], cluster.replicas("mortal")
        os.kill(start[victim], signal.SIGKILL)
        until(lambda start=start: not alive(start["pid"]) and not alive(start["child"]), timeout=10)
        cluster.until_status(lambda status, before=before: cluster.replicas("mortal", status).keys() - before.keys())
        assert cluster.chat("mortal").ok


def test_a_new_version_that_cannot_start_leaves_the_old_one_serving(cluster, checkpoint):
    entry = {"source": checkpoint("fp8"), "pool": "ada"}

    def version(name, **behaviour):
        return model_app("rolled", entry, engine=cluster.fake_engine(name, **behaviour), settings={"replicas": 1})

    cluster.deploy(version("good"))
    old = cluster.replicas("rolled")
    cluster.deploy(version("bad", gib=1), wait=False)
    cluster.until_problem("rolled", "on the CPU")
    assert cluster.chat("rolled").headers["x-mixfleet-replica"] in old
    cluster.deploy(version("better"), wait=False)
    cluster.until_status(
        lambda status: cluster.replicas("rolled", status).keys() - old.keys() and not status["problems"]
    )
    assert len(cluster.starts("rolled")) == 3


def test_an_engine_that_comes_back_slower_is_shown_as_degraded(cluster, checkpoint):
    cluster.deploy(
        model_app("slow", checkpoint("fp8"), engine=cluster.fake_engine(step_s=0.003), settings={"replicas": 1})
    )

    def serve_until(condition):
        until(lambda: cluster.chat("slow", max_tokens=10) and condition(), every=0)

    speeds = cluster.folder / "state/speeds.json"
    serve_until(lambda: speeds.exists() and cluster.starts("slow")[0]["argv"][1] in speeds.read_text())
    assert not cluster.status()["problems"]
    cluster.fake_engine(step_s=0.05)
    os.kill(cluster.starts("slow")[-1]["pid"], signal.SIGKILL)
    serve_until(lambda: any("slower than on record" in problem for problem in cluster.status()["problems"]))
    assert cluster.mixfleet("status").returncode == 1
