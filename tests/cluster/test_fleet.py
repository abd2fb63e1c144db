"""Two Ada hosts and a Blackwell one, each running `mixfleet node` in its own namespaces. The tests build on each other.

NVML, the Hub and vLLM's start-up are faked. MIXFLEET_TEST_LONG=1 adds the slow ones.
"""

import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests

from support.cluster import Cluster, events_of
from support.commands import assert_refused, until
from support.hub import COMMIT, Hub
from support.machines import OUR_ADDRESS, Machine, Network
from support.models import ADA, BLACKWELL, PRO_6000, QUANTIZATION, config_json, model_app
from support.traffic import Traffic

long = pytest.mark.skipif(not os.environ.get("MIXFLEET_TEST_LONG"), reason="MIXFLEET_TEST_LONG is not set")
HEAD_AWAY_S = 600
WEIGHTS = bytes(24 << 20)


def files(format):
    config = config_json("1b", quantization_config=QUANTIZATION[format])
    return {"config.json": json.dumps(config).encode(), "model.safetensors": WEIGHTS + format.encode()}


def chat(source="org/fp8", replicas=2):
    return model_app("chat", source, settings={"replicas": replicas}, engine={"args": {"max-num-seqs": 64}})


class Fleet(Cluster):
    """Commands run on the head, and requests go to the gateway that `use` names."""

    def use(self, machine):
        self.url = self.env["MIXFLEET_URL"] = f"http://{machine.ip}:{self.port}"

    def shell(self, script):
        return self.head.shell(f'eval "$(mixfleet env)"; {script}')

    def find_serve_api(self):
        """None, as it listens on the head's loopback alone."""

    def homes(self, model="chat", status=None):
        """The host of each ready replica, by id."""
        models = [m for m in (status or self.status())["models"] if m["name"] == model]
        replicas = [r for m in models for p in m["placements"] for r in p["replicas"]]
        return {r["id"]: r["host"] if r["state"] == "ready" else r["state"] for r in replicas}

    def until_on(self, *hosts, model="chat"):
        status = self.until_status(lambda s: sorted(self.homes(model, s).values()) == sorted(hosts), 180)
        return self.homes(model, status)

    def status(self):
        with contextlib.suppress(requests.RequestException):
            return super().status()

    @contextlib.contextmanager
    def losing_nothing(self):
        traffic = Traffic(self.url, users=3, headers=self.request_options["headers"])
        traffic.start()
        try:
            yield traffic
            served = traffic.verdicts["whole"]
            until(lambda: traffic.verdicts["whole"] > served + 5)
        finally:
            traffic.stopping = True
            traffic.join()
            print(dict(traffic.verdicts))
        assert set(traffic.verdicts) == {"whole"}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    network = Network(folder)
    hub = Hub({"org/fp8": files("fp8"), "org/bf16": files("bf16"), "org/gated": "GatedRepo"}, OUR_ADDRESS)
    fleet = Fleet(folder, hub.env(folder / "hub"))
    hosts = {"ada-1": "NVIDIA L40S", "ada-2": "NVIDIA L40S", "blackwell": PRO_6000}
    try:
        one, two, new = machines = [
            Machine(network, name, card, 3, hub.env(folder / name / "hub") | {"FAKE_STARTS": fleet.env["FAKE_STARTS"]})
            for name, card in hosts.items()
        ]
        new.env["HF_HOME"] = network.small_disk
        for machine in machines:
            assert machine.mixfleet("node", "--engine", machine.build("first")).returncode == 0
        key = one.mixfleet("keys", "add", "ops", "--admin").stdout.strip()
        fleet.head, fleet.env["MIXFLEET_API_KEY"], fleet.request_options = one, key, {"headers": {"x-api-key": key}}
        fleet.gateway_args |= {"host": "0.0.0.0", "keys": f"{one.folder}/state/keys.yaml", "hosts": ["ada-1", "ada-2"]}
        fleet.use(two)
        yield SimpleNamespace(fleet=fleet, hub=hub, network=network, one=one, two=two, new=new, head=f"{one.ip}:6379")
    finally:
        hub.flowing.set()
        network.close()
        hub.close()


def test_one_command_on_each_host_makes_a_fleet_that_can_be_asked_before_any_deploy(world):
    world.one.start_unit("head")
    world.one.until_journal("serve deploy")
    join = next(line for line in world.one.journal.splitlines() if "--address" in line)
    assert_refused(world.two.mixfleet("node", "--address", world.head), "lacks the cluster's token", "--token")
    assert f"Started {ADA} with 3" in world.two.shell(join.replace(f"ssh {world.one.ip} ", ""))
    planned = json.loads(world.one.mixfleet("plan", world.fleet.write_config(chat()), "--json").stdout)
    assert planned["changes"] == {"gateway": "add", "chat": "add"}
    assert not world.hub.sent.get("model.safetensors")


def test_weights_come_before_cards_are_taken_and_replicas_spread_over_hosts(world):
    fleet = world.fleet
    world.hub.flowing.clear()
    fleet.deploy(chat(), wait=False)
    status = fleet.until_status(lambda s: sum(each["bytes_done"] > len(WEIGHTS) / 3 for each in s["downloads"]) == 2)
    assert not any(card["replicas"] for pool in status["pools"] for card in pool["cards"])
    shown = fleet.mixfleet("status").stdout
    world.hub.flowing.set()
    assert "ada-2: org/fp8: 0.01 of 0.03 GB" in shown
    assert "its weights" in shown
    fleet.until_on("ada-1", "ada-2")
    assert len(fleet.starts("chat")) == 2
    for machine in (world.one, world.two):
        fleet.use(machine)
        assert fleet.chat().ok
        assert fleet.get("/v1/models", headers={}).status_code == 401
    assert fleet.mixfleet("status").returncode == 0


def test_a_new_kind_of_host_is_offered_and_replan_restarts_no_engine(world):
    fleet, before = world.fleet, world.fleet.homes()
    world.hub.commits.append("1" * 40)
    shutil.copy(world.one.folder / "state/token", world.new.folder / "state/token")
    world.new.start_unit("node", MIXFLEET_HEAD=world.head)
    fleet.until_status(lambda s: any(f"chat could use {BLACKWELL}" in text for text in s["warnings"]))
    replanned = fleet.mixfleet("replan")
    assert (replanned.returncode, replanned.stdout) == (0, f"chat may now use {BLACKWELL}.\n")
    status = fleet.status()
    assert fleet.homes() == before
    assert [p["commit"] for p in status["models"][0]["placements"]] == [COMMIT]
    assert not status["warnings"] + status["problems"]


def test_pull_says_why_a_host_cannot_have_weights(world):
    def pull(entry):
        return world.fleet.mixfleet("pull", world.fleet.write_config(model_app("m", entry)))

    assert_refused(pull("org/gated"), "gated", "HF_TOKEN", "No other host")
    full = pull({"source": "org/fp8", "pool": "blackwell"})
    assert full.returncode == 1
    assert all(words in full.stdout for words in ("blackwell: org/fp8", "too full", "HF_HOME"))
    cached = pull({"source": "org/fp8", "revision": COMMIT})
    assert (cached.returncode, cached.stdout.count("done")) == (0, 2)
    assert world.hub.sent["model.safetensors"] == 2 * len(files("fp8")["model.safetensors"])


def test_plan_lists_the_changes_and_a_folder_need_be_only_on_its_pools_hosts(world):
    fleet = world.fleet
    (world.new.folder / "models/big").mkdir()
    for name, data in files("nvfp4").items():
        (world.new.folder / "models/big" / name).write_bytes(data)
    world.big = model_app("big", f"{world.network.models}/big")

    def changes(*apps):
        return json.loads(fleet.mixfleet("plan", fleet.write_config(*apps), "--json").stdout)["changes"]

    assert changes(world.big) == {"gateway": "keep", "big": "add", "chat": "delete"}
    assert changes(chat(replicas=3))["chat"] == "retune"
    assert changes(chat("org/bf16"))["chat"] == "restart"
    fleet.deploy(chat(), world.big)
    assert fleet.chat("big").headers["x-mixfleet-pool"] == BLACKWELL


def test_a_redeploy_of_the_gateways_refuses_no_connection_and_cuts_no_stream(world):
    fleet, outcomes, done = world.fleet, Counter(), threading.Event()

    def knock(machine):
        while not done.wait(0.02):
            try:
                outcomes[requests.get(f"http://{machine.ip}:{fleet.port}/ready", timeout=30).status_code] += 1
            except requests.RequestException as error:
                outcomes[repr(error)] += 1

    def gateways():
        return {process for process in world.two.processes() if "gateway-ada-2" in process}

    knockers = [threading.Thread(target=knock, args=(machine,)) for machine in (world.one, world.two)]
    old, stream = gateways(), fleet.chat(max_tokens=3000, stream=True)
    with fleet.losing_nothing():
        for knocker in knockers:
            knocker.start()
        fleet.gateway_args["hosts"].reverse()
        fleet.deploy(chat(), world.big, wait=False)
        assert len(events_of(stream)) == 3000 + 3
        until(lambda: old and not gateways() & old)
        done.set()
    assert set(outcomes) == {200}


def test_drain_replaces_first_warns_of_a_last_replica_and_undrain_spreads_again(world):
    fleet = world.fleet
    assert_refused(fleet.mixfleet("drain", "ada2"), "Did you mean `ada-2`")
    warned = fleet.mixfleet("drain", "blackwell", stdin=subprocess.DEVNULL)
    assert (warned.returncode, "big: this is its last replica" in warned.stdout) == (1, True)
    assert fleet.chat("big").ok
    with fleet.losing_nothing():
        drained = fleet.mixfleet("drain", "ada-2")
        assert "serves until its replacement does" in drained.stdout
        assert "ada-2 is empty, and its gateway still serves" in drained.stdout
        assert list(fleet.homes().values()) == ["ada-1"] * 2
        assert fleet.mixfleet("undrain", "ada-2").returncode == 0
        fleet.until_on("ada-1", "ada-2")
    assert [start["env"]["FAKE_HOST"] for start in fleet.starts("chat")[2:]] == ["ada-1", "ada-2"]


@long
def test_an_engine_build_is_checked_first_reported_if_slower_and_rolled_back(world):
    fleet, two, before = world.fleet, world.two, world.fleet.homes()

    def versions():
        replicas = [r for m in fleet.status()["models"] if m["name"] == "chat" for r in m["placements"][0]["replicas"]]
        return {r["host"]: r["engine_version"] for r in replicas}

    with fleet.losing_nothing():
        for name, behaviour, words in (
            ("flagless", {"lacks": "max-num-seqs"}, "no flag --max-num-seqs"),
            ("spills", {"gib": 0}, "on the CPU"),
        ):
            failed = two.mixfleet("node", "--engine", two.build(name, **behaviour))
            assert (failed.returncode, words in failed.stdout) == (1, True), failed
            assert before.items() <= fleet.homes().items()
        assert two.mixfleet("node", "--engine", two.build("slow", version="0.37.0", step_s=0.03)).returncode == 0
        assert versions() == {"ada-1": "0.36.0", "ada-2": "0.37.0"}
        until(lambda: all(fleet.chat(max_tokens=10).ok for _ in range(3)) and fleet.status()["problems"], every=0)
        fleet.until_problem("ada-2", "slower than on record", "from 0.36.0 to 0.37.0")
        assert two.mixfleet("node", "--rollback").returncode == 0
    assert versions() == {"ada-1": "0.36.0", "ada-2": "0.36.0"}
    assert not fleet.status()["problems"]


@long
def test_another_format_rolls_in_with_no_gap_once_its_weights_are_there(world):
    fleet, before = world.fleet, world.fleet.homes()
    world.hub.flowing.clear()
    with fleet.losing_nothing():
        fleet.deploy(chat("org/bf16"), world.big, wait=False)
        fleet.until_status(lambda status: len(status["downloads"]) == 2)
        assert fleet.homes() == before
        world.hub.flowing.set()
        fleet.until_status(lambda status: not fleet.homes("chat", status).keys() & before.keys())
        assert fleet.chat().headers["x-mixfleet-format"] == "fp8", "the old replicas serve until new ones do"
        fleet.until_on("ada-1", "ada-2")
    assert fleet.chat("chat:bf16").ok


@long
def test_one_host_serves_while_the_other_is_lost_and_replicas_spread_when_it_boots(world):
    fleet = world.fleet
    fleet.use(world.one)
    with fleet.losing_nothing():
        world.two.cut_power()
        fleet.until_on("ada-1", "ada-1")
        assert any("ada-2 is away" in text for text in fleet.status()["warnings"])
    world.two.boot()
    world.two.start_unit("node", MIXFLEET_HEAD=world.head)
    fleet.until_on("ada-1", "ada-2")
    fleet.use(world.two)
    fleet.until_status(lambda status: not status["warnings"] + status["problems"] + status["deploying"])


@long
def test_the_other_hosts_serve_while_the_head_is_away(world):
    fleet = world.fleet
    survivors = {id for id, host in (fleet.homes() | fleet.homes("big")).items() if host != "ada-1"}
    with fleet.losing_nothing() as traffic:
        world.one.cut_power()
        time.sleep(HEAD_AWAY_S)
        assert fleet.chat("big").ok
        served = traffic.verdicts["whole"]
        until(lambda: traffic.verdicts["whole"] > served + 10)
        world.one.boot()
        world.one.start_unit("head")
        assert survivors < (fleet.until_on("ada-1", "ada-2") | fleet.homes("big")).keys()
    fleet.use(world.one)
    fleet.until_status(lambda status: not status["warnings"] + status["problems"] + status["deploying"])


@pytest.mark.parametrize("upgraded", [False, pytest.param(True, marks=long)], ids=["same release", "another release"])
def test_everything_comes_back_after_a_power_cut_with_the_head_last(world, upgraded):
    fleet, state = world.fleet, world.one.folder / "state"
    usage, speeds = fleet.get("/usage").json()["usage"], json.loads((state / "speeds.json").read_text())["speeds"]

    def commits():
        return {model["name"]: model["placements"][0]["commit"] for model in fleet.status()["models"]}

    before = commits()
    world.hub.commits.append(str(2 + upgraded) * 40)
    for machine in world.network.machines:
        machine.cut_power()
    if upgraded:
        (store,) = (state / "clusters/node/store").iterdir()
        store.rename(store.with_name("earlier"))
    for machine in (world.new, world.two):
        machine.boot()
        machine.start_unit("node", MIXFLEET_HEAD=world.head)
        machine.until_journal("Waiting for the head")
    world.one.boot()
    world.one.start_unit("head")
    fleet.until_on("ada-1", "ada-2")
    fleet.until_on("blackwell", model="big")
    assert sum(row["requests"] for row in fleet.get("/usage").json()["usage"]) >= sum(row["requests"] for row in usage)
    assert speeds.keys() <= json.loads((state / "speeds.json").read_text())["speeds"].keys()
    assert commits() == before
    assert fleet.chat().ok


@long
def test_stopping_a_hosts_unit_drains_it_and_finishes_its_gateways_streams(world):
    fleet = world.fleet
    fleet.use(world.two)
    fleet.until_status(bool)
    stream = fleet.chat(max_tokens=2500, stream=True)
    fleet.use(world.one)
    with fleet.losing_nothing(), ThreadPoolExecutor() as threads:
        events = threads.submit(events_of, stream)
        assert world.two.stop_unit() == 0
        assert list(fleet.homes().values()) == ["ada-1"] * 2
    assert len(events.result()) == 2500 + 3
    assert not [process for process in world.two.processes() if "sleep 3600" not in process]
