"""Which hosts replicas start on, and how they move. Serve is played by a model that picks the worst open host."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixfleet.scheduling.fleet import fleet_of
from mixfleet.scheduling.occupancy import Running
from mixfleet.scheduling.reconcile import Hindrances, reconcile
from mixfleet.scheduling.step import Step
from support.models import ADA, fit, fleet


class Serve:
    def __init__(self, sites, wanted):
        self.nodes, self.wanted = list(sites[ADA].nodes), wanted
        self.replicas, self.step, self.starts, self.ids = [], Step(), [], count()
        self.drained, self.barred, self.unmet, self.fewest = [], {}, (), Counter()

    def free(self, node):
        return [card for card in node.cards if not any(card in replica.cards for replica in self.replicas)]

    def put(self, placement, node, **facts):
        cards = tuple(self.free(node)[: int(placement.gpus)])
        self.replicas.append(Running(str(next(self.ids)), placement, node.key, cards, placement.gpus, **facts))

    def settle(self):
        """Returns the fewest replicas that each placement had serving."""
        fewest = self.serving()
        for _ in range(60):
            self.turn()
            fewest = {placement: min(count, self.serving()[placement]) for placement, count in fewest.items()}
        assert not self.step.move and not self.step.stop
        return fewest

    def serving(self):
        return Counter(replica.placement for replica in self.replicas if replica.ready and not replica.leaving)

    def hosts(self, placement):
        return [sum(r.placement is placement and r.node == node.key for r in self.replicas) for node in self.nodes]

    def turn(self):
        shut, closed = {node.key for node in self.drained}, self.step.close
        told = [replace(r, drained=r.node in shut, moving=r.id in self.step.move) for r in self.replicas]
        open = fleet_of(node for node in self.nodes if node.key not in shut)
        hindrances = Hindrances((), self.barred, self.drained, closed, self.step.targets, self.unmet)
        self.step = reconcile(self.wanted, told, open, hindrances)
        self.replicas = [replace(r, ready=True, leaving=r.id in self.step.stop) for r in self.replicas if not r.leaving]
        for placement, target in self.step.targets.items():
            for _ in range(target - sum(r.placement is placement and not r.leaving for r in self.replicas)):
                twins = dict(zip(self.nodes, self.hosts(placement), strict=True))
                nodes = [n for n in self.nodes if n.key not in closed and len(self.free(n)) >= placement.gpus]
                if nodes:
                    self.starts.append(node := max(nodes, key=twins.get))
                    self.put(placement, node, ready=False)


@pytest.fixture(scope="module")
def serve(checkpoint):
    source = checkpoint("fp8", "1b")

    def make(cards, *counts):
        sites = fleet(*(("L40S", size) for size in cards))
        placements = [fit(sites, source, name=f"m{n}", context=2048).placements[0] for n in range(len(counts))]
        return Serve(sites, dict(zip(placements, counts, strict=True))), *placements

    return make


def test_a_second_replica_starts_on_another_host_only_once_the_first_is_closed(serve):
    cluster, chat = serve([4, 4], 2)
    cluster.put(chat, cluster.nodes[0])
    cluster.turn()
    assert (cluster.step.targets, cluster.step.close) == ({chat: 1}, {cluster.nodes[0].key})
    cluster.settle()
    assert cluster.starts == [cluster.nodes[1]]


def test_of_twins_on_one_host_the_younger_moves(serve):
    cluster, chat = serve([4, 4], 2)
    cluster.put(chat, cluster.nodes[0], age_s=3600)
    cluster.put(chat, cluster.nodes[0], age_s=5, load=3)
    elder = cluster.replicas[0].id
    cluster.settle()
    assert [replica.id for replica in cluster.replicas if replica.node == cluster.nodes[0].key] == [elder]


def test_a_replica_that_has_been_asked_for_is_not_taken_back_while_hosts_close(serve):
    cluster, chat = serve([4, 4], 2)
    cluster.put(chat, cluster.nodes[0], ready=False)
    hindrances = Hindrances(closed=(), asked={chat: 2})
    assert reconcile({chat: 2}, cluster.replicas, fleet_of(cluster.nodes), hindrances).targets == {chat: 2}


def test_a_last_replica_with_nowhere_to_go_stays_on_a_drained_host(serve):
    cluster, chat, other = serve([1, 1], 0, 1)
    for placement, node in zip((chat, other), cluster.nodes, strict=True):
        cluster.put(placement, node)
    cluster.drained, cluster.unmet = cluster.nodes[:1], {chat.model}
    assert cluster.settle() == {chat: 1, other: 1}


@pytest.mark.parametrize(("cards", "fewest"), [(3, 4), (2, 3)], ids=["with a spare card", "in a full pool"])
def test_a_new_engine_build_replaces_its_hosts_replicas_there_and_one_at_a_time(serve, cards, fewest):
    cluster, chat = serve([cards, cards], 4)
    for node in cluster.nodes * 2:
        cluster.put(chat, node, stale=node is cluster.nodes[0])
    assert cluster.settle() == {chat: fewest}
    assert cluster.starts == [cluster.nodes[0]] * 2
    assert not any(replica.stale for replica in cluster.replicas)


@given(
    st.lists(st.integers(2, 4), min_size=2, max_size=4), st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data()
)
def test_a_drain_and_its_end_lose_no_capacity_and_leave_each_model_spread(serve, cards, counts, data):
    cards = [*cards, sum(counts) + 1]
    cluster, *placements = serve(cards, *counts)
    barred = cluster.nodes[1] if data.draw(st.booleans()) else None
    cluster.barred = {placements[0]: {barred.key: "no weights"}} if barred else {}
    cluster.settle()
    cluster.drained, cluster.starts = cluster.nodes[:1], []
    assert cluster.settle() == cluster.wanted
    assert cluster.nodes[0] not in cluster.starts
    assert cluster.free(cluster.nodes[0]) == list(cluster.nodes[0].cards)
    cluster.drained = []
    assert cluster.settle() == cluster.serving() == cluster.wanted
    assert not (barred and cluster.hosts(placements[0])[1])
    for placement in placements:
        twins = dict(zip(cluster.nodes, cluster.hosts(placement), strict=True))
        roomy = [n for n in cluster.nodes if cluster.free(n) and n.key not in cluster.barred.get(placement, ())]
        assert all(max(twins.values()) - twins[node] < 2 for node in roomy)
