"""Minimums, and the steps that Serve is asked to take."""

from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixfleet.config.settings import Replicas
from mixfleet.scheduling.minimums import Claim, hold_minimums
from mixfleet.scheduling.occupancy import Running
from mixfleet.scheduling.plan import make_plan
from mixfleet.scheduling.reconcile import reconcile
from support.models import ADA, BLACKWELL, PRO_6000, fit, fleet, reference_fleet


@pytest.fixture(scope="module")
def sources(checkpoint):
    return {format: checkpoint(format, "1b") for format in ("bf16", "fp8", "nvfp4")}


@pytest.fixture(scope="module")
def claim(sources):
    def make(sites, name, formats, gpus=None, **bounds):
        entries = [{"source": sources[format], "gpus": gpus} for format in formats.split()]
        return Claim(fit(sites, *entries, name=name, context=2048), Replicas(**bounds))

    return make


def summary(allocation):
    return {(p.model, p.pool.name): count for p, count in allocation.counts.items()}


def packs_by_brute_force(replicas, cards):
    """`cards` holds each host's cards, as the share of each that is free."""
    if not replicas:
        return True
    gpus, *rest = replicas
    for index, host in enumerate(cards):
        if gpus >= 1:
            options = [sorted(host)[: -int(gpus)]] if host.count(1) >= gpus else []
        else:
            options = [[*host[:n], free - gpus, *host[n + 1 :]] for n, free in enumerate(host) if free >= gpus]
        if any(packs_by_brute_force(rest, [*cards[:index], option, *cards[index + 1 :]]) for option in options):
            return True
    return False


def fits(counts, sites):
    return all(
        packs_by_brute_force(
            sorted((p.gpus for p, count in counts for _ in range(count) if p.pool.name == name), reverse=True),
            [[1] * size for size in site.sizes],
        )
        for name, site in sites.items()
    )


def ways_by_brute_force(claim):
    entries = claim.model.entries
    for homes, shares in product(product(*entries), product(range(claim.least + 1), repeat=len(entries))):
        if sum(shares) == claim.least and (min(shares) > 0 or max(shares) <= 1):
            yield list(zip(homes, shares, strict=True))


HOSTS = st.lists(st.tuples(st.sampled_from(["A10", "L40S", PRO_6000]), st.integers(1, 5)), min_size=1, max_size=4)
FORMATS = st.sampled_from(["bf16", "fp8", "nvfp4", "fp8 nvfp4", "bf16 fp8"])
MODELS = st.lists(
    st.tuples(FORMATS, st.sampled_from([0.25, 0.75, 1, 1, 2, 4]), st.integers(0, 3)), min_size=1, max_size=4
)


@settings(max_examples=400)
@given(HOSTS, MODELS)
def test_all_minimums_are_held_whenever_some_placement_holds_them(claim, hosts, models):
    sites = fleet(*hosts)
    claims = [claim(sites, f"m{n}", formats, gpus, min=least) for n, (formats, gpus, least) in enumerate(models)]
    claims = [each for each in claims if each.model.placements]
    allocation = hold_minimums(claims, sites)
    possible = any(
        fits([pair for way in ways for pair in way], sites) for ways in product(*map(ways_by_brute_force, claims))
    )
    assert (not allocation.unmet) == possible
    assert fits(allocation.counts.items(), sites)
    assert max(Counter((p.model, p.entry) for p in allocation.counts).values(), default=1) == 1


def test_blackwell_is_kept_for_what_needs_it_whatever_the_order(claim):
    sites = fleet(("L40S", 1), (PRO_6000, 2))
    claims = [claim(sites, "any", "bf16"), claim(sites, "fp8", "fp8"), claim(sites, "fp4", "nvfp4")]
    for order in (claims, claims[::-1]):
        allocation = hold_minimums(order, sites)
        assert not allocation.unmet
        assert summary(allocation)["fp4", BLACKWELL] == 1


def test_each_checkpoint_gets_one_before_any_gets_two_and_pool_bounds_hold(claim):
    sites = reference_fleet()

    def counts(**bounds):
        found = summary(hold_minimums([claim(sites, "m", "nvfp4 fp8", **bounds)], sites))
        return found.get(("m", ADA), 0), found.get(("m", BLACKWELL), 0)

    assert counts() == (1, 1)
    assert counts(min=1) == counts(max=1) == (1, 0)
    assert counts(min=4) == (3, 1)
    assert counts(min=4, pools={"ada": {"max": 1}}) == (1, 3)
    assert counts(pools={"blackwell": {"min": 2}}) == (1, 2)


def test_a_newcomer_does_not_take_a_running_models_cards(claim):
    sites = fleet(("L40S", 2))
    old = claim(sites, "old", "fp8", min=3)
    old = Claim(old.model, old.bounds, {old.model.placements[0]: 2})
    allocation = hold_minimums([claim(sites, "new", "fp8"), old], sites)
    assert summary(allocation) == {("old", ADA): 2}
    assert "room for 0" in allocation.unmet["new"]


def test_a_replica_is_never_split_across_hosts(claim):
    sites = fleet(("L40S", 3), ("L40S", 3))
    assert "2 card(s) in one host" in hold_minimums([claim(sites, "m", "fp8", 2, min=3)], sites).unmet["m"]


def test_a_plan_warns_of_a_model_that_one_hosts_loss_takes_down(claim):
    sites = reference_fleet()
    warnings = make_plan([claim(sites, "safe", "fp8", min=2), claim(sites, "exposed", "nvfp4", min=2)], sites).warnings
    assert [warning.partition(":")[0] for warning in warnings] == ["exposed"]


def running(placement, node, *cards, **facts):
    return Running(f"{placement.model}-{cards[0]}", placement, node.key, cards, placement.gpus, **facts)


def test_a_host_is_cleared_for_a_replica_of_several_cards(claim):
    sites = fleet(("L40S", 2), ("L40S", 2))
    small, wide = (claim(sites, name, "fp8", gpus).model.placements[0] for name, gpus in (("small", 1), ("wide", 2)))
    first, second = sites[ADA].nodes
    wanted = {small: 2, wide: 1}
    step = reconcile(wanted, [running(small, first, "a"), running(small, second, "c")], sites)
    assert (step.targets, step.stop) == ({small: 1, wide: 0}, {"small-a"})
    step = reconcile(wanted, [running(small, first, "a", leaving=True), running(small, second, "c")], sites)
    assert (step.targets, step.stop) == ({small: 1, wide: 0}, set())
    assert reconcile(wanted, [running(small, second, "c")], sites).targets == {small: 1, wide: 1}
    after = [running(small, second, "c"), running(wide, first, "a", "b", ready=False)]
    assert reconcile(wanted, after, sites).targets == wanted


def test_starting_replicas_are_counted_and_go_first(claim):
    sites = fleet(("L40S", 2))
    placement, (node,) = claim(sites, "m", "fp8").model.placements[0], sites[ADA].nodes
    replicas = [running(placement, node, "a"), running(placement, node, "b", ready=False)]
    assert reconcile({placement: 3}, replicas, sites).targets == {placement: 2}
    step = reconcile({placement: 1}, replicas, sites)
    assert (step.targets, step.stop) == ({placement: 1}, set())


def test_a_checkpoint_that_changes_pool_serves_until_its_replacement_does(claim):
    sites = reference_fleet()
    ada, blackwell = claim(sites, "m", "fp8").model.placements
    old, wanted = running(ada, sites[ADA].nodes[0], "a"), {ada: 0, blackwell: 1}
    assert reconcile(wanted, [old], sites).targets == {ada: 1, blackwell: 1}
    assert reconcile(wanted, [old, running(blackwell, sites[BLACKWELL].nodes[0], "b")], sites).stop == {"m-a"}


def test_when_cards_are_short_no_model_is_left_with_none_for_anothers_second(claim):
    sites = fleet(("L40S", 4), ("L40S", 4))
    claims = [claim(sites, "chat", "fp8", 1, min=4), claim(sites, "large", "fp8", 2, min=4)]
    assert summary(hold_minimums(claims, sites)) == {("chat", ADA): 4, ("large", ADA): 2}
