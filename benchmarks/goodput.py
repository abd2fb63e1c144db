"""Goodput on a mixed fleet beside other routers' policies, in the simulator. No figure here is from a GPU.

python benchmarks/goodput.py DATA [--plot FILE]
"""

import argparse
import itertools
import json
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import reference
from peers import CACHE_BLIND, AutoscaledSimulation, Autoscaling, Peer, PeerSimulation

from mixfleet.bench.simulator import Simulation
from mixfleet.bench.workload import at_rate, repeated
from mixfleet.scheduling.choice import Limits
from mixfleet.telemetry.statistics import percentile

OVERLOAD_RATE, SHIFT_RATE, SHIFT_PERIOD_S = 75, 48, 600
PEERS = [Peer(policy) for policy in CACHE_BLIND]
CAPPED = [Peer("fewest tokens", cap, wait) for cap in (18, 21, 24, 27, 30, 34) for wait in (0.1, 1)]
CACHE_AWARE = [Peer("cache aware", match=m, imbalance=gap) for m in (0.1, 0.3, 0.5) for gap in (8, 64)]
TUNED = [Autoscaling(target, 0, down, 10) for target in (15, 20, 25, 35, 45) for down in (5, 30)]


def share(requests, first_token_s=2):
    return sum(request.within(Limits(first_token_s, 0.05)) for request in requests) / len(requests)


def whole_fleet(data, trace, part, first_token_s, varied, peer, rate):
    model, source = reference.model(data, "a"), random.Random(7)
    counts = {entry[0]: sum(reference.fleet(data)[entry[0].pool.name].sizes) for entry in model.entries}
    speed = (lambda _: source.uniform(0.5, 1.5)) if varied else (lambda _: 1)
    simulation = PeerSimulation(
        {model: reference.settings(first_token_s)}, reference.fleet(data), counts, peer, speed=speed
    )
    return simulation.run(at_rate(reference.traffic(data, trace, part), rate)).requests


def highest_rate(case, low, high, peer):
    """With 95% of requests within limits, to about 1%."""
    while high / low > 1.012:
        rate = (low * high) ** 0.5
        low, high = (rate, high) if share(whole_fleet(*case, peer, rate), case[3]) >= 0.95 else (low, rate)
    return low


def overloaded(case, rate, peer):
    requests = whole_fleet(*case, peer, rate)
    longest = sorted(requests, key=lambda request: -request.arrival.prompt)[: len(requests) // 10]
    waits = [request.first_token_s for request in longest if request.first_token_s is not None]
    return {
        "share": share(requests),
        "longest tenth": {
            "share": share(longest),
            "answered": len(waits) / len(longest),
            "p95 wait s": percentile(waits, 95),
        },
    }


def shift(data, how):
    """`how` is None for mixfleet, or a router's policy, a split of the cards, and perhaps an autoscaler."""
    a, b = (reference.model(data, name) for name in "ab")
    models, fleet = {a: reference.settings(), b: reference.settings()}, reference.fleet(data)
    arrivals = repeated(reference.traffic(data, "azure-conversation", "held out"), 2 * SHIFT_PERIOD_S * SHIFT_RATE)
    if how is None:
        simulation = Simulation(models, fleet)
    else:
        peer, (ada, blackwell), autoscaling = how
        homes = [entry[0] for model in (a, b) for entry in model.entries]
        counts = dict(zip(homes, (ada, blackwell, 8 - ada, 4 - blackwell), strict=True))
        extra = (autoscaling,) if autoscaling else ()
        simulation = (AutoscaledSimulation if autoscaling else PeerSimulation)(models, fleet, counts, peer, *extra)
    run = simulation.run(reference.shifting(at_rate(arrivals, SHIFT_RATE), SHIFT_PERIOD_S))
    replicas = (
        [(at, counts["a"], counts["b"]) for at, counts in run.replicas if at <= run.seconds] if how is None else None
    )
    return {"share": share(run.requests), "gpu seconds": sum(run.gpu_seconds.values()), "replicas": replicas}


def compare(title, ours, rows, key=lambda value: value):
    print(f"\n{title}\n  {'mixfleet':<64}{key(ours):7.2f}")
    for name, value in rows.items():
        print(f"  {name:<64}{key(value):7.2f}   mixfleet has {key(ours) / max(key(value), 1e-9):.2f}x", flush=True)
    return {"mixfleet": ours, **rows}


def best(label, names, values, key=lambda value: value):
    name, value = max(zip(names, values, strict=True), key=lambda pair: key(pair[1]))
    return {f"{label}: {name}": value}


def routing_scenarios(data, run):
    results = {}
    in_limits = lambda result: result["share"]  # noqa: E731
    for part, varied in (("held out", False), ("held out", True), ("first 8,000", False)):
        case = (data, "azure-conversation", part, 2, varied)
        label = part + (", engines 0.5 to 1.5 times as fast" if varied else "")
        ours, *rates = run(partial(highest_rate, case, 5, 90), [None, *PEERS])
        rows = dict(zip(map(str, PEERS), rates, strict=True))
        results[f"steady, {label}"] = compare(f"Steady ({label}): highest req/s with 95% in limits", ours, rows)
        ours, *others = run(partial(overloaded, case, OVERLOAD_RATE), [None, *PEERS, *CAPPED])
        rows = best("best", PEERS, others[: len(PEERS)], in_limits) | best(
            "best", CAPPED, others[len(PEERS) :], in_limits
        )
        results[f"overload, {label}"] = compare(
            f"Overload ({label}): share in limits at 75 req/s", ours, rows, in_limits
        )
        for name, result in results[f"overload, {label}"].items():
            print(f"    longest tenth, {name}: {json.dumps(result['longest tenth'])}")
    ours, *rates = run(partial(highest_rate, (data, "azure-code", "held out", 2, False), 0.2, 60), [None, *PEERS])
    results["code"] = compare("Steady (bursty code traffic): highest req/s", ours, best("best", PEERS, rates))
    case = (data, "mooncake-conversation", "held out", 10, False)
    ours, *rates = run(partial(highest_rate, case, 0.5, 10), [None, *PEERS, *CACHE_AWARE])
    rows = best("best blind", PEERS, rates[: len(PEERS)]) | best("best", CACHE_AWARE, rates[len(PEERS) :])
    results["prefixes"] = compare("Shared prefixes: highest req/s with 95% in limits", ours, rows)
    rates, case = range(20, 101, 10), (data, "azure-conversation", "held out", 2, False)
    results["curves"] = {
        str(peer or "mixfleet"): [(rate, rate * overloaded(case, rate, peer)["share"]) for rate in rates]
        for peer in (None, Peer("fewest tokens", 27, 0.1), Peer("fewest tokens"), Peer("two choices"))
    }
    return results


def shift_scenario(data, run):
    # The two models mirror each other, so half of the splits stand for all.
    splits = [s for s in itertools.product(range(9), range(5)) if s >= (8 - s[0], 4 - s[1]) and s != (8, 4)]
    plain, capped = Peer("fewest tokens"), Peer("fewest tokens", 27, 1)
    groups = {
        "fixed split": [(plain, split, None) for split in splits],
        "fixed split, capped": [(capped, split, None) for split in splits],
        "Serve's autoscaler, default": [(peer, (6, 4), Autoscaling()) for peer in (Peer("two choices"), plain)],
        "Serve's autoscaler, tuned": [(plain, (6, 4), tuned) for tuned in TUNED],
        "Serve's autoscaler, tuned and capped": [(capped, (6, 4), tuned) for tuned in TUNED],
    }
    rows = {}
    for label, ways in groups.items():
        names = [autoscaling or f"{ada} + {blackwell} cards" for _, (ada, blackwell), autoscaling in ways]
        rows |= best(label, names, run(partial(shift, data), ways), lambda result: result["share"])
    results = compare("Shift: share in limits", shift(data, None), rows, lambda result: result["share"])
    for name, result in results.items():
        print(f"    GPU-seconds, {name}: {result['gpu seconds']:,.0f}")
    return {"shift": results}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, points in results["curves"].items():
        left.plot(*zip(*points, strict=True), marker="o", label=name, linewidth=3 if name == "mixfleet" else 1.5)
    left.set(xlabel="requests offered per second", ylabel="requests in limits per second", title="Goodput (simulated)")
    at, *counts = zip(*results["shift"]["mixfleet"]["replicas"], strict=True)
    for name, values in zip("ab", counts, strict=True):
        right.step(at, values, label=f"model {name}")
    for swap in (0.5, 1.5):
        right.axvline(swap * SHIFT_PERIOD_S, color="grey", linestyle=":")
    right.set(
        xlabel="seconds; the load swaps at the dotted lines", ylabel="replicas serving", title="Shift (simulated)"
    )
    for axes in (left, right):
        axes.legend(fontsize=8, frameon=False)
        axes.set_ylim(bottom=0)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("goodput.png"))
    options = parser.parse_args()
    with ProcessPoolExecutor() as processes:

        def run(function, cases):
            return list(processes.map(function, cases))

        results = routing_scenarios(options.data, run) | shift_scenario(options.data, run)
    plot(results, options.plot)


if __name__ == "__main__":
    main()
