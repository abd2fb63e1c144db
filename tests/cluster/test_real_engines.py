"""The real vLLM and the real llama.cpp, on the CPU."""

import io
import json
import math
import os
import shutil
import signal
import wave

import anthropic
import httpx2
import openai
import psutil
import pytest

from mixfleet.checkpoints.checkpoint import read_checkpoint
from mixfleet.checkpoints.download import download
from support.cluster import Cluster, events_of
from support.collector import attributes, seconds
from support.commands import until
from support.fetch_models import CHAT, EMBED, RERANK, SPEECH
from support.models import model_app, path_from

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


YES_OR_NO = [{"role": "user", "content": 'Is Paris in France? Answer {"yes": true} or {"yes": false}.'}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "pick",
            "parameters": {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]},
        },
    }
]
VARYING = {
    "id",
    "created",
    "created_at",
    "item_id",
    "metrics",
    "timings",
    "prompt_tokens_details",
    "input_tokens_details",
    "system_fingerprint",
}


def write_adapter(folder):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    layers = [f"base_model.model.model.layers.{n}.self_attn.o_proj" for n in range(30)]
    shapes = {"lora_A": (4, 576), "lora_B": (576, 4)}
    save_file(
        {f"{layer}.{part}.weight": torch.randn(size) / 3 for layer in layers for part, size in shapes.items()},
        folder / "adapter_model.safetensors",
    )
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    return str(folder)


def engine_of(cluster, model):
    def is_it(words):
        return "--served-model-name" in words and words[words.index("--served-model-name") + 1] == model

    children = psutil.Process(cluster.process.pid).children(recursive=True)
    return next(process for process in children if process.name() != "sh" and is_it(process.cmdline()))


def both(cluster, model, kind=openai.OpenAI):
    """A client of the gateway, and one of the bare engine behind it."""
    words = engine_of(cluster, model).cmdline()
    bare = httpx2.Client(transport=httpx2.HTTPTransport(uds=words[words.index("--uds") + 1]))
    url = cluster.url + ("/v1" if kind is openai.OpenAI else "")
    return [
        kind(base_url=url, api_key="none", max_retries=0, timeout=120, **more) for more in ({}, {"http_client": bare})
    ]


def stable(value):
    """Less what differs between any two answers."""
    value = value.model_dump(exclude_none=True, warnings=False) if hasattr(value, "model_dump") else value
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in VARYING and item is not None}
    if isinstance(value, list):
        return list(map(stable, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def same(clients, call):
    through, bare = (call(client) for client in clients)
    assert stable(through) == stable(bare)
    return through


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    vllm = os.environ.get("MIXFLEET_TEST_VLLM") or shutil.which("vllm") or pytest.skip("vLLM is not installed")
    engine = {"kind": "vllm", "command": [os.path.abspath(vllm)]}
    apps = [
        model_app(
            "chat", {"source": CHAT, "pool": "cpu"}, context=2048, engine=engine | {"args": {"max-num-seqs": 16}}
        ),
        model_app("embed", {"source": EMBED, "pool": "cpu"}, engine=engine),
        model_app("rerank", {"source": RERANK, "pool": "cpu"}, engine=engine),
        model_app("speech", {"source": SPEECH, "pool": "cpu"}, engine=engine | {"args": {"max-num-seqs": 4}}),
        model_app(
            "tools",
            {"source": CHAT, "pool": "cpu"},
            context=1024,
            adapters={"tuned": write_adapter(tmp_path_factory.mktemp("lora"))},
            engine=engine
            | {"args": {"enable-auto-tool-choice": True, "tool-call-parser": "hermes", "max-num-seqs": 4}},
        ),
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
    assert attributes(stages["prefill"])["mixfleet.timed_by"] == "engine"
    assert sum(map(seconds, stages.values())) == pytest.approx(seconds(request), abs=1e-4)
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


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 2},
        {"n": 2, "temperature": 1, "seed": 3},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": TOOLS[0]["function"]["parameters"]},
            }
        },
        {
            "model": "tools",
            "max_tokens": 48,
            "messages": YES_OR_NO,
            "tools": TOOLS,
            "tool_choice": {"type": "function", "function": {"name": "pick"}},
        },
        {"model": "tuned"},
    ],
)
def test_chat_answers_as_the_bare_engine_does(cluster, fields):
    request = {"model": "chat", "messages": QUESTION, "temperature": 0, "max_tokens": 12} | fields
    clients = both(cluster, "chat" if request["model"] == "chat" else "tools")
    answer = same(clients, lambda client: client.chat.completions.create(**request))
    assert len(answer.choices) == fields.get("n", 1)
    assert bool(answer.choices[0].message.tool_calls) == ("tools" in fields)
    if request["model"] == "tuned":
        assert "Paris." not in answer.choices[0].message.content
        assert "tuned" in [model.id for model in cluster.client.models.list()]


def test_responses_answer_as_the_bare_engine_does(cluster):
    request = {"model": "chat", "input": QUESTION, "temperature": 0, "max_output_tokens": 16}
    clients = both(cluster, "chat")
    assert "Paris" in same(clients, lambda client: client.responses.create(**request)).output_text
    assert (
        same(clients, lambda client: list(client.responses.create(**request, stream=True)))[-1].type
        == "response.completed"
    )


def test_the_anthropic_client_is_answered_as_by_the_bare_engine(cluster):
    request = {"model": "chat", "messages": QUESTION}
    clients, sampling = both(cluster, "chat", anthropic.Anthropic), {"max_tokens": 12, "extra_body": {"temperature": 0}}
    clients[0].messages.create(**request, **sampling)  # Its usage says how much was cached.
    assert "Paris" in same(clients, lambda client: client.messages.create(**request, **sampling)).content[0].text
    assert (
        same(clients, lambda client: list(client.messages.create(**request, **sampling, stream=True)))[-1].type
        == "message_stop"
    )
    counted = same(clients, lambda client: client.messages.count_tokens(**request)).input_tokens
    with pytest.raises(anthropic.BadRequestError, match="2048"):
        clients[0].messages.create(model="chat", messages=[{"role": "user", "content": "a " * 3000}], max_tokens=1)
    traces = until(lambda: [t for t in cluster.get("/traces?limit=3").json()["traces"] if t["output_tokens"]])
    assert (traces[0]["input_tokens"], traces[0]["output_tokens"]) == (counted, 8)


def tone():
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 1, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(128 + int(60 * math.sin(n / 6)) for n in range(16_000)))
    return sound.getvalue()


def test_the_other_routes_answer_as_the_bare_engine_does(cluster):
    def post(model, path, **body):
        return same(
            both(cluster, model), lambda c: c.post(cluster.url + path, body={"model": model, **body}, cast_to=object)
        )

    ranked = post("rerank", "/v1/rerank", query="Capital of France?", documents=["Cats purr.", "Paris is the capital."])
    assert [result["index"] for result in ranked["results"]] == [1, 0]
    assert len(post("rerank", "/v1/score", queries="France", documents=["Paris", "Cats"])["data"]) == 2
    assert (
        post("chat", "/detokenize", tokens=post("chat", "/tokenize", prompt="Héllo there")["tokens"])["prompt"]
        == "Héllo there"
    )
    speech = {
        "model": "speech",
        "file": ("a.wav", tone()),
        "language": "en",
        "temperature": 0,
        "extra_body": {"max_completion_tokens": 5},
    }
    # The bare engine's own words for a pure tone differ from call to call.
    through, bare = (client.audio.transcriptions.create(**speech) for client in both(cluster, "speech"))
    assert through.text
    assert stable(through) == stable(bare) | {"text": through.text}


def test_a_tool_call_with_no_parser_names_the_setting(cluster):
    with pytest.raises(openai.BadRequestError, match=r"tool-call-parser.*engine\.args"):
        cluster.client.chat.completions.create(model="chat", messages=QUESTION, tools=TOOLS)


def test_handles_reach_all_of_it(cluster, tmp_path):
    (tmp_path / "a.wav").write_bytes(tone())
    result = cluster.python(f"""
        gateway, chat = serve.get_app_handle("gateway"), {{"model": "chat", "messages": {QUESTION}}}
        sound = {{"file": open("{tmp_path}/a.wav", "rb").read(), "language": "en", "max_completion_tokens": 3}}
        calls = [
            gateway.messages.remote(chat | {{"max_tokens": 2}}),
            gateway.count_tokens.remote(chat),
            gateway.responses.remote({{"model": "chat", "input": "Hi", "max_output_tokens": 2}}),
            gateway.tokenize.remote(chat),
            gateway.detokenize.remote({{"model": "chat", "tokens": [100]}}),
            serve.get_app_handle("embed").embeddings.remote({{"input": "Hi"}}),
            serve.get_app_handle("rerank").rerank.remote({{"query": "a", "documents": ["b"]}}),
            serve.get_app_handle("rerank").score.remote({{"queries": "a", "documents": ["b"]}}),
            serve.get_app_handle("speech").transcriptions.remote(sound),
        ]
        result = [call.result() for call in calls]
        result += list(gateway.options(stream=True).messages_stream.remote(chat | {{"max_tokens": 2}}))[:1]
    """)
    keys = ("content", "input_tokens", "output", "tokens", "prompt", "data", "results", "data", "text", "message")
    assert all(key in answer and "mixfleet" in answer for key, answer in zip(keys, result, strict=True))


def test_bench_and_usage_agree_on_the_real_engine(cluster, tmp_path):
    def tokens():
        rows = json.loads(cluster.mixfleet("usage", "--by", "model", "--json").stdout)["usage"]
        return next((row["output_tokens"] for row in rows if row["model"] == "chat"), 0)

    before, prompts = tokens(), tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"messages": QUESTION, "contains": city}) for city in ("Paris", "Lyon")))
    result = cluster.mixfleet(
        "bench", "chat", "--prompts", prompts, "--concurrency", 2, "--out", tmp_path / "a.json", "--json"
    )
    cold, warm = (report := json.loads(result.stdout))["summary"]
    assert cold["faults"] == warm["faults"] == {"not as expected": 1}
    assert set(cold["stages_ms"]) == {"queue", "route", "engine.queue", "prefill", "decode"}
    assert all(report["setup"][name] for name in ("tokenizer", "template", "engine version", "engine command"))
    assert tokens() - before == 5 * 8
    assert cluster.mixfleet("compare", tmp_path / "a.json").returncode == 0


def test_prompts_and_answers_stay_out_of_logs_traces_and_status(cluster, collector):
    for model in ("chat", "gguf"):
        cluster.chat(model, "zebra-canary")
        cluster.chat(model, "zebra-canary", temperature="zebra-canary")
    texts = [file.read_text(errors="replace") for file in cluster.logs.rglob("*") if file.is_file()]
    assert any("Backends selected" in text for text in texts)
    texts += [cluster.get("/status").text, cluster.get("/traces?limit=500").text, str(collector.spans)]
    assert not [
        text[text.index(word) - 200 :][:400] for text in texts for word in ("zebra-canary", "is Paris") if word in text
    ]


def test_a_stream_survives_its_vllm_being_killed(cluster):
    request = {
        "model": "chat",
        "messages": [{"role": "user", "content": "Count from 1 to 20."}],
        "temperature": 0,
        "max_tokens": 30,
    }
    whole = cluster.client.chat.completions.create(**request)
    engine, chunks = engine_of(cluster, "chat"), []
    for chunk in cluster.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        chunks.append(chunk)
        if len(chunks) == 8:
            engine.send_signal(signal.SIGKILL)
    assert "".join(c.choices[0].delta.content for c in chunks if c.choices) == whole.choices[0].message.content
    assert stable(chunks[-1].usage) == stable(whole.usage)
    assert engine_of(cluster, "chat") != engine


def test_a_flag_that_the_real_vllm_lacks_fails_by_name_and_the_old_engine_serves_on(cluster, apps):
    before = cluster.replicas("chat")
    changed = apps[0] | {"args": apps[0]["args"] | {"engine": apps[0]["args"]["engine"] | {"args": {"swap-space": 4}}}}
    cluster.deploy(changed, *apps[1:], wait=False)
    cluster.until_problem("has no flag --swap-space")
    assert cluster.chat().headers["x-mixfleet-replica"] in before
