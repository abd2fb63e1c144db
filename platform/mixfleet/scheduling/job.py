"""A request, as routing sees it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from mixfleet.scheduling.lane import Lane

Standing = Literal["new", "on time", "late", "flex", "running", "ended"]


@dataclass(slots=True, eq=False)
class Job:
    arrived: float
    size: int
    """The prompt's length in characters. Routing has no tokenizer, and learns the ratio."""
    most_output: int | None = None
    blocks: Sequence[Hashable] = ()
    """A key for each equal part of the prompt, standing for all the text up to that part's end."""
    format: str | None = None
    entry: int | None = None
    flex: bool = False
    tenant: str = ""
    light: bool = False
    """It does not run the model, so it needs no room."""
    owner: Any = None

    standing: Standing = "new"
    prompt: float = 0
    output: float = 0
    lane: "Lane | None" = None
    turn: str = ""
    cost_s: float = 0
    sent: float = 0
    uncached: float = 0
    unshared: float = 0
    ahead: float = 0
    """Prompt tokens that its replica had yet to read when it was sent."""
    first_token_s: float = 0
    token_s: float = 0
    mark: tuple[float, float, float, float] = (0, 0, 0, 0)


class Outcome(NamedTuple):
    """What a finished request showed. None stands for what neither engine nor gateway could tell."""

    first_token: float | None
    prompt: int | None
    output: int | None
    cached: int | None = None
