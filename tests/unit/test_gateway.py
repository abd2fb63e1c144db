"""What clients and engines see of each other, and what happens when either goes away."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anthropic
import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from mixfleet.api.answers import Answer
from mixfleet.api.dialects import ANTHROPIC, OPENAI, RESPONSES, event
from mixfleet.api.forms import read_form
from mixfleet.api.operations import BY_PATH
from mixfleet.api.upstream import ConnectionLost
from mixfleet.engines.simulated.text import token
from support.cluster import events_of
from support.commands import until
from support.stack import Stack

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"url": {"default": "x"}}}}}]


def text_of(events):
    choices = [choice for chunk in events if isinstance(chunk, dict) for choice in chunk.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)


def test_unknown_fields_and_images_reach_the_engine_unchanged(stack):
    gateway = stack()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    fields = {"messages": [{"role": "user", "content": [image]}], "tools": TOOLS, "brand_new": {"é": [1.5, None]}}
    assert gateway.chat(model="chat:FP8", **fields).ok
    assert gateway.received[0][2] == {"model": "chat", "max_tokens": 4, **fields}


def test_a_sound_file_and_its_form_reach_the_engine_unchanged(stack):
    gateway, sound = stack(), bytes(range(256)) * 5000 + b"\r\n--"
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
    client.audio.transcriptions.create(
        model="speech:fp8", file=("é.wav", sound), timestamp_granularities=["word", "segment"]
    )
    ((_, headers, raw),) = gateway.received
    assert sound in raw
    assert read_form(raw, headers[b"content-type"]) == {
        "model": "speech",
        "file": ("é.wav", sound),
        "timestamp_granularities[]": ["word", "segment"],
    }


def test_a_client_gets_usage_only_if_it_asks_and_never_the_engines_timings(stack):
    gateway = stack()
    for options in (None, {"continuous_usage_stats": True}, {"include_usage": True}):
        *chunks, done = events_of(gateway.chat(stream=True, stream_options=options))
        assert done == "[DONE]"
        assert ["usage" in chunk for chunk in chunks] == [False] * 6 + [True] * (options == {"include_usage": True})
        assert not any("metrics" in chunk for chunk in chunks)
    assert "metrics" not in gateway.chat().json()


def test_a_requests_stages_add_up_to_its_duration(stack):
    gateway = stack()
    for response in (
        gateway.chat(),
        gateway.chat(stream=True),
        gateway.post("/v1/embeddings", {"model": "embed", "input": "a"}),
    ):
        assert response.content
    until(lambda: not gateway.open)
    traces = gateway.finished()
    assert sorted(len(trace.stages) for trace in traces) == [3, 5, 5]
    for trace in traces:
        assert sum(seconds for _, seconds in trace.stages) == pytest.approx(trace.seconds, abs=1e-6)


def test_errors_have_the_shape_and_status_that_each_client_expects(stack):
    gateway = stack()
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.NotFoundError, match="Did you mean `chat`"):
        client.chat.completions.create(model="chta", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="It has: fp8"):
        client.chat.completions.create(model="chat:nvfp4", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match=r"an embedding model.*/v1/embeddings"):
        client.chat.completions.create(model="embed", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        client.chat.completions.create(model="chat", messages=HELLO, max_tokens=10**7, stream=True)
    assert raised.value.type == "BadRequestError"
    with pytest.raises(openai.BadRequestError, match="state on one replica"):
        client.responses.create(model="chat", input="Hello", previous_response_id="resp_1")
    with pytest.raises(anthropic.NotFoundError) as raised:
        anthropic.Anthropic(base_url=gateway.url, api_key="none").messages.create(
            model="x", messages=HELLO, max_tokens=1
        )
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_docs_describe_every_route(stack):
    url = stack().url
    page, schema = requests.get(f"{url}/docs", timeout=5).text, requests.get(f"{url}/openapi.json", timeout=5).json()
    assert all(path in page and path in schema["paths"] for path in [*BY_PATH, "/status", "/v1/models"])
    assert "http" not in page


@pytest.mark.parametrize("moment", ["queued", "before the first token", "mid-stream", "plain call"])
def test_a_hang_up_stops_the_engine_frees_the_slot_and_is_traced(stack, moment):
    gateway = stack(replicas=1, most_running=1, step_s=0.3 if moment == "before the first token" else 0.002)
    blocker = gateway.chat(stream=True, max_tokens=10**5) if moment == "queued" else None
    body = json.dumps({"model": "chat", "messages": HELLO, "max_tokens": 10**5, "stream": moment != "plain call"})
    with socket.create_connection((gateway.args.host, gateway.args.port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        until(lambda: gateway.open == 2 + bool(blocker), every=0.01)
        if moment == "mid-stream":
            assert b"200 OK" in client.recv(100)
    until(lambda: gateway.open == 2 * bool(blocker), timeout=5)
    assert [trace.result for trace in gateway.finished()] == ["cancelled"]
    assert len(gateway.received) == 1


def test_only_a_full_queue_or_a_wait_past_its_limit_is_refused(stack):
    gateway = stack(replicas=1, most_running=1, settings={"queue": {"max_requests": 1, "max_wait_s": 1}})
    with gateway.chat(stream=True, max_tokens=10**5), ThreadPoolExecutor() as threads:
        waiting = threads.submit(gateway.chat)
        until(lambda: gateway.open == 3, every=0.01)
        refusals = gateway.chat(), waiting.result()
    assert [(response.status_code, response.headers["retry-after"]) for response in refusals] == [
        (429, "5"),
        (503, "5"),
    ]


def busy(gateway):
    return until(
        lambda: next((engine for engine in gateway.engines if engine.clock.batcher.running), None), every=0.005
    )


def test_a_request_whose_engine_dies_before_the_first_byte_is_retried(stack):
    gateway = stack()
    with ThreadPoolExecutor() as threads:
        response = threads.submit(gateway.chat, max_tokens=200, tools=TOOLS)
        gateway.kill(busy(gateway))
    assert response.result().json()["usage"]["completion_tokens"] == 200
    assert "retry" in [name for name, _ in gateway.finished()[0].stages]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_broken_stream_is_continued_with_no_text_lost_or_repeated(stack, path):
    gateway = stack(replicas=3)
    prompt = {"messages": HELLO} if "chat" in path else {"prompt": "Hello"}
    response = gateway.post(
        path, {"model": "chat", "max_tokens": 400, "stream": True, "stream_options": {"include_usage": True}, **prompt}
    )
    for _ in range(2):
        engine = busy(gateway)
        until(lambda engine=engine: engine.clock.batcher.step > 20, every=0.005)
        gateway.kill(engine)
        until(lambda engine=engine: not engine.clock.batcher.running, every=0.005)
    *chunks, usage, done = events_of(response)
    assert text_of(chunks) == "".join(map(token, range(2, 402)))
    assert len({(chunk["id"], chunk["object"]) for chunk in [*chunks, usage]}) == 1
    assert [c["choices"][0]["finish_reason"] for c in chunks if c["choices"][0]["finish_reason"]] == ["length"]
    assert (usage["usage"], done) == ({"prompt_tokens": 2, "completion_tokens": 400, "total_tokens": 402}, "[DONE]")
    (trace,) = gateway.finished()
    assert (trace.output_tokens, [name for name, _ in trace.stages].count("continuation")) == (400, 2)


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"n": 2}, {"response_format": {"type": "json_object"}}, {"logprobs": True}]
)
def test_a_stream_that_cannot_be_continued_ends_with_an_error(stack, fields):
    gateway = stack()
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
    chunks = client.chat.completions.create(model="chat", messages=HELLO, max_tokens=5000, stream=True, **fields)
    gateway.kill(busy(gateway))
    with pytest.raises(openai.APIError, match="cannot be continued"):
        list(chunks)


def test_a_broken_anthropic_stream_ends_with_an_error(stack):
    async def script(engine):
        yield b"event: content_block_delta\n" + event(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}}
        )

    gateway = stack(replicas=1)
    gateway.engines[0].script = script
    client = anthropic.Anthropic(base_url=gateway.url, api_key="none")
    with pytest.raises(anthropic.APIStatusError, match="cannot be continued"):
        list(client.messages.create(model="chat", messages=HELLO, max_tokens=9, stream=True))


def test_a_request_that_kills_engines_is_not_passed_on_without_end(stack):
    async def poison(engine):
        engine.relay.cut()
        yield await asyncio.sleep(0, b"")

    gateway = stack(replicas=5)
    for engine in gateway.engines:
        engine.script = poison
    assert gateway.chat().status_code == 502
    assert len(gateway.received) == 2


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "usage",
                    "choices",
                    "delta",
                    "content",
                    "error",
                    "metrics",
                    "type",
                    "response",
                    "image_url",
                    "url",
                    "prompt_tokens",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


def relay(dialect, pieces):
    answer = Answer(dialect, hides_usage=dialect is OPENAI)
    passed = b"".join(map(answer.events, pieces))
    try:
        return passed + answer.last_events(), answer.output_tokens
    except ConnectionLost:
        return passed, "lost"


@given(
    st.lists(st.text(max_size=12) | st.sampled_from(['"usage"', "data: [DONE]\n\n", "error", "abort"]), min_size=1),
    st.lists(st.integers(0, 2000)),
    st.booleans(),
)
def test_a_stream_reads_the_same_however_it_is_cut_up(texts, cuts, crlf):
    chunks = b"".join(event({"choices": [{"delta": {"content": text}}]}) for text in ["a", *texts])
    stream = chunks + event({"choices": [], "usage": {"completion_tokens": 7}}) + b"data: [DONE]\n\n"
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    edges = [0, *sorted(cuts), len(stream)]
    assert relay(OPENAI, [stream[a:b] for a, b in pairwise(edges) if stream[a:b]]) == (chunks + b"data: [DONE]\n\n", 7)


@settings(max_examples=300)
@given(st.sampled_from([OPENAI, RESPONSES, ANTHROPIC]), st.lists(JSON.map(event) | st.binary(min_size=1, max_size=20)))
def test_whatever_an_engine_streams_nothing_crashes(dialect, pieces):
    passed, _ = relay(dialect, pieces)
    assert passed == b"" or passed.endswith(b"\n\n")


@pytest.fixture(scope="module")
def shared():
    gateway = Stack(step_s=0)
    yield gateway
    gateway.close()


FIELDS = [
    "messages",
    "prompt",
    "input",
    "stream",
    "stream_options",
    "n",
    "service_tier",
    "tools",
    "query",
    "documents",
    "logprobs",
    "cache_salt",
]


@settings(max_examples=400)
@given(
    st.sampled_from(list(BY_PATH)),
    st.builds(
        lambda model, rest: json.dumps({"model": model, **rest}),
        st.sampled_from(["chat", "embed", "chat:"]) | JSON,
        st.dictionaries(st.sampled_from(FIELDS), JSON),
    )
    | st.binary(max_size=40),
    st.sampled_from(["application/json", "multipart/form-data", "multipart/form-data; boundary=x"]),
)
def test_whatever_a_client_sends_the_answer_is_never_a_500(shared, path, body, kind):
    response = requests.post(
        shared.url + path, data=body, headers={"content-type": kind, "traceparent": "00-z"}, timeout=10
    )
    assert response.status_code in (200, 400, 404)
    assert response.ok or response.json()["error"]["message"]


@given(
    st.sampled_from(
        ["/traces?limit=", "/traces?within_s=", "/usage?since=", "/usage?by=", "/ready/", "/v1/models/", "/"]
    ),
    st.text(max_size=9),
)
def test_whatever_a_client_asks_for_the_answer_is_never_a_500(shared, path, rest):
    assert requests.get(shared.url + path + "x" + requests.utils.quote(rest), timeout=10).status_code in (400, 404)
