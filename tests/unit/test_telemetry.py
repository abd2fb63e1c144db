import json
import time
from dataclasses import replace
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixfleet.bench.prompts import read_prompts
from mixfleet.errors import ConfigError
from mixfleet.planning.accounts import Accounts
from mixfleet.planning.reports import GatewayReport
from mixfleet.telemetry.energy import Use, share
from mixfleet.telemetry.finished import finish
from mixfleet.telemetry.otlp_spans import export_one
from mixfleet.telemetry.outbox import Outbox
from mixfleet.telemetry.store import RECENT, Query, TraceStore
from mixfleet.telemetry.trace import Trace
from mixfleet.telemetry.usage import Usage


def finished(result="good", key="app", stints=()):
    trace = Trace.begin("chat m")
    trace.end, trace.stints = trace.start + 0.1, list(stints)
    trace.attributes = {
        "gen_ai.request.model": "m",
        "mixfleet.pool": "ada",
        "mixfleet.key": key,
        "gen_ai.usage.output_tokens": 5,
    }
    return finish(trace, result)


def totals(usage):
    return usage.report(["key"], date.min, date.max)


@given(st.lists(st.tuples(st.floats(-1, 2), st.floats(0, 2)), max_size=6))
def test_energy_is_neither_made_nor_lost(spans):
    shares, idle = share(300, 0, 1, [Use(n, start, start + length) for n, (start, length) in enumerate(spans)])
    assert sum(shares.values()) + idle == pytest.approx(300)
    assert min(shares.values(), default=0) >= -1e-9


def test_energy_is_shared_among_what_ran_and_left_out_with_no_reading(tmp_path):
    accounts, outbox = Accounts(tmp_path / "usage.db"), Outbox()
    for key, stint in {"long": ("r", 1, 4), "short": ("r", 2, 3), "unread": ("mig", 1, 2)}.items():
        outbox.add(finished(key=key, stints=[stint]))
    accounts.hear_counters("node", [(500 + second, {"GPU-a": 100.0 * second}) for second in range(7)], 506, 6)
    cards, pools = {"r": ("GPU-a",), "mig": ("MIG-b",)}, {"GPU-a": "ada", "MIG-b": "ada"}
    # The long request is still running when the first of its energy is shared out.
    accounts.hear(GatewayReport("g", {}, running=[("r", 1)], now=3), 3)
    accounts.share_energy(cards, pools, {"g"}, 3.5)
    accounts.hear(GatewayReport("g", {}, batch=outbox.batch(), now=5), 5)
    accounts.share_energy(cards, pools, {"g"}, 20)
    report = totals(accounts.usage)
    assert {row["key"]: row["joules"] for row in report["usage"]} == {"long": 250, "short": 50, "unread": None}
    assert report["idle"] == [{"joules": 300}]


def test_a_batch_that_is_sent_again_after_a_restart_counts_once(tmp_path):
    outbox = Outbox()
    for result in ("good", "failed"):
        outbox.add(finished(result))
    for _ in range(2):
        usage = Usage(tmp_path / "usage.db")
        usage.add("gateway", outbox.batch())
    assert [(row["requests"], row["failures"], row["output_tokens"]) for row in totals(usage)["usage"]] == [(2, 1, 10)]


def test_a_usage_file_from_a_later_release_is_left_alone(tmp_path):
    Usage(tmp_path / "usage.db")._db.executescript("PRAGMA user_version = 99")
    assert "later mixfleet" in Accounts(tmp_path / "usage.db").problem


def test_slow_and_failed_traces_outlast_ordinary_ones():
    store, first = TraceStore(), [finished(result) for result in ("good", "late", "failed")]
    for each in [*first, *(finished() for _ in range(RECENT))]:
        store.add(each)
    assert [bool(store.find(Query(each.id[:12]))) for each in first] == [False, True, True]
    assert [trace["id"] for trace in store.find(Query(slow=True))] == [first[1].id]
    assert not store.find(replace(Query(), since=time.time() + 1))


def test_spans_export_by_grpc_too_and_follow_the_callers_sampling(collector, monkeypatch):
    for name, value in collector.listen_for_grpc().items():
        monkeypatch.setenv(name, value)
    traces = [Trace.begin("chat", f"00-{n:032x}-b7ad6b7169203331-0{n % 2}") for n in (2, 3)]
    for trace in traces:
        trace.add("queue", trace.start, trace.start)
        export_one(trace)
    assert set(collector.trace(traces[1].hex_id)[1]) == {"queue"}
    assert {span.trace_id.hex() for span in collector.spans} == {traces[1].hex_id}


def test_prompts_as_people_save_them_are_read_and_gated(tmp_path):
    rows = [
        {"prompt": "Capital\u2028?", "expected": "Paris"},
        {"body": {"messages": [1], "schema": {"required": ["a"]}}},
        "Plain",
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text(
        "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows), encoding="utf-8-sig", newline=""
    )
    expected, shaped, plain = read_prompts(path)
    assert [expected.fault(text, "stop") for text in (" paris\n", "Lyon")] == [None, "not as expected"]
    assert [shaped.fault(text, "stop") for text in ('{"a": 1}', "{}", "{")] == [None, "against the schema", "not JSON"]
    assert [plain.fault("text", reason) for reason in ("stop", "length", None)] == [None, "cut off", "cut off"]
    path.write_text('"fine"\n{"question": "?"}')
    with pytest.raises(ConfigError, match="line 2: it has no `messages`"):
        read_prompts(path)
