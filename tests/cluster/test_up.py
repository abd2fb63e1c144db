"""`mixfleet up` with no config, on a real small model."""

import socket
from ipaddress import ip_address
from pathlib import Path

import openai
import psutil
import pytest
import requests

from support.cluster import Cluster, alive
from support.collector import attributes
from support.commands import assert_refused, run, until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector):
    pytest.importorskip("transformers")
    with Cluster(tmp_path_factory.mktemp("up"), collector.env | {"CUDA_VISIBLE_DEVICES": ""}).up(
        timeout=600
    ) as cluster:
        yield cluster


def test_the_official_client_streams_from_a_real_model(cluster, collector):
    create = cluster.client.chat.completions.with_raw_response.create
    response = create(model="chat", messages=QUESTION, temperature=0, max_tokens=12, stream=True)
    chunks = list(response.parse())
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert {chunk.model for chunk in chunks} == {"chat"}
    assert (response.headers["x-mixfleet-pool"], response.headers["x-mixfleet-format"]) == ("cpu", "bf16")
    _, stages = collector.trace(response.headers["x-mixfleet-trace-id"])
    assert set(stages) == {"queue", "route", "prefill", "decode"}
    assert attributes(stages["prefill"])["mixfleet.timed_by"] == "gateway"


def test_status_shows_the_gateway_on_this_host(cluster):
    (host,) = cluster.status()["hosts"]
    assert (host["state"], host["replicas"], host["gateway"]) == ("up", 1, True)


def test_a_field_that_the_engine_would_ignore_is_refused(cluster):
    with pytest.raises(openai.BadRequestError, match="would ignore `n`"):
        cluster.client.chat.completions.create(model="chat", messages=QUESTION, n=2)


def test_the_engines_own_routes_are_not_exposed(cluster):
    assert [cluster.post(path, {}).status_code for path in ("/reset", "/load_model")] == [404, 404]


def test_rays_folder_is_locked_against_the_cleaning_of_tmp_and_its_logs_are_rotated(cluster):
    assert run("flock", "--nonblock", "--conflict-exit-code=9", cluster.logs.parent, "true").returncode == 9
    (replica,) = cluster.processes("ServeReplica:chat:bf16")
    # A worker whose output is rotated writes to a pipe, and any other straight to its file.
    assert Path(f"/proc/{replica.pid}/fd/1").is_fifo()


def test_progress_and_a_request_to_try_are_shown(cluster):
    shown = (cluster.folder / "up.log").read_text()
    assert "Fetching" in shown
    assert "loading" in shown
    command = next(line for line in shown.splitlines() if "curl" in line).replace(
        '"Hello!"}]', '"Hi"}], "max_tokens": 2'
    )
    assert '"choices"' in cluster.shell(command)


def test_only_serves_guarded_grpc_ports_are_off_loopback(cluster):
    for process in psutil.Process(cluster.process.pid).children(recursive=True):
        listening = [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        exposed = [ip for ip in listening if not ip_address(ip.removeprefix("::ffff:")).is_loopback]
        assert len(exposed) <= ("ServeReplica" in " ".join(process.cmdline())), process


def test_rays_api_needs_the_token(cluster):
    dashboard = cluster.shell("echo $RAY_DASHBOARD_ADDRESS").strip()
    assert requests.get(f"{dashboard}/api/jobs/", timeout=10).status_code == 401


def test_the_head_neither_asks_the_cloud_nor_reports_usage(cluster):
    children = psutil.Process(cluster.process.pid).children(recursive=True)
    env = next(process for process in children if process.name() == "gcs_server").environ()
    assert env["RAY_USAGE_STATS_REPORT_URL"] == ""
    assert env["HOME"].startswith(cluster.env["MIXFLEET_HOME"])
    assert cluster.shell(f"cat {env['HOME']}/ray_bootstrap_config.yaml").strip() == "{}"


def test_a_port_in_use_is_named_before_anything_starts(cluster):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert_refused(cluster.mixfleet("up", "--port", port), str(port), "in use", "--port")


def test_stopping_leaves_no_process_behind(cluster):
    pids = [process.pid for process in psutil.Process(cluster.process.pid).children(recursive=True)]
    cluster.process.terminate()
    assert cluster.process.wait(60) == 0
    assert len(pids) > 10
    until(lambda: not any(map(alive, pids)), timeout=1)
    assert cluster.mixfleet("env").returncode == 1
