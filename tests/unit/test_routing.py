"""Routing and scaling, on simulated engines in virtual time."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mixfleet.bench.simulator import Simulation
from mixfleet.bench.workload import Arrival, read_trace
from mixfleet.config.settings import Settings
from mixfleet.engines.simulated.roofline import roofline
from mixfleet.errors import ConfigError
from mixfleet.scheduling.choice import Limits
from mixfleet.scheduling.health import Record, degradation, regression
from mixfleet.scheduling.job import Job, Outcome
from mixfleet.scheduling.routes import Endpoint, Route
from mixfleet.scheduling.routing import Router
from mixfleet.scheduling.speed import Speed
from support.commands import assert_refused, mixfleet
from support.models import ADA, BLACKWELL, ROOT, fit, fleet, model_app, reference_fleet

SLO = {"ttft_ms": 2000, "tpot_ms": 50}
LIMITS = Limits(2, 0.05)


@pytest.fixture(scope="module")
def fp8(checkpoint):
    return checkpoint("fp8")


def traffic(rate, seconds, start=0, model=None, prompt=(200, 2000), seed=1):
    source, at, arrivals = random.Random(seed), start, []
    while (at := at + source.expovariate(rate)) < start + seconds:
        arrivals.append(Arrival(at, source.randint(*prompt), source.randint(50, 300), model=model))
    return arrivals


def simulate(source, arrivals, cards=2, speeds=(1,), slo=SLO, kind=Simulation, **args):
    sites, speeds = fleet(("L40S", cards), described=True), iter(speeds * cards)
    model = fit(sites, source, **args)
    simulation = kind({model: Settings(replicas=cards, slo=slo)}, sites, speed=lambda _: next(speeds))
    return simulation, simulation.run(sorted(arrivals, key=lambda arrival: arrival.at)).requests


def share(requests):
    return sum(request.within(LIMITS) for request in requests) / len(requests)


def test_work_is_shared_by_measured_speed(fp8):
    simulation, requests = simulate(fp8, traffic(32, 120), speeds=(1, 3), slo={})  # About 80% of their joint capacity.
    slow, fast = simulation.routers["chat"].lanes.values()
    assert 2.3 < fast.samples / slow.samples < 8
    for lane, speed in ((slow, 1), (fast, 3)):
        truth = roofline(simulation.models["chat"][0].placements[0], speed)
        true_speed = Speed(truth.base_s, truth.cached_token_s, truth.token_s, truth.token_s)
        assert lane.measured.token_s == pytest.approx(true_speed.token_s(*lane.measured.load), rel=0.15)
    assert max(request.first_token_s for request in requests) < 2


def test_under_overload_running_requests_keep_their_limits_and_late_ones_are_still_answered(fp8):
    _, requests = simulate(fp8, traffic(24, 60))
    assert all(request.first_token_s is not None for request in requests)
    assert sum(request.token_s <= LIMITS.token for request in requests) > 0.97 * len(requests)
    assert share(requests) > 0.6


def test_a_short_prompt_does_not_wait_behind_a_long_one(fp8):
    _, (long, *short) = simulate(
        fp8, [Arrival(0, 60_000, 10), *(Arrival(0.1 * n, 100, 50) for n in range(1, 9))], slo={}
    )
    assert long.first_token_s > 2
    assert max(request.first_token_s for request in short) < 0.2


def test_a_long_prompt_does_not_starve_in_a_flood_of_short_ones(fp8):
    _, requests = simulate(fp8, [*traffic(32, 100, prompt=(300, 600)), Arrival(10, 30_000, 10)])
    assert max(requests, key=lambda request: request.arrival.prompt).first_token_s < 45


def test_a_conversation_stays_where_it_is_cached(fp8):
    turns = [
        Arrival(8 * turn + talk / 2, 512 * (4 + turn), 50, [(talk, n) for n in range(4 + turn)])
        for talk in range(12)
        for turn in range(6)
    ]
    _, requests = simulate(fp8, turns, cards=4)
    assert all(r.cached == r.arrival.prompt - 512 for r in requests if r.arrival.at >= 8)


class Bare(Router):
    """Sends each request at once, as a client of the engine itself would."""

    def submit(self, job):
        job.lane, job.standing, self.next = next(iter(self.lanes.values())), "running", [job]

    def assign(self, now):
        jobs, self.next = getattr(self, "next", []), []
        return jobs

    def end(self, *_):
        pass


@pytest.mark.parametrize(("slo", "task"), [({}, None), ({"tpot_ms": 5}, None), ({"ttft_ms": 10}, None), (SLO, "embed")])
def test_with_no_limits_within_reach_throughput_is_the_bare_engines(fp8, slo, task):
    class Direct(Simulation):
        def new_router(self, route):
            return Bare(route)

    arrivals = traffic(100, 8)
    ours, _ = simulate(fp8, arrivals, cards=1, slo=slo, task=task)
    bare, _ = simulate(fp8, arrivals, cards=1, slo=slo, task=task, kind=Direct)
    assert ours.finished_at < 1.05 * bare.finished_at
    assert ours.routers["chat"].out_of_reach == (bool(slo) and not task)


def test_flex_work_fills_idle_capacity_and_leaves_others_within_their_limits(fp8):
    batch = [replace(arrival, flex=True) for arrival in traffic(200, 3, seed=2)]
    _, requests = simulate(fp8, [*batch, *traffic(8, 60, start=20)])
    assert share([request for request in requests if not request.arrival.flex]) > 0.98
    waits = [request.first_token_s for request in requests if request.arrival.flex]
    assert sum(wait < 20 for wait in waits) > 100


def test_load_and_long_prompts_raise_no_alarm_but_a_slow_twin_does(fp8):
    def measured(arrivals, speeds=(1,)):
        return [
            lane.measured for lane in simulate(fp8, arrivals, speeds=speeds, slo={})[0].routers["chat"].lanes.values()
        ]

    quiet = Record(measured(traffic(0.5, 200, prompt=(20, 50)))[0], {"driver": "580"})
    for arrivals in (traffic(40, 30), traffic(1, 100, prompt=(20_000, 40_000))):
        busy = Record(measured(arrivals)[0], quiet.setup)
        assert degradation(busy, [quiet.measured], quiet) is degradation(quiet, [busy.measured], busy) is None
    healthy, slow = measured(traffic(10, 100), speeds=(1, 0.35))
    assert "slower than its twins" in degradation(Record(slow, {}), [healthy], None)
    assert degradation(Record(healthy, {}), [slow], None) is None
    assert "the driver changed from 580 to 595" in degradation(Record(slow, {"driver": "595"}), [], quiet)


def route(replicas, **settings):
    speed = Speed(0.02, 2e-7, 8e-5, 8e-5)
    endpoints = tuple(Endpoint(str(n), ("fp8", "nvfp4")[n % 2], "pool", speed, 8, 100_000) for n in replicas)
    return Route("chat", "generate", 32768, ("fp8", "nvfp4"), endpoints, Settings(**settings))


def test_one_keys_flood_does_not_starve_anothers_request():
    router = Router(route([0], slo=SLO))
    for _ in range(500):
        router.submit(Job(0, 100, tenant="flood"))
    running = router.assign(0) + router.assign(0.3)
    router.submit(other := Job(0.3, 8000, tenant="other"))
    router.end(running[0], 0.6)
    assert router.assign(0.6) == [other]


def test_gateways_share_a_replica_without_overfilling_it():
    routers = [Router(route([0], slo=SLO)) for _ in range(2)]
    for tick in range(40):
        for router, other in (routers, routers[::-1]):
            if tick % 10 == 0:
                router.observe_others({"0": other.lanes["0"].load}, 1, tick / 40)
        for router in routers:
            router.submit(Job(tick / 40, 100))
            router.assign(tick / 40)
    assert [router.lanes["0"].requests for router in routers] == [4, 4]


ACTIONS = st.lists(
    st.tuples(st.sampled_from(["submit", "submit", "end", "wait", "update"]), st.integers(0, 99)), max_size=80
)


@given(ACTIONS, st.sampled_from([{}, SLO]))
def test_every_request_is_sent_at_most_once_and_none_is_lost(actions, slo):
    router, now, open, sent = Router(route([0, 1], slo=slo), 0), 0, [], Counter()
    for action, n in actions:
        if action == "submit":
            job = Job(
                now,
                n * n * 8,
                blocks=range(n * n // 256),
                format=(None, "fp8", "nvfp4")[n % 3],
                flex=n % 5 == 0,
                tenant=str(n % 4),
            )
            open.append(job)
            router.submit(job)
        elif action == "end" and open:
            job = open.pop(n % len(open))
            router.end(job, now, Outcome((job.sent + now) / 2, n, n) if n % 2 else None)
        elif action == "update":
            router.update(route([k for k in range(7) if n >> k & 1], slo=slo))
        now += n / 20 * (action == "wait")
        for job in router.assign(now):
            sent[job] += 1
            assert job in open
            assert job.format in (None, job.lane.endpoint.format)
            assert job.lane.requests <= 8
    router.update(route([0, 1], slo=slo))
    for _ in range(len(open) + 1):
        for job in [job for job in open if job.standing == "running"]:
            router.end(job, now)
        sent.update(router.assign(now := now + 1))
    assert all(sent[job] == 1 for job in open)
    assert set(sent.values()) <= {1}
    assert not router.waiting
    assert all(lane.requests == 0 for lane in router.lanes.values())


def scale(sites, models, arrivals, **options):
    class Checked(Simulation):
        def next_counts(self):
            cards = Counter(card for replica in self.replicas.values() for card in replica.cards)
            assert set(cards.values()) <= {1}
            return super().next_counts()

    simulation = Checked(
        {model: Settings(replicas=bounds, slo=SLO) for model, bounds in models.items()}, sites, **options
    )
    return simulation, simulation.run(sorted(arrivals, key=lambda arrival: arrival.at))


def test_cards_follow_a_shift_within_a_minute_and_then_stay(fp8):
    sites = fleet(("L40S", 4), described=True)
    a, b = (fit(sites, fp8, name=name) for name in "ab")
    arrivals = [
        *traffic(18, 100, model="a"),
        *traffic(1, 100, model="b"),
        *traffic(1, 300, 100, "a"),
        *traffic(18, 300, 100, "b"),
    ]
    simulation, run = scale(sites, {a: {}, b: {}}, arrivals)
    assert run.replicas[90][1] == {"a": 3, "b": 1}
    assert run.replicas[-1][1] == {"a": 1, "b": 3}
    assert all(100 < decision.at < 160 for decision in simulation.scaler.decisions)
    assert "cards come from a" in simulation.scaler.decisions[-1].reason


def test_a_short_burst_starts_nothing_and_idle_cards_are_given_back(fp8):
    sites = fleet(("L40S", 4), described=True)
    model = fit(sites, fp8)
    simulation, _ = scale(sites, {model: {}}, [*traffic(1, 200), *traffic(20, 3, 100, seed=3)])
    assert not simulation.scaler.decisions
    _, run = scale(sites, {model: {}}, [*traffic(18, 60), *traffic(1, 300, 60)])
    busy, lately, idle = (run.replicas[at][1]["chat"] for at in (50, 200, 300))
    assert busy == lately > 2
    assert idle == 1


def test_a_model_with_two_formats_leaves_blackwell_to_one_that_needs_it(checkpoint, fp8):
    sites, nvfp4 = reference_fleet(described=True), checkpoint("nvfp4")
    both, only = fit(sites, fp8, nvfp4, name="both"), fit(sites, nvfp4, name="only")
    _, run = scale(
        sites, {both: {}, only: {}}, [*traffic(40, 100, model="both"), *traffic(50, 100, model="only", seed=2)]
    )
    assert share(run.requests) > 0.95
    assert Counter(request.pool for request in run.requests if request.model == "both")[ADA] > 1000
    assert {request.pool for request in run.requests if request.model == "only"} == {BLACKWELL}


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2]), st.integers(0, 1), st.integers(1, 3), st.integers(0, 9)),
        min_size=1,
        max_size=3,
    )
)
def test_no_card_is_given_twice_bounds_hold_and_every_model_is_served(fp8, specs):
    sites = fleet(("L40S", 4), ("L40S", 3), described=True)
    models = {
        fit(sites, {"source": fp8, "gpus": gpus}, name=f"m{n}"): {"min": least, "max": most}
        for n, (gpus, least, most, _) in enumerate(specs)
    }
    arrivals = [
        Arrival(0, 1, 1, model="m0"),
        *(a for n, spec in enumerate(specs) for a in traffic(1 + spec[3], 12, 8 * n, f"m{n}", (3000, 9000))),
    ]
    _, run = scale(sites, models, arrivals, start_s=3)
    assert all(request.first_token_s is not None for request in run.requests)
    for model, bounds in models.items():
        assert max(counts[model.name] for _, counts in run.replicas) <= bounds["max"]
        assert run.replicas[-1][1][model.name] >= bounds["min"]


def test_simulate_shows_what_more_cards_would_buy(fp8, tmp_path):
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"applications": [model_app("chat", fp8, settings={"slo": SLO})]})
    )
    rows = [{"timestamp": 1000 * a.at, "input_length": a.prompt, "output_length": a.output} for a in traffic(1, 300)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "small.yaml").write_text("hosts: [{name: a, gpus: [{name: L40S, count: 2}]}]")
    command = (
        "simulate",
        tmp_path / "config.yaml",
        "--trace",
        tmp_path / "trace.jsonl",
        "--rate",
        30,
        "--requests",
        1500,
    )
    small, large = (
        json.loads(mixfleet(*command, "--json", "--fleet", f).stdout)
        for f in (tmp_path / "small.yaml", ROOT / "deployments/fleets/reference.yaml")
    )
    assert small["models"][0]["goodput"] < 20 < 28 < large["models"][0]["goodput"]
    assert small["gpu_hours"][ADA] == pytest.approx(2 * 50 / 3600, rel=0.02)
    assert "Simulated" in mixfleet(*command, "--fleet", tmp_path / "small.yaml").stdout
    assert_refused(mixfleet(*command, "--fleet", tmp_path / "small.yaml", "--model", "chta"), "no model `chta`")


def test_a_trace_as_a_spreadsheet_saves_it_reads_like_a_clean_one(tmp_path):
    rows = [
        "TIMESTAMP,ContextTokens,GeneratedTokens",
        "2023-11-16 18:15:46.6805900,374,44",
        "2023-11-16 18:15:50.9951690,396,109",
    ]
    (clean := tmp_path / "clean.csv").write_text("\n".join(rows))
    saved = [
        "Export",
        "",
        'timestamp;"Context Tokens";GeneratedTokens;',
        *(row.replace(",", "; ") + ";" for row in rows[:0:-1]),
        ";;;",
    ]
    (tmp_path / "saved.csv").write_text("\r\n".join(saved), encoding="utf-8-sig")
    assert read_trace(tmp_path / "saved.csv") == read_trace(clean)
    assert [(round(a.at, 3), a.prompt, a.output) for a in read_trace(clean)] == [(0, 374, 44), (4.315, 396, 109)]
    clean.write_text("\n".join([*rows, "11/16/2023 18:15,1,2"]))
    with pytest.raises(ConfigError, match="line 4"):
        read_trace(clean)


def test_noise_in_steady_traffic_moves_no_card_back_and_forth(fp8):
    sites = fleet(("L40S", 4), described=True)
    a, b = (fit(sites, fp8, name=name) for name in "ab")
    simulation, _ = scale(
        sites, {a: {}, b: {}}, [*traffic(16, 400, model="a"), *traffic(5, 400, model="b", seed=2)], start_s=2
    )
    assert len(simulation.scaler.decisions) <= 4


def test_a_small_slowdown_is_reported_only_after_an_upgrade(fp8):
    lanes = simulate(fp8, traffic(10, 100), speeds=(1, 0.65), slo={})[0].routers["chat"].lanes.values()
    before, after = (lane.measured for lane in lanes)
    record = Record(before, {"engine version": "0.36.0"})
    assert "from 0.36.0 to 0.37.0" in regression(Record(after, {"engine version": "0.37.0"}), record)
    assert regression(Record(after, record.setup), record) is None
    assert regression(Record(before, {"engine version": "0.37.0"}), record) is None


def test_a_replica_that_is_far_slower_still_gets_enough_requests_to_be_judged(fp8):
    lanes = simulate(fp8, traffic(0.2, 600), speeds=(0.2, 1))[0].routers["chat"].lanes.values()
    slow, fast = (lane.measured for lane in lanes)
    assert "slower than its twins" in degradation(Record(slow, {}), [fast], None)
    assert slow.samples < fast.samples / 5
