"""Files as version 1 of each format has them. Every later release must open these whole."""

import json
import threading
import time

import pytest

from mixfleet.cluster.store import HeadStore
from mixfleet.engines.choice import Choice, choices
from mixfleet.planning.commits import Commits
from mixfleet.planning.hosts import Hosts
from mixfleet.planning.records import Records
from support.commands import assert_refused, mixfleet, until
from support.models import ADA

POOL = {"name": ADA, "sm": 89, "memory_mib": 46068, "bandwidth_gbs": 864, "tflops": 362}
NODE = {"host": "ada-2", "pool": POOL, "cards": ["GPU-1"], "driver": "595.91.07", "described": False, "ray_id": ""}
SPEED = {"step": 0.02, "context": 1e-7, "request": 1e-4, "prefill": 1e-4}
RECORD = {"measured": {"speed": SPEED, "samples": 200, "load": [900, 2, 10]}, "setup": {"driver": "595.91.07"}}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXFLEET_HOME", str(tmp_path))

    def write(name, version=1, **content):
        (tmp_path / name).write_text(json.dumps({"version": version, **content}))
        return tmp_path / name

    return write


def test_hosts_are_remembered_for_a_week_and_stay_drained_for_good(stored):
    today = int(time.time() // 86_400)
    seen = [{"node": NODE, "day": today - 7}, {"node": NODE | {"host": "ada-3"}, "day": today - 8}]
    hosts = Hosts(path := stored("hosts.json", hosts={"seen": seen, "drained": ["ada-3"]}))
    hosts.see([], 0)
    assert [(node.host, node.pool.name, node.cards) for node in hosts.known] == [("ada-2", ADA, ("GPU-1",))]
    hosts.set_drained("ada-2", True)
    hosts.memory.save()
    assert Hosts(path).is_drained("ada-2") and Hosts(path).is_drained("ada-3")


def test_speeds_commits_and_engines_open(stored):
    (record,) = Records(stored("speeds.json", speeds={"key": RECORD})).memory.value.values()
    assert (record.measured.speed.step, record.measured.load, record.setup) == (0.02, (900, 2, 10), RECORD["setup"])
    assert Commits(stored("commits.json", commits={"chat": {"d1": {"0": "c0ffee"}}})).of("chat", "d1") == {
        "0": "c0ffee"
    }
    stored("engines.json", engines={"vllm": {"path": "/new/vllm", "before": None}})
    assert choices() == {"vllm": Choice("/new/vllm", None)}


def test_a_head_with_a_new_store_deploys_the_kept_config_once(stored, tmp_path):
    class Api:
        deployed = ()

        def applications(self):
            return {}

        def deploy(self, config):
            self.deployed += (config,)

        def config(self):
            threading.Event().wait()  # The store's thread ends only with its process.

    config = {"proxy_location": "Disabled", "applications": [{"name": "gateway", "import_path": "mixfleet:gateway"}]}
    stored("deployed.json", config=config)
    (tmp_path / "store/earlier").mkdir(parents=True)
    HeadStore(tmp_path).follow(api := Api())
    (store,) = (tmp_path / "store").iterdir()
    until(lambda: (store / "restored").exists())
    assert (api.deployed, store.name == "earlier") == ((config,), False)


@pytest.mark.parametrize("content", [{"version": 2, "hosts": {}}, {"hosts": {"seen": 3}}])
def test_a_file_that_cannot_be_read_is_named_and_never_written_over(stored, content):
    before = (path := stored("hosts.json", **content)).read_bytes()
    hosts = Hosts(path)
    hosts.memory.value.drained.append("ada-1")
    hosts.memory.save()
    assert str(path) in hosts.memory.problem
    assert path.read_bytes() == before


def test_a_stopped_host_takes_an_engine_and_goes_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXFLEET_HOME", str(tmp_path))
    env = {"MIXFLEET_HOME": str(tmp_path)}
    assert_refused(mixfleet("node", "--rollback", env=env), "no other engine build")
    assert_refused(mixfleet("node", "--engine", tmp_path / "typo", env=env), "not an executable")
    assert_refused(mixfleet("node", "--stop", "--rollback", env=env), "Give one of")
    assert_refused(mixfleet("node", "--address", "a", "--token", "-", env=env, input=""), "found no token")
    for words in (("--engine", "/bin/true"), ("--engine", "/bin/false"), ("--rollback",)):
        assert mixfleet("node", *words, env=env).returncode == 0
    assert choices() == {"vllm": Choice("/bin/true", "/bin/false")}
