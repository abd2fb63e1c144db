"""What keeps a placement off a host: weights that are not there yet, or a fault of that host's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mixfleet.hardware.pools import Node
from mixfleet.planning.downloads import Downloads
from mixfleet.planning.roster import KnownModel
from mixfleet.scheduling.placement import Placement

# A first start waits this long for the slower hosts' weights, rather than put every replica on one host.
_TOGETHER_S = 10


@dataclass
class Obstacles:
    """Each by node."""

    faults: dict[str, str] = field(default_factory=dict)
    awaited: dict[str, str] = field(default_factory=dict)


def find_obstacles(
    known: KnownModel, placement: Placement, nodes: Sequence[Node], downloads: Downloads, first: bool, now: float
) -> Obstacles:
    """`first` if the placement has no replica."""
    found = Obstacles({node.key: why for node in nodes if (why := known.faults.get((placement.name, node.key)))})
    unfinished = [download for download in downloads.known(placement.files, nodes) if not download.done]
    for download in unfinished:
        if download.failure:
            found.faults[download.node.key] = download.failure
        else:
            found.awaited[download.node.key] = f"waiting for its weights on {download.node.host}"
    if first and any(not download.failure and now - download.began < _TOGETHER_S for download in unfinished):
        found.awaited = dict.fromkeys((node.key for node in nodes), next(iter(found.awaited.values())))
    return found
