"""What the planner does next."""

from dataclasses import dataclass, field

from mixfleet.scheduling.placement import Placement


@dataclass
class Step:
    targets: dict[Placement, int] = field(default_factory=dict)
    """How many replicas to ask Serve for."""
    stop: set[str] = field(default_factory=set)
    move: set[str] = field(default_factory=set)
    """The replicas to replace next, or to go on replacing."""
    close: set[str] = field(default_factory=set)
    """The nodes on which Ray must not start a replica now."""
    waiting: dict[Placement, str] = field(default_factory=dict)
    """Why a placement has fewer replicas asked for than wanted."""
    crowded: set[Placement] = field(default_factory=set)
    """Those that wait for cards."""
    due: set[Placement] = field(default_factory=set)
    """Those that have room, and wait only for their turn."""
