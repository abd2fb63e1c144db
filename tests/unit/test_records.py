"""Which speed goes on record, and what is reported against it."""

import pytest

from mixfleet.planning.records import Records
from mixfleet.planning.reports import ReplicaReport
from mixfleet.planning.roster import KnownReplica
from mixfleet.scheduling.health import Measured
from mixfleet.scheduling.speed import Speed
from support.models import fit, fleet


class Watched:
    """One replica, judged after every ten requests."""

    def __init__(self, placement, path):
        self.placement, self.records, self.samples = placement, Records(path), 0
        self.replica = KnownReplica(ReplicaReport("r", ("chat", "fp8"), "v", "node", (), 1, engine_version="1"), 0)

    def serve(self, requests, token_ms):
        """Returns the time on record."""
        for _ in range(requests // 10):
            self.samples += 10
            self.replica.measured = Measured(Speed(token_ms / 1000, 0, 0, 0), self.samples, (500, 2, 0))
            self.records.judge(self.placement, "v", [self.replica], {})
            self.records.memory.save()
        return round(1000 * self.records.get(self.placement).measured.token_s)


@pytest.fixture
def watched(checkpoint, tmp_path):
    return Watched(fit(fleet(("L40S", 1)), checkpoint("fp8")).placements[0], tmp_path / "speeds.json")


def test_a_spell_of_looking_faster_sets_no_record_and_raises_no_alarm_after(watched):
    watched.serve(200, token_ms=20)
    for _ in range(5):
        assert watched.serve(60, token_ms=8) == watched.serve(400, token_ms=20) == 20
        assert watched.replica.degraded is None


def test_a_lasting_gain_goes_on_record_and_a_creeping_loss_does_not(watched):
    watched.serve(400, token_ms=20)
    assert watched.serve(400, token_ms=10) == 10
    assert [watched.serve(400, token_ms) for token_ms in (12, 14, 17, 20)] == [10] * 4
    assert "2.0 times slower than on record" in watched.replica.degraded


def test_deleting_the_file_accepts_the_present_speed(watched, tmp_path):
    watched.serve(400, token_ms=10)
    watched.serve(20, token_ms=30)
    assert watched.replica.degraded
    (tmp_path / "speeds.json").unlink()
    assert watched.serve(40, token_ms=30) == 30
    assert watched.replica.degraded is None
