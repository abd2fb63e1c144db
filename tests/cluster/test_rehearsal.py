"""Deploying with the stock `serve deploy`, on the reference fleet with simulated engines."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.cluster import Cluster, alive, events_of
from support.collector import attributes, seconds
from support.commands import until
from support.manual import PAGES, blocks, commands
from support.models import ADA, BLACKWELL, ROOT, model_app

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture(scope="module")
def formats(checkpoint):
    return {format: checkpoint(format) for format in ("nvfp4", "fp8", "bf16")}


@pytest.fixture(scope="module")
def base(formats):
    """What stays deployed throughout."""
    return [model_app("chat", formats["nvfp4"], formats["fp8"], settings={"replicas": 2})]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector, base):
    data = os.environ.get("MIXFLEET_TEST_DATA")
    fleet = Path(data, "rehearsal/fleet.yaml") if data else ROOT / "deployments/fleets/reference.yaml"
    cluster = Cluster(tmp_path_factory.mktemp("rehearsal"), collector.env)
    with cluster.up(cluster.write_config(), "--fleet", fleet):
        cluster.deploy(*base)
        yield cluster


def test_each_format_goes_to_its_pool_and_adding_models_restarts_no_engine(cluster, base, formats):
    before = cluster.replicas("chat")
    assert sorted(before.values()) == [ADA, BLACKWELL]
    cluster.deploy(*base, *(model_app(name, source) for name, source in formats.items()))
    pools = {name: list(cluster.replicas(name).values()) for name in formats}
    assert pools == {"nvfp4": [BLACKWELL], "fp8": [ADA], "bf16": [ADA]}
    assert cluster.replicas("chat") == before
    assert [model.id for model in cluster.client.models.list()] == ["bf16", "chat", "fp8", "nvfp4"]
    assert cluster.mixfleet("status").returncode == 0
    assert ADA in cluster.mixfleet("plan", cluster.folder / "config.yaml").stdout


def test_each_response_names_what_served_it(cluster):
    for format, pool in (("fp8", ADA), ("NVFP4", BLACKWELL)):
        response = cluster.chat(f"chat:{format}")
        assert response.json()["model"] == "chat"
        assert response.headers["x-mixfleet-format"] == format.lower()
        assert (
            response.headers["x-mixfleet-pool"]
            == cluster.replicas("chat")[response.headers["x-mixfleet-replica"]]
            == pool
        )
        assert response.headers["x-mixfleet-simulated"] == "true"


def test_handles_answer_and_are_traced(cluster, collector):
    result = cluster.python(f"""
        request = {{"messages": [{{"role": "user", "content": "Hello"}}], "max_tokens": 3}}
        chat = serve.get_app_handle("chat")
        result = {{
            "whole": chat.chat.remote(request, traceparent="{PARENT}").result(),
            "chunks": list(chat.options(stream=True).chat_stream.remote(request)),
            "text": serve.get_app_handle("gateway").completions.remote({{"model": "chat:fp8", "prompt": "a"}}).result(),
        }}
        try:
            chat.chat.remote({{**request, "max_tokens": 10**6}}).result()
        except mixfleet.RequestError as error:
            result["error"] = [error.status, error.message]
    """)
    first, *rest = result["chunks"]
    said = "".join(chunk["choices"][0]["delta"]["content"] for chunk in result["chunks"])
    assert said == result["whole"]["choices"][0]["message"]["content"]
    assert set(first["mixfleet"]) == {"pool", "format", "replica", "trace_id"}
    assert not any("mixfleet" in chunk or "usage" in chunk for chunk in rest)
    assert result["text"]["mixfleet"]["pool"] == ADA
    assert result["error"][0] == 400
    assert "maximum context length" in result["error"][1]
    request, stages = collector.trace(result["whole"]["mixfleet"]["trace_id"])
    assert f"{request.trace_id.hex()}-{request.parent_span_id.hex()}" in PARENT
    assert set(stages) == set(collector.trace(first["mixfleet"]["trace_id"])[1])
    assert set(stages) == {"queue", "route", "engine.queue", "prefill", "decode"}


def test_the_manuals_program_and_its_reporting_commands_run_as_written(cluster, tmp_path):
    (program,) = blocks(ROOT / "docs/api.md", "python")
    (tmp_path / "program.py").write_text(program)
    assert "'trace_id'" in cluster.shell(f"{sys.executable} {tmp_path}/program.py")
    trace_id = cluster.chat().headers["x-mixfleet-trace-id"]
    shown = {tuple(words) for page in PAGES for words in commands(page) if words[0] in ("status", "trace", "usage")}
    assert len(shown) > 4
    for words in shown:
        words = [trace_id[:8] if word == "4785e85b" else word for word in words]
        until(lambda words=words: cluster.mixfleet(*words).returncode == 0, 10)


def test_replicas_take_effect_with_no_restart_even_after_a_bad_config(cluster, base, formats):
    def fp8(replicas, **args):
        return model_app("fp8", formats["fp8"], settings={"replicas": replicas}, **args)

    cluster.deploy(*base, fp8(1))
    first = cluster.replicas("fp8")
    bad = [
        (fp8(1, contex=1024), ("unknown key `contex`", "`context`")),
        (model_app("fp8", "/no/such/checkpoint"), ("/no/such/checkpoint", "Check the path")),
        (model_app("fp8", {"source": formats["nvfp4"], "pool": "ada"}), ("needs FP4 cores", "allow_fallback")),
    ]
    for app, words in bad:
        cluster.deploy(*base, app, wait=False)
        assert len(cluster.until_problem(*words)) < 700
        assert cluster.chat("fp8").headers["x-mixfleet-replica"] in first
    shown = cluster.shell("serve status")
    assert "DEPLOY_FAILED" in shown
    assert "Traceback" not in shown
    assert cluster.mixfleet("status").returncode == 1
    cluster.deploy(*base, fp8(3))
    cluster.until_status(lambda status: len(cluster.replicas("fp8", status)) == 3)
    three = cluster.replicas("fp8")
    assert first.keys() < three.keys()
    cluster.deploy(*base, fp8({"mni": 1}), wait=False)
    cluster.until_problem("unknown key `mni`", "earlier settings stay")
    assert cluster.replicas("fp8") == three
    cluster.deploy(*base, fp8(1))
    status = cluster.until_status(lambda s: sum(bool(c["replicas"]) for p in s["pools"] for c in p["cards"]) == 3)
    assert cluster.replicas("fp8", status).keys() < three.keys()


def test_a_port_in_use_is_named_and_the_old_gateway_serves_on(cluster, base):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        cluster.gateway_args["port"] = holder.getsockname()[1]
        try:
            cluster.deploy(*base, wait=False)
            cluster.until_problem(str(cluster.gateway_args["port"]), "in use")
        finally:
            cluster.gateway_args["port"] = cluster.port
    assert cluster.chat().ok
    cluster.deploy(*base)
    cluster.until_status(lambda status: not status["problems"])


def test_a_model_at_zero_is_woken_by_a_request_and_not_by_polling(cluster, base, formats, collector):
    sleepy = model_app(
        "sleepy", formats["fp8"], settings={"replicas": {"min": 0, "idle_s": 2}}, engine={"args": {"start-s": 2}}
    )
    broken = model_app(
        "broken",
        formats["fp8"],
        engine=cluster.fake_engine(dies_with="vllm: error: unrecognized arguments: --no-kernels"),
    )
    cluster.deploy(*base, sleepy, broken, wait=False)
    cluster.until_problem("broken", "--no-kernels")
    until(lambda: cluster.get("/ready/sleepy").ok)
    assert all(cluster.get(path).ok for path in ("/v1/models", "/health", "/ready") * 5)
    assert not [d for d in cluster.status()["decisions"] if d["model"] == "sleepy"]
    assert cluster.get("/ready/broken").status_code == 503
    assert "--no-kernels" in cluster.chat("broken").json()["error"]["message"]
    response = cluster.chat("sleepy")
    assert response.ok
    assert seconds(collector.trace(response.headers["x-mixfleet-trace-id"])[1]["load"]) >= 2
    status = cluster.until_status(lambda status: not cluster.replicas("sleepy", status))
    assert "not needed" in next(d for d in status["decisions"] if d["model"] == "sleepy")["reason"]
    assert len(cluster.starts("broken")) == 1


def test_replicas_follow_the_traffic(cluster, base, formats):
    engine = {"args": {"max-num-seqs": 2}}
    cluster.deploy(*base, model_app("busy", formats["fp8"], settings={"replicas": {"max": 2}}, engine=engine))

    def press(_):
        for _ in range(300):
            assert cluster.chat("busy", max_tokens=10).ok
            if len(cluster.replicas("busy")) == 2:
                return True
        return False

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(press, range(8)))
    assert "requests/s arrive" in next(d for d in cluster.status()["decisions"] if d["model"] == "busy")["reason"]


def test_a_changed_model_rolls_in_a_full_pool_and_finishes_its_streams(cluster, base, formats):
    def wide(context):
        return model_app("wide", {"source": formats["nvfp4"], "gpus": 2}, context=context)

    cluster.deploy(*base, wide(4096))
    (old,) = cluster.replicas("wide")
    stream = cluster.chat("wide", max_tokens=2500, stream=True)
    cluster.deploy(*base, wide(8192), wait=False)
    assert len(events_of(stream)) == 2500 + 3
    cluster.until_status(lambda status: cluster.replicas("wide", status).keys() - {old})
    assert cluster.chat("wide", content="long " * 5000).ok


def test_serving_goes_on_while_the_planner_is_down(cluster, base):
    cluster.deploy(*base)
    before = cluster.replicas("chat")
    children = psutil.Process(cluster.process.pid).children(recursive=True)
    planner = next(process for process in children if "ray::Planner" in " ".join(process.cmdline()))
    planner.kill()

    def back():
        assert cluster.chat().ok
        return (status := cluster.status()) and cluster.replicas("chat", status) == before

    until(back)


def test_a_hang_up_is_traced_as_cancelled(cluster, collector):
    with cluster.chat(max_tokens=100_000, stream=True) as response:
        next(response.iter_lines())
    request, _ = collector.trace(response.headers["x-mixfleet-trace-id"])
    assert attributes(request)["error.type"] == "cancelled"


def test_killing_up_itself_leaves_no_process_behind(cluster):
    pids = [process.pid for process in psutil.Process(cluster.process.pid).children(recursive=True)]
    cluster.process.kill()
    until(lambda: not any(map(alive, pids)), timeout=30)
