"""The real vLLM and the real llama.cpp, on the CPU."""

import os
import shutil

import pytest

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.download import download
from support.cluster import Cluster, events_of
from support.collector import attributes, seconds
from support.models import model_app, path_from

CHAT, EMBED = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    vllm = os.environ.get("MIXFLEET_TEST_VLLM") or shutil.which("vllm") or pytest.skip("vLLM is not installed")
    engine = {"kind": "vllm", "command": [os.path.abspath(vllm)]}
    apps = [
        model_app(
            "chat", {"source": CHAT, "pool": "cpu"}, context=2048, engine=engine | {"args": {"max-num-seqs": 16}}
        ),
        model_app("embed", {"source": EMBED, "pool": "cpu"}, engine=engine),
    ]
    if server := os.environ.get("MIXFLEET_TEST_LLAMA_SERVER"):
        from support.gguf_export import export

        file = export(download(read_checkpoint(CHAT)), tmp_path_factory.mktemp("gguf") / "small.gguf")
        apps.append(model_app("gguf", {"source": file, "pool": "cpu"}, context=1024, engine={"command": [server]}))
    return apps


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector, apps):
    cluster = Cluster(tmp_path_factory.mktemp("real"), collector.env | {"CUDA_VISIBLE_DEVICES": ""})
    with cluster.up(cluster.write_config(*apps), timeout=600):
        assert cluster.status()["problems"] == []
        yield cluster


@pytest.mark.parametrize("stream", [True, False])
def test_vllm_chats_and_its_trace_has_every_stage(cluster, collector, stream):
    create = cluster.client.chat.completions.with_raw_response.create
    response = create(model="chat", messages=QUESTION, temperature=0, max_tokens=12, stream=stream)
    answer = response.parse()
    said = "".join(c.choices[0].delta.content for c in answer) if stream else answer.choices[0].message.content
    assert "Paris" in said
    request, stages = collector.trace(response.headers["x-mixfleet-trace-id"])
    assert set(stages) == {"queue", "route", "engine.queue", "prefill", "decode"}
    assert attributes(stages["decode"])["mixfleet.timed_by"] == "engine"
    assert 0 < sum(map(seconds, stages.values())) <= seconds(request) + 1e-5
    assert attributes(request)["gen_ai.usage.output_tokens"] == 8


def test_a_client_gets_no_chunk_or_field_that_it_did_not_ask_for(cluster):
    for path, prompt in (("chat/completions", {"messages": QUESTION}), ("completions", {"prompt": "One, two,"})):
        body = {"model": "chat", "max_tokens": 3, **prompt}
        *chunks, done = events_of(cluster.post(f"/v1/{path}", body | {"stream": True}))
        assert done == "[DONE]"
        assert all(chunk["choices"] and not chunk.keys() & {"usage", "metrics"} for chunk in chunks)
        last = events_of(
            cluster.post(f"/v1/{path}", body | {"stream": True, "stream_options": {"include_usage": True}})
        )[-2]
        assert last["usage"]["completion_tokens"] == 3
        assert "metrics" not in last
        assert "metrics" not in cluster.post(f"/v1/{path}", body).json()


def test_vllms_own_request_fields_reach_it(cluster):
    answer = cluster.chat(max_tokens=2, return_token_ids=True).json()
    assert len(answer["choices"][0]["token_ids"]) == 2


def test_vllm_embeds(cluster, collector):
    texts = ["A cat sleeps.", "A kitten naps.", "Bond yields rose."]
    response = cluster.client.embeddings.with_raw_response.create(model="embed", input=texts)
    cat, kitten, bonds = (item.embedding for item in response.parse().data)
    assert len(cat) == 384
    assert sum(map(float.__mul__, cat, kitten)) > sum(map(float.__mul__, cat, bonds)) + 0.3
    assert set(collector.trace(response.headers["x-mixfleet-trace-id"])[1]) == {"queue", "route", "prefill"}


def test_vllms_kernel_table_and_version_are_read(cluster):
    (replica,) = cluster.status()["models"][0]["placements"][0]["replicas"]
    assert replica["engine_version"].startswith("0.")
    assert {kernel.partition(":")[0] for kernel in replica["kernels"]} == {"attention", "linear"}


def test_llama_cpp_serves_gguf(cluster, collector):
    path_from("MIXFLEET_TEST_LLAMA_SERVER")
    create = cluster.client.chat.completions.with_raw_response.create
    response = create(model="gguf", messages=QUESTION, temperature=0, max_tokens=12, stream=True)
    chunks = list(response.parse())
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert {chunk.model for chunk in chunks} == {"gguf"}
    assert response.headers["x-mixfleet-format"] == "gguf"
    assert set(collector.trace(response.headers["x-mixfleet-trace-id"])[1]) == {"queue", "route", "prefill", "decode"}
    assert "weights: CPU" in cluster.mixfleet("status").stdout


def test_a_flag_that_the_real_vllm_lacks_fails_by_name_and_the_old_engine_serves_on(cluster, apps):
    before = cluster.replicas("chat")
    changed = apps[0] | {"args": apps[0]["args"] | {"engine": apps[0]["args"]["engine"] | {"args": {"swap-space": 4}}}}
    cluster.deploy(changed, *apps[1:], wait=False)
    cluster.until_problem("has no flag --swap-space")
    assert cluster.chat().headers["x-mixfleet-replica"] in before
