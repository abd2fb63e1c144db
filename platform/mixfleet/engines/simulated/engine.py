"""How the simulated engine is started."""

import sys
from dataclasses import astuple

from mixfleet.engines.engine import Engine, Flags, Launch, spell
from mixfleet.engines.simulated.batcher import MOST_RUNNING
from mixfleet.engines.simulated.roofline import roofline
from mixfleet.scheduling.placement import Placement

COMMAND = (sys.executable, "-m", "mixfleet.engines.simulated.server")


class Simulated(Engine):
    """It takes `speed`, `start-s` and `max-num-seqs`. Other flags are the real engine's, and are left out."""

    def find(self, given: tuple[str, ...] = ()) -> tuple[str, ...]:
        return COMMAND

    def arguments(self, launch: Launch) -> list[str]:
        placement = launch.placement
        given = placement.engine_args.args
        flags: Flags = {
            "roofline": list(astuple(roofline(placement, float(given.get("speed", 1))))),
            "uds": launch.socket,
            "served-model-name": placement.model,
            "max-model-len": placement.context,
            "max-num-seqs": self.most_running(placement),
        }
        return spell(flags | {key: given[key] for key in given.keys() & {"start-s", "roofline"}}, launch.build)

    def most_running(self, placement: Placement) -> int:
        return int(placement.engine_args.args.get("max-num-seqs", MOST_RUNNING))
