"""What an operator sees, on a gateway with keys and TLS. NVML and vLLM's start-up are faked."""

import csv
import json
import os
import shutil
import subprocess

import pytest
import requests
import yaml

from mixfleet.engines.process import free_port
from support.cluster import Cluster
from support.commands import assert_refused, mixfleet, run, until
from support.models import ADA, PRO_6000, ROOT, fake_nvml, model_app, nvml_card

MONITORING = ROOT / "deployments/monitoring"
ODD_NAME = '=1+1,"<img src=x onerror=alert(1)>"'
WATTS = 200


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoint, collector):
    folder = tmp_path_factory.mktemp("operating")
    cert, key, keys = folder / "cert.pem", folder / "key.pem", folder / "keys.yaml"
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key, *subject, check=True)
    cards = nvml_card("NVIDIA L40S", "GPU-a", watts=WATTS, celsius=61), nvml_card(PRO_6000, "GPU-b")
    env = fake_nvml(folder, *cards) | collector.env | {"OTEL_METRIC_EXPORT_INTERVAL": "1000"}
    env |= {"MIXFLEET_KEYS": str(keys), "SSL_CERT_FILE": str(cert), "REQUESTS_CA_BUNDLE": str(cert)}
    env["MIXFLEET_API_KEY"] = mixfleet("keys", "add", "ops", "--admin", env=env).stdout.strip()
    cluster = Cluster(folder, env)
    cluster.gateway_args |= {"keys": str(keys), "tls": {"cert": str(cert), "key": str(key)}}
    cluster.url = cluster.env["MIXFLEET_URL"] = cluster.url.replace("http", "https")
    cluster.request_options = {"verify": str(cert), "headers": {"x-api-key": env["MIXFLEET_API_KEY"]}}
    entries = [
        {"source": checkpoint(format), "engine": cluster.fake_engine(format, step_s=step_s)}
        for format, step_s in (("fp8", 0.012), ("nvfp4", 0.004))
    ]
    cluster.apps = [model_app("chat", *entries, settings={"slo": {"ttft_ms": 2000, "tpot_ms": 50}})]
    with cluster.up(cluster.write_config(*cluster.apps)):
        yield cluster


def as_json(cluster, *args):
    return json.loads(cluster.mixfleet(*args, "--json").stdout)


def test_a_key_works_from_when_it_is_added_until_it_is_revoked(cluster):
    secret = cluster.mixfleet("keys", "add", ODD_NAME).stdout.strip()

    def status():
        body = {"model": "chat:fp8", "prompt": "Hello", "max_tokens": 50}
        return cluster.post("/v1/completions", body, headers={"authorization": f"Bearer {secret}"}).status_code

    until(lambda: status() == 200)
    assert_refused(mixfleet("status", env=cluster.env | {"MIXFLEET_API_KEY": secret}), "admin key")
    assert_refused(mixfleet("status", env=cluster.env | {"MIXFLEET_API_KEY": ""}), "MIXFLEET_API_KEY")
    cluster.mixfleet("keys", "revoke", ODD_NAME)
    until(lambda: status() == 401)


def test_trace_finds_a_request_and_draws_it_with_its_energy(cluster):
    metered, unread = (
        cluster.chat(f"chat:{format}", max_tokens=60).headers["x-mixfleet-trace-id"] for format in ("fp8", "nvfp4")
    )
    (trace,) = until(lambda: [t for t in as_json(cluster, "trace", metered[:10])["traces"] if t["joules"]])
    assert trace["joules"] == pytest.approx(WATTS * trace["seconds"], rel=0.1)
    assert as_json(cluster, "trace", unread)["traces"][0]["joules"] is None
    drawn = cluster.mixfleet("trace", metered).stdout
    assert all(word in drawn for word in ("queue", "route", "most room", "prefill", "decode", "█", " J"))
    assert metered in cluster.mixfleet("trace", "--key", "ops", "--model", "chat", "--since", "5m").stdout
    assert metered not in cluster.mixfleet("trace", "--slow").stdout
    starts = [t for t in as_json(cluster, "trace", "--limit", 99)["traces"] if t["result"] == "started"]
    assert [[stage["name"] for stage in t["stages"]] for t in starts] == [["check", "download", "load", "verify"]] * 2


def test_metrics_reach_an_otlp_collector(cluster, collector):
    until(
        lambda: (
            {"gen_ai.server.time_to_first_token", "mixfleet.tokens", "mixfleet.card.power"} <= collector.metrics.keys()
        )
    )
    assert collector.metrics["gen_ai.server.request.duration"].histogram.data_points[0].count > 0


def test_the_dashboard_and_alerts_work_on_a_real_prometheus(cluster, tmp_path):
    program = shutil.which("prometheus") or pytest.skip("Prometheus is not installed")
    job = {"job_name": "mixfleet", "scheme": "https", "static_configs": [{"targets": [f"127.0.0.1:{cluster.port}"]}]}
    job |= {
        "authorization": {"credentials": cluster.env["MIXFLEET_API_KEY"]},
        "tls_config": {"ca_file": cluster.env["SSL_CERT_FILE"]},
    }
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yaml").write_text(
        yaml.safe_dump(config | {"rule_files": [str(MONITORING / "alerts.yaml")]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]

    def ask(path, **params):
        try:
            response = requests.get(f"http://{address}/api/v1/{path}", params=params, timeout=10)
        except requests.ConnectionError:
            return {}
        assert response.status_code in (200, 503), response.text
        return response.json()["data"] if response.ok else {}

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    queries = [target["expr"].replace("$model", ".*") for panel in panels for target in panel["targets"]]
    # Less its threshold, each alert's query must find series too.
    queries += [rule["expr"].rpartition(" > ")[0] for rule in rules if " > " in rule["expr"]]
    with subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            for query in queries:
                until(lambda query=query: cluster.chat("chat:fp8").ok and ask("query", query=query).get("result"), 40)
            until(
                lambda: (
                    {(rule["health"], rule["state"]) for rule in ask("rules")["groups"][0]["rules"]}
                    == {("ok", "inactive")}
                )
            )
        finally:
            server.terminate()


def test_the_page_shows_the_fleet_in_a_real_browser(cluster):
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(ignore_https_errors=True)
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(cluster.url)
        expect(page.locator("main")).to_be_hidden()
        secret = cluster.mixfleet("keys", "add", ODD_NAME).stdout.strip()
        until(
            lambda: cluster.post("/v1/completions", {"model": "chat", "prompt": "a"}, headers={"x-api-key": secret}).ok
        )
        page.get_by_label("Admin key").fill(cluster.env["MIXFLEET_API_KEY"])
        page.get_by_role("button").click()
        expect(page.locator("#pools")).to_contain_text(ADA)
        expect(page.locator(".card.used").first).to_contain_text(f"{WATTS} W")
        expect(page.locator("#decisions")).to_contain_text("to hold its minimum")
        page.get_by_text(ODD_NAME).first.click()
        expect(page.locator(".waterfall")).to_contain_text("prefill")
        assert page.locator("img").count() == 0
        host = json.loads((cluster.folder / "nvml.json").read_text())
        for throttle, shown in ((0x20, "throttled by heat"), (0, "all well")):
            host["cards"][0]["throttle"] = throttle
            (cluster.folder / "next.json").write_text(json.dumps(host))
            os.replace(cluster.folder / "next.json", cluster.folder / "nvml.json")
            expect(page.locator("body")).to_contain_text(shown, timeout=20_000)
        busy = cluster.status()
        busy["hosts"][0]["state"] = "draining"
        busy["downloads"] = [{"host": busy["hosts"][0]["name"], "source": "org/big", "bytes_done": 1e9, "bytes": 4e9}]
        page.route("**/status", lambda route: route.fulfill(json=busy))
        expect(page.locator("#pools")).to_contain_text("draining")
        expect(page.locator("#pools")).to_contain_text("downloading org/big: 1.0 of 4.0 GB")
    assert not errors
    assert all(url.startswith(cluster.url) for url in asked)


def test_compare_finds_the_slower_format_and_what_calls_for_a_retest(cluster, tmp_path):
    load = ("--concurrency", 4, "--requests", 16, "--output-tokens", 20, "--cold-only")
    for format in ("nvfp4", "fp8"):
        (row,) = as_json(cluster, "bench", f"chat:{format}", *load, "--note", format, "--out", tmp_path / format)[
            "summary"
        ]
    assert (row["pool"], row["power_w"], row["faults"]) == (ADA, WATTS, {})
    assert row["joules_per_request"] == pytest.approx(WATTS * row["duration_ms"]["p50"] / 4000, rel=0.3)
    assert row["peak_memory_mib"] > 40_000
    slower = cluster.mixfleet("compare", tmp_path / "nvfp4", tmp_path / "fp8")
    assert slower.returncode == 1
    assert all(
        words in slower.stdout for words in ("worse at 4 at once, cold: token p50", "more than one thing", "cards: 1 x")
    )
    assert cluster.mixfleet("compare", tmp_path / "fp8", tmp_path / "nvfp4").returncode == 0
    assert cluster.mixfleet("compare", tmp_path / "fp8").returncode == 0
    assert_refused(cluster.mixfleet("bench", "--out", tmp_path / "fp8"), "exists already")
    (tmp_path / "fp8").write_text((tmp_path / "fp8").read_text().replace("595.91.07", "580.95.05"))
    assert list(as_json(cluster, "compare", tmp_path / "fp8")["changes"]) == ["driver"]


def test_usage_survives_a_restart_and_names_stay_text_in_csv(cluster):
    def rows():
        shown = cluster.mixfleet("usage", "--by", "key,pool", "--csv").stdout
        return {(row.pop("key"), row.pop("pool")): row for row in csv.DictReader(shown.splitlines())}

    before = rows()
    assert float(before[f"'{ODD_NAME}", ADA]["joules"]) > 0
    assert before["ops", "blackwell-rtx-pro-6000"]["joules"] == ""
    assert as_json(cluster, "usage", "--since", "1d")["idle"][0]["joules"] > 0
    assert cluster.chat("chat:nvfp4").ok
    cluster.process.terminate()
    cluster.process.wait()
    with cluster.up(cluster.write_config()):
        after = rows()
    assert (
        sum(int(row["requests"]) for row in after.values()) == sum(int(row["requests"]) for row in before.values()) + 1
    )
