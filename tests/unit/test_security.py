import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from mixfleet.api import bodies, listener
from mixfleet.api.dialects import event
from mixfleet.config.gateway import GatewayArgs
from mixfleet.config.keys import Key, digest, read_keys
from mixfleet.config.model import parse_model_args
from mixfleet.errors import ConfigError
from support.commands import assert_refused, mixfleet, until

KEYS = [
    Key(name=name, sha256=digest(name.encode()), **limits)
    for name, limits in {
        "admin": {"admin": True},
        "app": {},
        "narrow": {"models": ["embed"]},
        "slow": {"rate": 0.1},
        "batch": {"flex": True},
    }.items()
]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def raw(gateway, head):
    client = socket.create_connection((gateway.args.host, gateway.args.port), timeout=10)
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n" + head)
    return client


def test_the_gateway_leaves_loopback_only_with_keys():
    with pytest.raises(ConfigError, match="Set `keys`"):
        GatewayArgs.parse({"host": "0.0.0.0"}, "gateway")


def test_keys_are_added_listed_and_revoked_and_only_hashes_are_stored(tmp_path):
    env = {"MIXFLEET_KEYS": str(file := tmp_path / "keys.yaml")}
    with ThreadPoolExecutor() as threads:
        secrets = list(
            threads.map(
                lambda n: mixfleet("keys", "add", n, "--model", "chat", env=env).stdout.strip(), ["a", "no", "1e3"]
            )
        )
    assert {key.sha256 for key in read_keys(file)} == {digest(secret.encode()) for secret in secrets}
    assert not any(secret in file.read_text() for secret in secrets)
    assert file.stat().st_mode & 0o077 == 0
    assert_refused(mixfleet("keys", "add", "a", env=env), "exists")
    assert mixfleet("keys", "revoke", "a", env=env).returncode == 0
    assert sorted(key["name"] for key in json.loads(mixfleet("keys", "list", "--json", env=env).stdout)["keys"]) == [
        "1e3",
        "no",
    ]


def test_each_key_gets_what_it_is_allowed(stack):
    gateway = stack(keys=KEYS)

    def get(path, key):
        return requests.get(gateway.url + path, headers=bearer(key), timeout=5)

    assert [
        gateway.chat(headers).status_code
        for headers in (None, bearer("wrong"), bearer("app"), {"x-api-key": "app"}, bearer("narrow"))
    ] == [401, 401, 200, 200, 403]
    assert [model["id"] for model in get("/v1/models", "narrow").json()["data"]] == ["embed"]
    assert {get(path, "app").status_code for path in ("/status", "/traces", "/usage", "/metrics")} == {403}
    assert [get("/metrics", key).status_code for key in ("admin", "")] == [200, 401]
    assert get("/health", "").ok
    first, second = gateway.chat(bearer("slow")), gateway.chat(bearer("slow"))
    assert (first.status_code, second.status_code, second.headers["retry-after"]) == (200, 429, "10")
    gateway.finished()
    assert gateway.chat(bearer("batch"), service_tier="priority").content
    assert b'"mixfleet.route.turn":"flex"' in gateway.finished()[0].detail


def test_a_web_page_cannot_drive_a_keyless_gateway(stack):
    gateway = stack()
    for headers in (
        {"origin": "https://site.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "site.example"},
    ):
        assert gateway.chat(headers).status_code == 403
        assert requests.get(f"{gateway.url}/traces", headers=headers, timeout=5).status_code == 403
    assert not gateway.received
    assert gateway.chat({"origin": gateway.url}).ok


def test_only_listed_routes_reach_an_engine_and_only_with_the_secret(stack):
    gateway = stack(replicas=1)
    for path in (
        "/invocations",
        "/sleep",
        "/v1/load_lora_adapter",
        "/v1/completions/%2e%2e/%2e%2e/sleep",
        "/v1/completions/",
    ):
        assert gateway.post(path, {"model": "chat"}).status_code == 404
    with socket.create_connection(gateway.engines[0].address, timeout=5) as intruder:
        intruder.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert intruder.recv(100) == b""
    assert not gateway.received


def test_a_client_cannot_raise_its_priority_or_share_another_keys_cache(stack):
    gateway = stack(replicas=1, keys=KEYS)
    long = [{"role": "user", "content": "word " * 2000}]

    def cached(key, **fields):
        answer = gateway.chat(bearer(key) | {"x-vllm-priority": "-9"}, messages=long, priority=-9, **fields).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [
        cached("app"),
        cached("app"),
        cached("admin"),
        cached("batch", cache_salt=gateway.received[0][2]["cache_salt"]),
    ] == [0, 2048, 0, 0]
    for _, headers, body in gateway.received:
        assert "priority" not in body
        assert set(headers) == {b"host", b"content-type", b"content-length"}


def test_an_engine_fetches_only_what_the_operator_allows(stack):
    gateway = stack(media_domains=("images.example",))

    def status(url):
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "input_image", "image_url": url},
            {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": url}}]},
        ]
        return {gateway.chat(messages=[{"role": "user", "content": [part]}]).status_code for part in parts}

    for url in (
        "http://other.example/a.png",
        "file:///a.png",
        "/a.png",
        "http://images.example@other.example/",
        " data:,",
    ):
        assert status(url) == {400}
    assert not gateway.received
    assert status("https://images.example/a.png") == {200}
    call = {"type": "tool_use", "input": {"url": "https://other.example"}}
    assert gateway.chat(
        messages=[{"role": "assistant", "content": [call]}], documents=[{"url": "https://other.example"}]
    ).ok
    assert gateway.chat(kv_transfer_params={"remote_host": "other.example"}).status_code == 400


def test_a_hub_token_cannot_be_put_where_serve_would_log_it():
    with pytest.raises(ConfigError, match="on each host") as raised:
        parse_model_args({"name": "a", "checkpoints": "x", "engine": {"env": {"HF_TOKEN": "hf_secret"}}})
    assert "hf_secret" not in str(raised.value)


def test_large_and_slow_senders_are_refused(stack, monkeypatch):
    monkeypatch.setattr(bodies, "GRACE_S", 0.3)
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES_PER_KEY", 5000)
    monkeypatch.setattr(listener, "HEAD_S", 0.3)
    gateway = stack()
    assert b" 413 " in raw(gateway, b"content-length: 99999999\r\n\r\n").recv(100)
    assert b" 408 " in raw(gateway, b"content-length: 100\r\n\r\n{").recv(100)
    assert raw(gateway, b"x-never-ends: ").recv(100) == b""
    with gateway.chat(stream=True, max_tokens=10**5, padding="x" * 3000):
        assert gateway.chat(padding="x" * 3000).status_code == 429
    until(lambda: gateway.chat(padding="x" * 3000).ok)


def test_a_client_that_reads_slowly_holds_bounded_memory(stack):
    sent = []

    async def endless(engine):
        for _ in range(2000):
            sent.append(chunk := event({"choices": [{"text": "x" * 100_000}]}))
            yield await asyncio.sleep(0, chunk)

    gateway = stack(replicas=1)
    gateway.engines[0].script = endless
    with gateway.chat(stream=True):
        counts = []
        until(lambda: counts.append(len(sent)) or counts[-3:] == [len(sent)] * 3)
        # What it has sent fills the sockets' buffers on the way, and no more.
        assert len(sent) < 300
